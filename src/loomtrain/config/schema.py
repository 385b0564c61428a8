"""Every setting: its type, default, range, meaning and conditions. docs/config-reference.md is generated from it."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from loomtrain.config import conditions as when
from loomtrain.config.conditions import ALWAYS, CLAIMED, Condition
from loomtrain.config.registry import DEVICES, TASKS
from loomtrain.config.targets import register_family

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
Optimizer = Literal[
    "adamw", "adamw_fp32OptState", "fused_adam", "sgd", "adam", "adamax", "adadelta", "adagrad", "rmsprop", "rprop"
]
CAPTURABLE_OPTIMIZERS = ("adamw", "adamw_fp32OptState", "adam", "sgd")  # see optim/capturable.py
Accelerator: Any = Literal["auto", *DEVICES]
TaskName: Any = Literal[*TASKS]
Recomputed = Literal["CoreAttention", "LlamaMLP", "ActivationMultiplyMLP", "LlamaRMSNorm"]
AutoKey = Literal[
    "distributed_strategy.tensor_model_parallel_size",
    "distributed_strategy.pipeline_model_parallel_size",
    "distributed_strategy.virtual_pipeline_model_parallel_size",
    "distributed_strategy.context_parallel_size",
    "distributed_strategy.expert_model_parallel_size",
    "distributed_strategy.zero_stage",
    "distributed_strategy.zero_shard_size",
    "data.micro_batch_size",
    "model.activations_checkpoint_granularity",
    "model.activations_checkpoint_recompute",
]
MOST_RANKS = 2**20

_VENDORS = "neuron", "hpu", "tpu", "xla"
_ADAMS, _ADAPTIVE = ("adamw", "adamw_fp32OptState", "fused_adam", "adam", "adamax"), ("adadelta", "adagrad", "rmsprop")
_CLASSIFYING = when.task("classification", "token_classification", "multi_label")
_NO_OWN_DIR, _ZERO = when.unless("exp_manager.explicit_log_dir"), when.given("distributed_strategy.zero1")


def setting(default: Any, doc: str, condition: Condition, *more: Condition, **rules: Any) -> Any:
    """It has an effect when all of its conditions hold. If it is set while one does not, the user is told.

    Rules: `least`, `most`, `above` and `below` bound a number. `path` makes it absolute. `unset` lists other spellings
    of null. `free` keeps it out of the fingerprint. `hf` is the key of config.json that it replaces.
    With `target`, a mapping names the user's code.
    """
    return field(default=default, metadata={"doc": doc, "when": (condition, *more), **rules})


def size(hf: str, condition: Condition = ALWAYS, **rules: Any) -> Any:
    return setting(None, f"Replaces `{hf}` of the model's `config.json`.", condition, hf=hf, **rules)


def section(kind: type, **rules: Any) -> Any:
    return field(default_factory=kind, metadata=rules)


@dataclass(frozen=True)
class Trainer:
    accelerator: Accelerator = setting("auto", "The device. `auto` uses an accelerator if there is one.", ALWAYS)
    portable: bool = setting(
        False,
        "On a CPU, use static shapes and three collectives, as on Trainium and TPU.",
        when.device("cpu", *_VENDORS),
    )
    devices: int | Literal["auto"] = setting(
        "auto",
        "Ranks on each node. `auto`: the launcher's count, or else all accelerators, or else one.",
        ALWAYS,
        least=1,
        most=MOST_RANKS,
    )
    num_nodes: int | Literal["auto"] = setting(
        "auto", "The number of nodes. A launcher's count wins.", ALWAYS, least=1, most=MOST_RANKS
    )
    min_nodes: int | None = setting(
        None,
        "The job goes on while this many nodes are left, and takes in those that come back. Null: all are needed.",
        when.SEVERAL_NODES,
        when.CHECKPOINTS,
        least=1,
        most=MOST_RANKS,
    )
    max_steps: int | None = setting(None, "The total number of optimizer steps.", ALWAYS, least=1, unset=[-1])
    max_epochs: int | None = setting(
        None,
        "The run ends at this or `max_steps`, whichever comes first. With neither, one epoch.",
        ALWAYS,
        least=1,
        unset=[-1],
    )
    max_time: str | None = setting(None, "`DD:HH:MM:SS` after which the job saves and exits, as on SIGTERM.", ALWAYS)
    log_every_n_steps: int = setting(
        1, "Steps between lines of metrics. The last step is always logged.", ALWAYS, least=1
    )
    val_check_interval: int | float | None = setting(
        None,
        "Steps between validations, counted across epochs. A float is a fraction of an epoch.",
        when.VALIDATING,
        above=0,
    )
    check_val_every_n_epoch: int | None = setting(
        None, "Also validate every this many epochs.", when.VALIDATING, least=1
    )
    limit_val_batches: int | float = setting(
        1.0,
        "Global batches in a validation. A float is a fraction of them. 0 turns validation off.",
        when.VALIDATION_DATA,
        least=0,
    )
    validate_first: bool = setting(False, "Also validate the initial model, as step 0.", when.VALIDATING)
    num_sanity_val_steps: int = setting(
        0, "Validation batches to try before training, unlogged.", when.VALIDATING, least=0
    )
    early_stopping_patience: int | None = setting(
        None,
        "End the run after this many validations without a better `checkpoint_callback_params.monitor`.",
        ALWAYS,
        least=1,
    )
    gradient_clip_val: float | None = setting(
        None, "Clip to this global L2 norm.", ALWAYS, above=0, unset=[0], free=False
    )
    max_skipped_steps: int = setting(5, "This many non-finite steps in a row end the run.", ALWAYS, least=1)
    max_restarts: int = setting(
        0,
        "How often a failed job restarts from its last checkpoint. With `min_nodes`, the default is 10.",
        when.NO_RAY,
        least=0,
    )
    shutdown_timeout: float = setting(
        600.0, "Seconds to finish the step and save after a signal.", ALWAYS, above=0, most=10**9
    )
    hang_timeout: float = setting(
        1800.0,
        "Seconds that a rank may wait for another, or be idle, before the job fails.",
        ALWAYS,
        above=0,
        most=10**9,
    )
    node_timeout: float = setting(
        30.0, "Seconds of silence after which another node counts as lost.", when.SEVERAL_NODES, above=0, most=10**9
    )
    deterministic: bool = setting(
        False, "Make runs bit-for-bit repeatable. Always true on a CPU.", when.device("cpu", "cuda", "hpu")
    )
    profile_steps: int | tuple[int, int] | None = setting(
        None,
        "Profile this many steps after the first, or steps `[FIRST,LAST]`, into `profile/`.",
        when.PROFILED,
        least=1,
        unset=[0],
    )
    callbacks: tuple[dict[str, Any], ...] = setting((), "Lightning callbacks, as Hydra `_target_` entries.", ALWAYS)
    loggers: tuple[dict[str, Any], ...] = setting((), "Lightning loggers, as Hydra `_target_` entries.", ALWAYS)


@dataclass(frozen=True)
class Checkpointing:
    every_n_train_steps: int | None = setting(500, "Steps between checkpoints.", when.CHECKPOINTS, least=1, unset=[0])
    train_time_interval: float | str | None = setting(
        None, "Also save when this long has passed since the last save: seconds, or `DD:HH:MM:SS`.", when.CHECKPOINTS
    )
    save_top_k: int = setting(
        1, "The best checkpoints to keep. The latest always stays. -1 keeps all.", when.CHECKPOINTS, least=-1
    )
    monitor: str = setting(
        "step",
        "What ranks checkpoints and steps: `step`, or a metric of the task such as `val_loss`.",
        when.either(when.KEEPING, when.VALIDATING),
    )
    mode: Literal["min", "max"] | None = setting(
        None, "Which direction is better. Null: the metric's own.", when.either(when.RANKING, when.VALIDATING)
    )


@dataclass(frozen=True)
class ExpManager:
    exp_dir: str | None = setting(None, "The folder of all runs. Null: `runs`.", _NO_OWN_DIR, path=True)
    name: str | None = setting(None, "The experiment's folder in `exp_dir`. Null: the config's `name`.", _NO_OWN_DIR)
    explicit_log_dir: str | None = setting(
        None, "The run directory, in place of the two keys above.", ALWAYS, path=True
    )
    create_tensorboard_logger: bool = setting(True, "Write `tensorboard/`.", ALWAYS)
    log_parameter_norm: bool = setting(True, "Log `parameter_norm`.", ALWAYS)
    log_gradient_norm: bool = setting(True, "Log `gradient_norm`.", ALWAYS)
    export_model: bool | Literal["best"] = setting(
        True, "Write `model/` when training ends. `best`: from the step that validated best, not the last.", ALWAYS
    )
    create_checkpoint_callback: bool = setting(True, "Save checkpoints.", ALWAYS)
    checkpoint_dir: str | None = setting(
        None, "A folder or `s3://` URL. Null: `checkpoints/` in the run.", when.CHECKPOINT_FOLDER, path=True
    )
    checkpoint_callback_params: Checkpointing = section(Checkpointing)
    async_checkpointing: bool = setting(
        False, "Copy the state to host memory and write it in the background.", when.CHECKPOINTS, when.SAVING_MIDWAY
    )
    resume_if_exists: bool = setting(True, "Resume the run in the run directory, if there is one.", ALWAYS)
    resume_ignore_no_checkpoint: bool = setting(True, "If false, having nothing to resume is an error.", ALWAYS)
    resume_from_checkpoint: str | None = setting(None, "A checkpoint to start from.", ALWAYS, path=True, free=False)


@dataclass(frozen=True)
class DistributedStrategy:
    tensor_model_parallel_size: int = setting(
        1, "The ranks that each layer is sharded across.", ALWAYS, least=1, most=MOST_RANKS
    )
    pipeline_model_parallel_size: int = setting(
        1, "The ranks that the layers are divided among.", ALWAYS, least=1, most=MOST_RANKS
    )
    virtual_pipeline_model_parallel_size: int | None = setting(
        1, "Interleaved stages on each rank.", when.PIPELINE, least=1
    )
    context_parallel_size: int = setting(
        1, "The ranks that each example's tokens are divided among.", ALWAYS, least=1, most=MOST_RANKS
    )
    expert_model_parallel_size: int = setting(
        1, "The data-parallel ranks that a layer's experts are divided among.", ALWAYS, least=1, most=MOST_RANKS
    )
    zero1: bool = setting(True, "Shard master weights and optimizer state across the data-parallel ranks.", ALWAYS)
    zero_stage: int = setting(1, "2 also shards the gradients, and 3 the weights too.", _ZERO, least=1, most=3)
    zero_shard_size: int | None = setting(
        None,
        "Shard within groups of this many ranks, such as a node's, and keep a copy in each group. Null: one group.",
        _ZERO,
        least=1,
        most=MOST_RANKS,
    )
    auto: tuple[AutoKey, ...] = setting(
        (), "The keys that loomtrain chooses. `parallel=auto` lists all that the command line does not set.", ALWAYS
    )
    sequence_parallel: bool = setting(True, "It is always on under tensor parallelism.", when.NEVER)
    kv_replicator: int = setting(1, "Key/value heads are replicated as needed.", when.NEVER, least=1)


@dataclass(frozen=True)
class Tokenizer:
    type: str | None = setting(
        None,
        "A Hub name, a folder or a SentencePiece `.model`. Null: that of `model.pretrained`.",
        when.unless("data.tokenizer.vocab_file"),
        path="if present",
    )
    vocab_file: str | None = setting(None, "The vocabulary file of a GPT-2 BPE tokenizer.", ALWAYS, path=True)
    merge_file: str | None = setting(
        None, "The merges file of that tokenizer.", when.given("data.tokenizer.vocab_file"), path=True
    )
    vocab_size: int | None = setting(
        None,
        "With no other tokenizer, train a SentencePiece model of this size on the training text.",
        *map(when.unless, ("data.tokenizer.type", "data.tokenizer.vocab_file", "model.pretrained")),
        when.ROWS,
        CLAIMED,
        least=300,
        most=10**8,
    )


@dataclass(frozen=True)
class WeightedSource:
    path: str = field(metadata={"path": True})
    weight: float = field(metadata={"above": 0})


@dataclass(frozen=True)
class Data:
    train_dir: str | tuple[WeightedSource, ...] | None = setting(
        None,
        "A file, a glob, a folder, or `hub:NAME[:SUBSET]:SPLIT`. In a list, weights are shares of the examples drawn.",
        ALWAYS,
        path=True,
    )
    val_dir: str | dict[str, str] | None = setting(
        None,
        "The validation data: one source, or a mapping of names to sources.",
        when.VALIDATION_ON,
        path=True,
        free=True,
    )
    val_fraction: float = setting(
        0.0,
        "With no `val_dir`, the fraction of data to hold out.",
        when.unless("data.val_dir"),
        when.ROWS,
        CLAIMED,
        least=0,
        below=1,
    )
    global_batch_size: int = setting(8, "Examples in an optimizer step.", ALWAYS, least=1, most=10**9)
    micro_batch_size: int | Literal["auto"] = setting(
        1, "Examples in a forward pass. `auto`: as many as fit in 4,096 tokens.", ALWAYS, least=1, most=10**9, free=True
    )
    seq_length: int | None = setting(
        None, "Tokens in a block of text, or at most in an example. Null: `model.encoder_seq_length`.", ALWAYS, least=2
    )
    shuffle: bool = setting(True, "Shuffle the examples in each epoch.", ALWAYS)
    dev_choose_samples: int | None = setting(
        None, "Use only this many first rows of each split.", when.ROWS, CLAIMED, least=1
    )
    text_column: str = setting("text", "The column of texts.", when.ROWS, CLAIMED)
    text_pair_column: str | None = setting(None, "The column of second texts, to classify pairs.", when.ROWS, CLAIMED)
    label_column: str | tuple[str, ...] = setting(
        "label",
        "The column of classes, tags or scores. Several, for `multi_label` and `regression`.",
        when.ROWS,
        CLAIMED,
    )
    label_names: tuple[str, ...] | dict[str, str] | None = setting(
        None, "Names for numbered classes: in order from 0, or by number.", when.ROWS, CLAIMED
    )
    label_delimiter: str | None = setting(
        None,
        "What separates the labels in a `multi_label` cell. Null: a comma, a semicolon or a bar.",
        when.ROWS,
        CLAIMED,
    )
    class_weights: Literal["balanced"] | tuple[float, ...] | dict[str, float] | None = setting(
        None,
        "Each class's weight in the loss, in order or by name. `balanced`: inverse to its frequency.",
        when.ROWS,
        CLAIMED,
        least=0,
    )
    column_names: tuple[str, ...] | None = setting(
        None, "The columns of a delimited file that has no header.", when.ROWS, CLAIMED
    )
    delimiter: str | None = setting(
        None, "What separates columns. Null: detect a comma, semicolon, tab or bar.", when.ROWS, CLAIMED
    )
    quoting: bool | None = setting(
        None,
        "Whether quotes enclose fields, as a spreadsheet writes them. Null: only in `.csv` and `.tsv`.",
        when.ROWS,
        CLAIMED,
    )
    mask_probability: float = setting(
        0.15, "The share of tokens that masked LM predicts.", when.task("masked_lm"), above=0, below=1
    )
    chat_template: str | None = setting(
        None, "A Jinja template, or its file, in place of the tokenizer's.", when.ROWS, CLAIMED, path="if present"
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Variables for the template, such as `enable_thinking`.", when.ROWS, CLAIMED
    )
    always_add_bos: bool = setting(
        False,
        "Start a fine-tuning text with BOS even if the tokenizer adds none. True in NxDT's files.",
        when.ROWS,
        CLAIMED,
        free=True,
    )
    split_special_tokens: bool = setting(
        False, "Tokenize control tokens in the data, such as `</s>`, as plain text.", when.ROWS, CLAIMED
    )
    data_prefix: tuple[float | str, ...] | None = setting(
        None, "Megatron data: alternating weights and `.bin`/`.idx` prefixes.", ALWAYS, path=True, above=0
    )
    splits_string: str = setting("969,30,1", "Megatron data: the train, validation and test shares.", when.MEGATRON)
    eod_mask_loss: bool = setting(
        False, "Megatron data: no loss on an end-of-document input token.", when.MEGATRON, CLAIMED
    )
    reset_position_ids: bool = setting(
        False, "Megatron data: positions restart with each document.", when.MEGATRON, CLAIMED
    )
    reset_attention_mask: bool = setting(
        False, "The documents in a block of text do not attend to each other.", CLAIMED
    )
    no_seqlen_plus_one_input_tokens: bool = setting(
        False, "Megatron data: a window's last token has no target.", when.MEGATRON
    )
    tokenizer: Tokenizer = section(Tokenizer)


@dataclass(frozen=True)
class Sched:
    name: Schedule = setting("constant", "The learning-rate schedule.", ALWAYS)
    warmup_steps: int = setting(0, "Steps of warm-up.", ALWAYS, least=0)
    warmup_ratio: float | None = setting(None, "Warm-up as a share of the run.", ALWAYS, least=0, below=1)
    constant_steps: int = setting(
        0, "`CosineAnnealing`: the final steps, held at `min_lr`.", when.schedule("CosineAnnealing"), least=0
    )
    decay_steps: int | None = setting(
        None,
        "`WarmupStableDecay`: the final steps, over which the rate falls to `min_lr`. Null: a tenth of the run.",
        when.schedule("WarmupStableDecay"),
        least=0,
    )
    d_model: int | None = setting(
        None, "`NoamAnnealing`: the width to scale by. Null: the hidden size.", when.schedule("NoamAnnealing"), least=1
    )
    min_lr: float | None = setting(
        None,
        "Where the decay ends. Null: 0, or 1e-5 for `SquareAnnealing`.",
        when.schedule("CosineAnnealing", "WarmupAnnealing", "SquareAnnealing", "NoamAnnealing", "WarmupStableDecay"),
        least=0,
    )


@dataclass(frozen=True)
class Optim:
    name: Optimizer = setting("adamw", "The optimizer. `fused_adam` is apex's AdamW, on CUDA.", ALWAYS)
    lr: float = setting(3e-4, "The peak learning rate.", ALWAYS, least=0)
    weight_decay: float | None = setting(
        None, "Null: 0.01 for `adamw`, and otherwise 0.", when.optimizer(*_ADAMS, *_ADAPTIVE, "sgd"), least=0
    )
    betas: tuple[float, float] | None = setting(
        None, "For Adam. Null: 0.9 and 0.999.", when.optimizer(*_ADAMS), least=0, below=1
    )
    eps: float | None = setting(
        None, "Null: torch's default, or 1e-6 for `adamw_fp32OptState`.", when.optimizer(*_ADAMS, *_ADAPTIVE), above=0
    )
    momentum: float | None = setting(
        None, "For `sgd` and `rmsprop`.", when.optimizer("sgd", "rmsprop"), least=0, below=1
    )
    sched: Sched = section(Sched)


@dataclass(frozen=True)
class Model:
    pretrained: str | None = setting(
        None, "A Hub name or folder: architecture, weights and tokenizer.", ALWAYS, path="if present"
    )
    model_config: str | dict[str, Any] | None = setting(
        None,
        "A `config.json`, or its keys written out: the weights are initialized from `seed`.",
        when.NEW_MODEL,
        path=True,
    )
    family: dict[str, Any] | None = setting(
        None,
        "Your own `Family` record, as `{_target_: file.py:NAME}`, for a `model_type` that is not built in.",
        ALWAYS,
        target=True,
    )
    weight_init_only: bool = setting(
        False, "Load only the weights of `resume_from_checkpoint`.", when.given("exp_manager.resume_from_checkpoint")
    )
    encoder_seq_length: int | None = setting(
        None, "Null: the model's longest input, up to 2,048.", when.NO_OTHER_LENGTH, least=2
    )
    num_layers: int | None = size("num_hidden_layers", least=1, unset=[-1])
    hidden_size: int | None = size("hidden_size", least=1, unset=[-1])
    ffn_hidden_size: int | None = size("intermediate_size", least=1)
    num_attention_heads: int | None = size("num_attention_heads", least=1)
    num_kv_heads: int | None = size("num_key_value_heads", least=1)
    kv_channels: int | None = size("head_dim", least=1)
    vocab_size: int | None = size("vocab_size", least=2)
    make_vocab_size_divisible_by: int | None = setting(
        None,
        "Give a new model the tokenizer's vocabulary size, rounded up to a multiple of this.",
        when.NEW_MODEL,
        when.TOKENIZER,
        when.unless("model.vocab_size"),
        least=1,
        most=10**6,
    )
    max_position_embeddings: int | None = size("max_position_embeddings", least=2)
    rope_theta: float | None = size("rope_theta", when.DECODER, above=0)
    dropout: float | None = setting(None, "Replaces every dropout rate of the architecture.", ALWAYS, least=0, below=1)
    num_labels: int | None = setting(
        None, "The number of classes. Null: as many as the data has.", _CLASSIFYING, least=2, most=10**6
    )
    do_layer_norm_weight_decay: bool = setting(False, "Decay norm weights too. Biases never decay.", when.NORMS_DECAY)
    activations_checkpoint_granularity: Literal["selective", "full"] | None = setting(
        None, "Activation checkpointing, of the parts named below or of whole blocks.", ALWAYS, free=True
    )
    activations_checkpoint_recompute: tuple[Recomputed, ...] | None = setting(
        None, "The parts that `selective` checkpoints. Null: `CoreAttention`.", when.SELECTIVE, free=True
    )
    pipeline_cuts: tuple[int | str, ...] | None = setting(
        None,
        "The last layer of each stage but the last, as `7` or `model.layers.7`. Null: balanced.",
        when.PIPELINE,
        free=True,
    )
    optim: Optim = section(Optim)


SIZE_KEYS = {member.name: member.metadata["hf"] for member in fields(Model) if "hf" in member.metadata}


@dataclass(frozen=True)
class Precision:
    type: Literal["auto", "fp32", "mixed_precision"] = setting(
        "auto",
        "`auto`: `mixed_precision` where the device computes bf16 natively, else `fp32`. NxDT's names work too.",
        ALWAYS,
    )
    parallel_layers_reduce_dtype: Literal["bf16", "fp32"] = setting(
        "bf16",
        "Under mixed precision, the type in which tensor-parallel ranks sum their activations.",
        when.TENSOR_PARALLEL,
        when.MIXED_PRECISION,
    )


@dataclass(frozen=True)
class Sft:
    packing: bool = setting(False, "Pack examples in order, up to `seq_length`. Batch sizes then count packs.", ALWAYS)


@dataclass(frozen=True)
class _Pairs:
    max_prompt_length: int | None = setting(
        None, "The prompt is truncated to this if a pair is too long. Null: half of `seq_length`.", ALWAYS, least=1
    )
    truncation_mode: Literal["keep_start", "keep_end"] = setting("keep_end", "Which end of the prompt is kept.", ALWAYS)


@dataclass(frozen=True)
class Dpo(_Pairs):
    kl_beta: float = setting(0.1, "Scales the log-probability ratios.", ALWAYS, above=0)


@dataclass(frozen=True)
class Orpo(_Pairs):
    beta: float = setting(0.1, "The weight of the odds-ratio term.", ALWAYS, least=0)


@dataclass(frozen=True)
class Peft:
    lora_rank: int = setting(16, "The rank of the adapter.", ALWAYS, least=1, most=10**6)
    lora_alpha: float = setting(32.0, "The adapter is scaled by this divided by the rank.", ALWAYS, above=0)
    lora_dropout: float = setting(
        0.0, "Dropout on the adapter's input.", when.unless("model.dropout"), least=0, below=1
    )
    lora_bias: Literal["none", "all", "lora_only"] = setting("none", "Which biases are trained too.", when.BIASES)
    target_modules: tuple[str, ...] | str | None = setting(
        None,
        "Module names, NxDT's or Hugging Face's, `all-linear`, or one regular expression. Null: query and value.",
        ALWAYS,
    )
    modules_to_save: tuple[str, ...] | None = setting(
        None, "Modules that are trained whole, by their Hugging Face names, such as `embed_tokens`.", ALWAYS
    )


@dataclass(frozen=True)
class Alignment:
    """Each of these sections is off until one of its keys is set, or it is written as `{}`."""

    sft: Sft | None = None
    dpo: Dpo | None = None
    orpo: Orpo | None = None
    peft: Peft | None = None


@dataclass(frozen=True)
class Compile:
    enabled: bool = setting(
        True,
        "Compile the blocks. If compiling fails, the run continues uncompiled.",
        when.device("cpu", "cuda", "neuron", "hpu", "tpu"),
    )
    cpu_attention: bool = setting(
        True,
        "On x86 Linux in fp32, build loomtrain's attention kernel with g++ and use it in place of torch's.",
        when.device("cpu"),
        when.NOT_PORTABLE,
    )


@dataclass(frozen=True)
class Launcher:
    name: Literal["local", "ray"] = setting(
        "local", "Set by `launcher=ray`. `local` also works under torchrun, Slurm and MPI.", ALWAYS
    )
    address: str | None = setting(
        None, "A Ray cluster, as `HOST:PORT` or `auto`. Null: start one on this machine.", when.RAY
    )
    max_failures: int = setting(3, "How often Ray restarts the workers from the last checkpoint.", when.RAY, least=0)


@dataclass(frozen=True)
class Config:
    name: str = setting(
        "run",
        "Names the run's folder. Default: the config file's name.",
        _NO_OWN_DIR,
        when.unless("exp_manager.name"),
        free=True,
    )
    task: TaskName | dict[str, Any] = setting(
        "causal_lm",
        "The training objective, or your own `Task` as `{_target_: file.py:Name}` with its arguments.",
        ALWAYS,
        target=True,
    )
    seed: int = setting(1234, "Seeds initialization, data order, masking and dropout.", ALWAYS, least=0)
    compiler_cache_url: str | None = setting(
        None,
        "A folder or `s3://` URL for compiled graphs. Null: in the user's cache.",
        when.COMPILING,
        path=True,
        free=True,
    )
    neuron: dict[str, Any] | None = setting(
        None, "NxDT's keys for the Neuron runtime, collected.", when.device("neuron", "xla"), free=True
    )
    trainer: Trainer = section(Trainer, free=True)
    exp_manager: ExpManager = section(ExpManager, free=True)
    distributed_strategy: DistributedStrategy = section(DistributedStrategy, free=True)
    data: Data = section(Data)
    model: Model = section(Model)
    model_alignment_strategy: Alignment = section(Alignment)
    precision: Precision = section(Precision, free=True)
    compile: Compile = section(Compile, free=True)
    launcher: Launcher = section(Launcher, free=True)
    notices: tuple[str, ...] = field(default=(), compare=False, metadata={"internal": True})  # said at start-up
    # Keys that need no further notice: the user did not write them, or has been told of them.
    accounted_for: frozenset[str] = field(default=frozenset(), compare=False, metadata={"internal": True})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each process that is sent a config gets to know the user's family."""
        vars(self).update(state)
        if self.model.family:
            register_family(self.model.family["_target_"])
