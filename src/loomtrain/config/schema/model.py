"""The `model` section, with its optimizer."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from loomtrain.config.conditions import Condition, ForTasks, OneOf, When, With, Without
from loomtrain.config.schema.declare import rules_of, section, setting

Schedule = Literal[
    "constant",
    "LinearAnnealingWithWarmUp",
    "CosineAnnealing",
    "WarmupPolicy",
    "WarmupHoldPolicy",
    "WarmupAnnealing",
    "SquareAnnealing",
    "NoamAnnealing",
    "WarmupStableDecay",
]
NxdtWriter = Literal["training", "converter_trn1", "converter_trn2"]
Optimizer = Literal[
    "adamw",
    "adamw_fp32OptState",
    "fused_adam",
    "sgd",
    "adam",
    "adamax",
    "adadelta",
    "adagrad",
    "rmsprop",
    "rprop",
]
CAPTURABLE_OPTIMIZERS = ("adamw", "adamw_fp32OptState", "adam", "sgd")  # see optim/capturable.py
Recomputed = Literal["CoreAttention", "LlamaMLP", "ActivationMultiplyMLP", "LlamaRMSNorm"]

_ADAMS: tuple[Optimizer, ...] = ("adamw", "adamw_fp32OptState", "fused_adam", "adam", "adamax")
_ADAPTIVE: tuple[Optimizer, ...] = ("adadelta", "adagrad", "rmsprop")
_CLASSIFYING = ForTasks(("classification", "token_classification", "multi_label"))


def _with_optimizer(*names: Optimizer) -> Condition:
    return OneOf("model.optim.name", names)


def _with_schedule(*names: Schedule) -> Condition:
    return OneOf("model.optim.sched.name", names)


def _size(hf: str, condition: Condition = When.ALWAYS, **rules: Any) -> Any:
    """Declare a setting that replaces the key `hf` of the model's config.json."""
    doc = f"Replaces `{hf}` of the model's `config.json`."
    return setting(None, doc, condition, hf=hf, **rules)


@dataclass(frozen=True)
class Sched:
    name: Schedule = setting(
        "constant", "The learning-rate schedule.", When.ALWAYS, chosen="`WarmupAnnealing`"
    )
    warmup_steps: int = setting(0, "Steps of warm-up.", When.ALWAYS, least=0)
    warmup_ratio: float | None = setting(
        None,
        "Warm-up as a share of the run.",
        When.ALWAYS,
        least=0,
        below=1,
        chosen="`0.06` without `name` and `warmup_steps`",
    )
    constant_steps: int = setting(
        0,
        "`CosineAnnealing`: the final steps, held at `min_lr`.",
        _with_schedule("CosineAnnealing"),
        least=0,
    )
    decay_steps: int | None = setting(
        None,
        "`WarmupStableDecay`: the final steps, over which the rate falls to `min_lr`. "
        "Null: a tenth of the run.",
        _with_schedule("WarmupStableDecay"),
        least=0,
    )
    d_model: int | None = setting(
        None,
        "`NoamAnnealing`: the width to scale by. Null: the hidden size.",
        _with_schedule("NoamAnnealing"),
        least=1,
    )
    min_lr: float | None = setting(
        None,
        "Where the decay ends. Null: 0, or 1e-5 for `SquareAnnealing` with a higher `lr`.",
        _with_schedule(
            "CosineAnnealing",
            "WarmupAnnealing",
            "SquareAnnealing",
            "NoamAnnealing",
            "WarmupStableDecay",
        ),
        least=0,
    )

    @property
    def floor(self) -> float:
        """The rate at which the decay ends."""
        if self.min_lr is not None:
            return self.min_lr
        return 1e-5 if self.name == "SquareAnnealing" else 0.0

    def decay_in(self, total_steps: int) -> int:
        """Return the steps of WarmupStableDecay's decay in a run of that length."""
        return total_steps // 10 if self.decay_steps is None else self.decay_steps

    def warmup_in(self, total_steps: int) -> int:
        """Return the steps of warm-up in a run of that length."""
        if self.warmup_ratio is None:
            return self.warmup_steps
        return int(self.warmup_ratio * total_steps)


@dataclass(frozen=True)
class Optim:
    name: Optimizer = setting(
        "adamw", "The optimizer. `fused_adam` is apex's AdamW, on CUDA.", When.ALWAYS
    )
    lr: float = setting(
        3e-4,
        "The peak learning rate.",
        When.ALWAYS,
        least=0,
        chosen="[by task](config.md#defaults)",
    )
    weight_decay: float | None = setting(
        None,
        "Null: 0.01 for `adamw`, and otherwise 0.",
        _with_optimizer(*_ADAMS, *_ADAPTIVE, "sgd"),
        least=0,
    )
    betas: tuple[float, float] | None = setting(
        None, "For Adam. Null: 0.9 and 0.999.", _with_optimizer(*_ADAMS), least=0, below=1
    )
    eps: float | None = setting(
        None,
        "Null: torch's default, or 1e-6 for `adamw_fp32OptState`.",
        _with_optimizer(*_ADAMS, *_ADAPTIVE),
        above=0,
    )
    momentum: float | None = setting(
        None, "For `sgd` and `rmsprop`.", _with_optimizer("sgd", "rmsprop"), least=0, below=1
    )
    sched: Sched = section(Sched)


@dataclass(frozen=True)
class Moe:
    num_experts: int | None = _size("num_local_experts", least=1)
    top_k: int | None = _size("num_experts_per_tok", least=1)
    output_router_logits: bool | None = _size("output_router_logits")
    router_aux_loss_coef: float | None = setting(
        None,
        "The weight of the balance loss on NxDT's scale: `top_k` times that of a `config.json`.",
        When.BALANCING,
        least=0,
    )


@dataclass(frozen=True)
class Model:
    pretrained: str | None = setting(
        None,
        "A Hub name or folder: architecture, weights and tokenizer.",
        When.ALWAYS,
        path="if present",
    )
    model_config: str | dict[str, Any] | None = setting(
        None,
        "A `config.json`, or its keys written out: the weights are initialized from `seed`.",
        When.NEW_MODEL,
        path="always",
    )
    family: dict[str, Any] | None = setting(
        None,
        "Your own `Family` record, as `{_target_: file.py:NAME}`, for a `model_type` that is not "
        "built in.",
        When.ALWAYS,
        target=True,
    )
    weight_init_only: bool = setting(
        False,
        "Load only the weights of `resume_from_checkpoint`.",
        With("exp_manager.resume_from_checkpoint"),
    )
    nxdt_written_by: NxdtWriter | None = setting(
        None,
        "What has written an NxDT folder of weights alone. It is asked for where it matters.",
        When.FROM_NXDT,
    )
    encoder_seq_length: int | None = setting(
        None, "NxDT's name for `data.seq_length`.", When.NO_OTHER_LENGTH, least=2
    )
    num_layers: int | None = _size("num_hidden_layers", least=1, unset=(-1,))
    hidden_size: int | None = _size("hidden_size", least=1, unset=(-1,))
    ffn_hidden_size: int | None = _size("intermediate_size", least=1)
    num_attention_heads: int | None = _size("num_attention_heads", least=1)
    num_kv_heads: int | None = _size("num_key_value_heads", least=1)
    kv_channels: int | None = _size("head_dim", least=1)
    vocab_size: int | None = setting(
        None,
        "Replaces `vocab_size`. A pretrained model can only grow, and its new rows start at the "
        "mean.",
        When.ALWAYS,
        hf="vocab_size",
        least=2,
    )
    make_vocab_size_divisible_by: int | None = setting(
        None,
        "Give a new model the tokenizer's vocabulary size, rounded up to a multiple of this.",
        When.NEW_MODEL,
        When.TOKENIZER,
        Without("model.vocab_size"),
        least=1,
        most=10**6,
    )
    max_position_embeddings: int | None = _size("max_position_embeddings", least=2)
    rope_theta: float | None = _size("rope_theta", When.ROPE, above=0)
    sliding_window_size: int | None = _size("sliding_window", When.WINDOW, least=1)
    dropout: float | None = setting(
        None, "Replaces every dropout rate of the architecture.", When.ALWAYS, least=0, below=1
    )
    num_labels: int | None = setting(
        None,
        "The number of classes. Null: as many as the data has.",
        _CLASSIFYING,
        least=2,
        most=10**6,
    )
    do_layer_norm_weight_decay: bool = setting(
        False, "Decay norm weights too. Biases never decay.", When.NORMS_DECAY
    )
    activations_checkpoint_granularity: Literal["selective", "full"] | None = setting(
        None,
        "Activation checkpointing, of the parts named below or of whole blocks.",
        When.ALWAYS,
        free=True,
    )
    activations_checkpoint_recompute: tuple[Recomputed, ...] | None = setting(
        None,
        "The parts that `selective` checkpoints. Null: `CoreAttention`.",
        When.SELECTIVE,
        free=True,
    )
    pipeline_cuts: tuple[int | str, ...] | None = setting(
        None,
        "The last layer of each stage but the last, as `7` or `model.layers.7`. Null: balanced.",
        When.PIPELINE,
        free=True,
    )
    moe: Moe = section(Moe)
    optim: Optim = section(Optim)


def _size_keys(section_class: type, prefix: str) -> dict[str, str]:
    size_keys = {}
    for member in fields(section_class):
        hf_key = rules_of(member).hf
        if hf_key is not None:
            size_keys[prefix + member.name] = hf_key
    return size_keys


# For each setting under `model` that replaces a key of config.json, that key.
SIZE_KEYS = _size_keys(Model, prefix="") | _size_keys(Moe, prefix="moe.")
