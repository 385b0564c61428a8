"""Every setting: its type, default, range and meaning. docs/config-reference.md is generated from this file."""

from dataclasses import dataclass, field
from typing import Any, Literal

Schedule = Literal[
    "constant",
    "LinearAnnealingWithWarmUp",
    "CosineAnnealing",
    "WarmupPolicy",
    "WarmupHoldPolicy",
    "WarmupAnnealing",
    "SquareAnnealing",
    "NoamAnnealing",
]
Optimizer = Literal[
    "adamw", "adamw_fp32OptState", "fused_adam", "sgd", "adam", "adamax", "adadelta", "adagrad", "rmsprop", "rprop"
]
TRACED_OPTIMIZERS = ("adamw", "adamw_fp32OptState", "adam", "sgd")  # whose update is one graph for every step
Recomputed = Literal["CoreAttention", "LlamaMLP", "ActivationMultiplyMLP", "LlamaRMSNorm"]


def setting(default: Any, doc: str, **rules: Any) -> Any:
    """Rules: `least`, `above` and `below` bound a number; `path` marks what is made absolute; `unset` lists
    other spellings of null; `free` marks what may change without changing what is trained."""
    return field(default=default, metadata={"doc": doc, **rules})


def section(kind: type, **rules: Any) -> Any:
    return field(default_factory=kind, metadata=rules)


@dataclass(frozen=True)
class Trainer:
    accelerator: Literal["auto", "cpu", "cuda", "neuron", "hpu", "tpu", "xla"] = setting(
        "auto", "`auto` takes an accelerator if one is present."
    )
    portable: bool = setting(
        False, "On a CPU, run the code of Trainium, Gaudi and TPU: fixed shapes, four collectives."
    )
    devices: int | Literal["auto"] = setting(
        "auto", "Ranks on each node. `auto`: the launcher's count, else every accelerator, else one.", least=1
    )
    num_nodes: int | Literal["auto"] = setting("auto", "Nodes. A launcher's count wins.", least=1)
    max_steps: int | None = setting(None, "Optimizer updates in all.", least=1, unset=[-1])
    max_epochs: int | None = setting(
        None, "Passes over the data. The earlier limit ends the run; with neither, one pass.", least=1, unset=[-1]
    )
    max_time: str | None = setting(None, "`DD:HH:MM:SS` after which this job saves and leaves, as on SIGTERM.")
    log_every_n_steps: int = setting(1, "Steps between lines of metrics. The last step is always logged.", least=1)
    val_check_interval: int | float | None = setting(
        None, "Steps between validations, counted across epochs; or, with a dot, a share of an epoch.", above=0
    )
    check_val_every_n_epoch: int | None = setting(None, "Also validate after every so many epochs.", least=1)
    limit_val_batches: int | float = setting(
        1.0, "Global batches in a validation; or, with a dot, a share of them. 0 turns validation off.", least=0
    )
    validate_first: bool = setting(False, "Score the starting model too, as step 0.")
    num_sanity_val_steps: int = setting(0, "Validation batches to try before training; not recorded.", least=0)
    gradient_clip_val: float | None = setting(
        None, "Largest global L2 norm of the gradient.", above=0, unset=[0], free=False
    )
    max_skipped_steps: int = setting(5, "So many non-finite steps in a row end the run.", least=1)
    max_restarts: int = setting(0, "Times that a failed local job starts again from its last checkpoint.", least=0)
    shutdown_timeout: float = setting(600.0, "Seconds to finish the step and save after a signal.", above=0)
    hang_timeout: float = setting(1800.0, "Seconds that a rank waits for another before the job fails.", above=0)
    deterministic: bool = setting(False, "The same command gives the same bits. Always so on a CPU.")
    profile_steps: int | tuple[int, int] | None = setting(
        None, "Trace so many steps after the first, or those of `[FIRST,LAST]`, into `profile/`.", least=1, unset=[0]
    )
    callbacks: tuple[dict[str, Any], ...] = setting((), "Lightning callbacks, as Hydra `_target_` entries.")
    loggers: tuple[dict[str, Any], ...] = setting((), "Lightning loggers, as Hydra `_target_` entries.")


@dataclass(frozen=True)
class Checkpointing:
    every_n_train_steps: int | None = setting(500, "Steps between checkpoints.", least=1, unset=[0])
    save_top_k: int = setting(1, "Checkpoints to keep, besides the newest; -1 keeps all.", least=-1)
    monitor: Literal["step", "val_loss", "val_perplexity", "val_accuracy", "val_f1"] = setting(
        "step", "What ranks the checkpoints."
    )
    mode: Literal["min", "max"] | None = setting(None, "Which end is best. Null: `min` for loss and perplexity.")


@dataclass(frozen=True)
class ExpManager:
    exp_dir: str | None = setting(None, "The folder of all runs. Null: `runs`.", path=True)
    name: str | None = setting(None, "This experiment's folder within it. Null: the config's `name`.")
    explicit_log_dir: str | None = setting(None, "The run directory itself, in place of the two above.", path=True)
    create_tensorboard_logger: bool = setting(True, "Write `tensorboard/`.")
    log_parameter_norm: bool = setting(True, "Log `parameter_norm`.")
    log_gradient_norm: bool = setting(True, "Log `gradient_norm`.")
    export_model: bool = setting(True, "Write `model/` when training ends.")
    create_checkpoint_callback: bool = setting(True, "Save checkpoints.")
    checkpoint_dir: str | None = setting(None, "A folder or `s3://` URL. Null: `checkpoints/` in the run.", path=True)
    checkpoint_callback_params: Checkpointing = section(Checkpointing)
    async_checkpointing: bool = setting(False, "Copy the state to host memory and write it in the background.")
    resume_if_exists: bool = setting(True, "Go on with the run that the directory holds.")
    resume_ignore_no_checkpoint: bool = setting(True, "False makes it an error to find nothing to resume.")
    resume_from_checkpoint: str | None = setting(
        None, "A checkpoint to start from, in any layout.", path=True, free=False
    )


@dataclass(frozen=True)
class DistributedStrategy:
    tensor_model_parallel_size: int = setting(1, "Ranks that share each layer.", least=1)
    pipeline_model_parallel_size: int = setting(1, "Ranks that share the layers among them.", least=1)
    virtual_pipeline_model_parallel_size: int | None = setting(1, "Stages on each pipeline rank.", least=1)
    zero1: bool = setting(True, "Divide master weights and moments among the data-parallel ranks.")
    sequence_parallel: bool = setting(True, "Always on under tensor parallelism.")
    kv_replicator: int = setting(1, "Accepted; key/value heads are copied as the layout needs.", least=1)


@dataclass(frozen=True)
class Tokenizer:
    type: str | None = setting(
        None, "A Hub name, a folder or a SentencePiece `.model`. Null: that of `model.pretrained`.", path="if present"
    )
    vocab_file: str | None = setting(None, "With `merge_file`, a GPT-2 BPE tokenizer.", path=True)
    merge_file: str | None = setting(None, "Its merges.", path=True)
    vocab_size: int | None = setting(
        None, "With no other tokenizer, train a SentencePiece model of this size on the training text.", least=300
    )


@dataclass(frozen=True)
class Data:
    train_dir: str | None = setting(None, "A file, a glob, a folder, or `hub:NAME[:SUBSET]:SPLIT`.", path=True)
    val_dir: str | None = setting(None, "The same, for validation.", path=True, free=True)
    val_fraction: float = setting(0.0, "With no `val_dir`, the share of examples to hold out.", least=0, below=1)
    global_batch_size: int = setting(8, "Examples in a step.", least=1)
    micro_batch_size: int | Literal["auto"] = setting(
        1, "Examples in a forward pass. `auto`: as many as make 4,096 tokens at most.", least=1, free=True
    )
    seq_length: int | None = setting(
        None, "The block length, or the longest example. Null: `model.encoder_seq_length`.", least=2
    )
    shuffle: bool = setting(True, "A new order each epoch.")
    dev_choose_samples: int | None = setting(None, "Keep each split's first so many rows.", least=1)
    text_column: str = setting("text", "The column of texts.")
    text_pair_column: str | None = setting(None, "The column of second texts, to classify pairs.")
    label_column: str = setting("label", "The column of classes.")
    column_names: tuple[str, ...] | None = setting(None, "The columns of a delimited file that has no header.")
    delimiter: str | None = setting(None, "What separates columns. Null: comma, semicolon, tab or bar, as found.")
    quoting: bool | None = setting(
        None, "Whether quotes enclose fields, as a spreadsheet writes them. Null: only in `.csv` and `.tsv`."
    )
    mask_probability: float = setting(0.15, "The share of tokens that masked LM predicts.", above=0, below=1)
    chat_template: str | None = setting(
        None, "A Jinja template, or its file, in place of the tokenizer's.", path="if present"
    )
    data_prefix: tuple[float | str, ...] | None = setting(
        None, "Megatron data: weights and `.bin`/`.idx` prefixes in turn.", path=True, above=0
    )
    splits_string: str = setting("969,30,1", "Megatron data: shares of documents to train, validate and set aside.")
    eod_mask_loss: bool = setting(False, "Megatron data: no loss where the input ends a document.")
    reset_position_ids: bool = setting(False, "Megatron data: positions restart with each document.")
    reset_attention_mask: bool = setting(False, "Megatron data: documents do not attend to each other.")
    no_seqlen_plus_one_input_tokens: bool = setting(False, "Megatron data: a window's last token has no target.")
    tokenizer: Tokenizer = section(Tokenizer)


@dataclass(frozen=True)
class Sched:
    name: Schedule = setting("constant", "The learning-rate schedule.")
    warmup_steps: int = setting(0, "Steps of warm-up.", least=0)
    warmup_ratio: float | None = setting(None, "Warm-up as a share of the run.", least=0, below=1)
    constant_steps: int = setting(0, "`CosineAnnealing`: last steps, spent at `min_lr`.", least=0)
    d_model: int | None = setting(None, "`NoamAnnealing`: the width to scale by. Null: the hidden size.", least=1)
    min_lr: float | None = setting(None, "Where the decay ends. Null: 0, or 1e-5 for `SquareAnnealing`.", least=0)


@dataclass(frozen=True)
class Optim:
    name: Optimizer = setting("adamw", "The optimizer. `fused_adam` is apex's AdamW, on CUDA.")
    lr: float = setting(3e-4, "The peak learning rate.", least=0)
    weight_decay: float | None = setting(None, "Null: 0.01 for `adamw`, else 0.", least=0)
    betas: tuple[float, float] | None = setting(None, "Adam's. Null: 0.9 and 0.999.", least=0, below=1)
    eps: float | None = setting(None, "Null: torch's, or 1e-6 for `adamw_fp32OptState`.", above=0)
    momentum: float | None = setting(None, "For `sgd` and `rmsprop`.", least=0, below=1)
    sched: Sched = section(Sched)


@dataclass(frozen=True)
class Model:
    pretrained: str | None = setting(
        None, "A Hub name or folder: architecture, weights and tokenizer.", path="if present"
    )
    model_config: str | dict[str, Any] | None = setting(
        None, "A `config.json`, or its keys written out: weights are drawn from `seed`.", path=True
    )
    weight_init_only: bool = setting(False, "Take only the weights of `resume_from_checkpoint`.")
    encoder_seq_length: int | None = setting(None, "Null: the model's longest input, up to 2,048.", least=2)
    num_layers: int | None = setting(None, "Replaces the architecture's.", least=1, unset=[-1])
    hidden_size: int | None = setting(None, "Replaces the architecture's.", least=1, unset=[-1])
    ffn_hidden_size: int | None = setting(None, "Replaces the architecture's.", least=1)
    num_attention_heads: int | None = setting(None, "Replaces the architecture's.", least=1)
    num_kv_heads: int | None = setting(None, "Replaces the architecture's.", least=1)
    kv_channels: int | None = setting(None, "Replaces the architecture's head size.", least=1)
    vocab_size: int | None = setting(None, "Replaces the architecture's.", least=2)
    make_vocab_size_divisible_by: int | None = setting(
        None, "Size a new model's vocabulary by the tokenizer's, rounded up to a multiple of this.", least=1
    )
    max_position_embeddings: int | None = setting(None, "Replaces the architecture's.", least=2)
    rope_theta: float | None = setting(None, "Replaces the architecture's.", above=0)
    dropout: float | None = setting(None, "Replaces every dropout rate of the architecture.", least=0, below=1)
    num_labels: int | None = setting(None, "Classes. Null: as many as the training data has.", least=2)
    do_layer_norm_weight_decay: bool = setting(False, "Decay norm weights too. Biases never decay.")
    activations_checkpoint_granularity: Literal["selective", "full"] | None = setting(
        None, "Recompute the parts named below, or whole blocks, in the backward pass.", free=True
    )
    activations_checkpoint_recompute: tuple[Recomputed, ...] | None = setting(
        None, "What `selective` recomputes. Null: `CoreAttention`.", free=True
    )
    pipeline_cuts: tuple[int | str, ...] | None = setting(
        None, "The last layer of each stage but the last, as `7` or `model.layers.7`. Null: by cost.", free=True
    )
    optim: Optim = section(Optim)


@dataclass(frozen=True)
class Precision:
    type: Literal["auto", "fp32", "mixed_precision"] = setting(
        "auto", "`auto`: `mixed_precision` where the device computes bf16 natively, else `fp32`. NxDT's names work too."
    )
    parallel_layers_reduce_dtype: Literal["bf16", "fp32"] = setting(
        "bf16", "Under mixed precision, the type in which tensor-parallel ranks sum their activations."
    )


@dataclass(frozen=True)
class Sft:
    packing: bool = setting(False, "Fill each `seq_length` with examples, in order; batch sizes then count packs.")


@dataclass(frozen=True)
class _Pairs:
    max_prompt_length: int | None = setting(
        None, "What a prompt is cut to when a pair is too long. Null: half of `seq_length`.", least=1
    )
    truncation_mode: Literal["keep_start", "keep_end"] = setting("keep_end", "Which end of that prompt stays.")


@dataclass(frozen=True)
class Dpo(_Pairs):
    kl_beta: float = setting(0.1, "Scales the log-probability ratios.", above=0)


@dataclass(frozen=True)
class Orpo(_Pairs):
    beta: float = setting(0.1, "The weight of the odds-ratio term.", least=0)


@dataclass(frozen=True)
class Peft:
    lora_rank: int = setting(16, "The rank of each update.", least=1)
    lora_alpha: float = setting(32.0, "The update is scaled by this over the rank.", above=0)
    lora_dropout: float = setting(0.0, "Dropout on the update's input.", least=0, below=1)
    lora_bias: Literal["none", "all", "lora_only"] = setting("none", "Which biases learn too.")
    target_modules: tuple[str, ...] | str | None = setting(
        None, "Ends of module names, NxDT's or Hugging Face's; or one pattern. Null: query and value."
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
    enabled: bool = setting(True, "Compile the blocks. Without a working compiler the run goes on uncompiled.")
    cpu_attention: bool = setting(
        True, "On x86 Linux in fp32, build loomtrain's attention kernel with g++ and use it in place of torch's."
    )


@dataclass(frozen=True)
class Launcher:
    name: Literal["local", "ray"] = setting(
        "local", "Set by `launcher=ray`. `local` also serves under torchrun, Slurm and MPI."
    )
    address: str | None = setting(None, "A Ray cluster, as `HOST:PORT` or `auto`. Null: start one on this machine.")
    max_failures: int = setting(3, "Times that Ray starts the workers again, from the last checkpoint.", least=0)


@dataclass(frozen=True)
class Config:
    name: str = setting("run", "Names the run's folder. Default: the config file's name.", free=True)
    task: Literal["causal_lm", "masked_lm", "classification"] = setting("causal_lm", "What is learned.")
    seed: int = setting(1234, "Decides first weights, data order, masks and dropout.", least=0)
    compiler_cache_url: str | None = setting(
        None, "A folder or `s3://` URL for compiled graphs. Null: in the user's cache.", path=True, free=True
    )
    neuron: dict[str, Any] | None = setting(None, "Where NxDT's keys for Neuron's runtime are kept.", free=True)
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
