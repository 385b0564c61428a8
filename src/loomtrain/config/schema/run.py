"""How a run is carried out, and what it writes."""

from dataclasses import dataclass
from typing import Any, Literal

from loomtrain.config.conditions import VENDOR_DEVICES, Either, OnDevices, When, Without
from loomtrain.config.schema.declare import section, setting
from loomtrain.config.schema.strategy import MOST_RANKS
from loomtrain.specs.devices import DEVICES

Accelerator: Any = Literal["auto", *DEVICES]
NO_OWN_DIR = Without("exp_manager.explicit_log_dir")


@dataclass(frozen=True)
class Trainer:
    accelerator: Accelerator = setting(
        "auto", "The device. `auto` uses an accelerator if there is one.", When.ALWAYS
    )
    portable: bool = setting(
        False,
        "On a CPU, use static shapes and three collectives, as on Trainium and TPU.",
        OnDevices(("cpu", *VENDOR_DEVICES)),
    )
    devices: int | Literal["auto"] = setting(
        "auto",
        "Ranks on each node. `auto`: the launcher's count, or else all accelerators, or else one.",
        When.ALWAYS,
        least=1,
        most=MOST_RANKS,
    )
    num_nodes: int | Literal["auto"] = setting(
        "auto",
        "The number of nodes. A launcher's count wins.",
        When.ALWAYS,
        least=1,
        most=MOST_RANKS,
    )
    min_nodes: int | None = setting(
        None,
        "The job goes on while this many nodes are left, and takes in those that come back. "
        "Null: all are needed.",
        When.SEVERAL_NODES,
        When.CHECKPOINTS,
        least=1,
        most=MOST_RANKS,
    )
    max_steps: int | None = setting(
        None, "The total number of optimizer steps.", When.ALWAYS, least=1, unset=(-1,), kept=True
    )
    max_epochs: int | None = setting(
        None,
        "The run ends at this or `max_steps`, whichever comes first. "
        "If both are null, after one epoch.",
        When.ALWAYS,
        least=1,
        unset=(-1,),
        chosen="[by task](config.md#defaults), without `max_steps`",
        kept=True,
    )
    max_time: str | None = setting(
        None, "`DD:HH:MM:SS` after which the job saves and exits, as on SIGTERM.", When.ALWAYS
    )
    log_every_n_steps: int = setting(
        1, "Steps between lines of metrics. The last step is always logged.", When.ALWAYS, least=1
    )
    val_check_interval: int | float | None = setting(
        None,
        "Steps between validations, counted across epochs. A float is a fraction of an epoch. "
        "Null: as often as a patience, a monitor or the best step needs.",
        When.VALIDATING,
        above=0,
        kept=True,
    )
    check_val_every_n_epoch: int | None = setting(
        None,
        "Also validate every this many epochs.",
        When.VALIDATING,
        least=1,
        kept=True,
        chosen="`null`, or `1` to find the best step without `val_check_interval`",
    )
    limit_val_batches: int | float = setting(
        1.0,
        "Global batches in a validation. A float is a fraction of them. 0 turns validation off.",
        When.VALIDATION_DATA,
        least=0,
    )
    validate_first: bool = setting(
        False, "Also validate the initial model, as step 0.", When.VALIDATING
    )
    num_sanity_val_steps: int = setting(
        0, "Validation batches to try before training, unlogged.", When.VALIDATING, least=0
    )
    early_stopping_patience: int | None = setting(
        None,
        "End the run after this many validations without a better "
        "`checkpoint_callback_params.monitor`.",
        When.ALWAYS,
        least=1,
    )
    gradient_clip_val: float | None = setting(
        None,
        "Clip to this global L2 norm. Null or 0: do not clip.",
        When.ALWAYS,
        chosen="`1.0`",
        above=0,
        unset=(0,),
        free=False,
    )
    max_skipped_steps: int = setting(
        5, "This many non-finite steps in a row end the run.", When.ALWAYS, least=1
    )
    max_restarts: int = setting(
        0,
        "How often a failed job restarts from its last checkpoint. "
        "With `min_nodes`, the default is 10.",
        When.NO_RAY,
        least=0,
    )
    shutdown_timeout: float = setting(
        600.0,
        "Seconds to finish the step and save after a signal.",
        When.ALWAYS,
        above=0,
        most=10**9,
    )
    hang_timeout: float = setting(
        1800.0,
        "Seconds that a rank may wait for another, or be idle, before the job fails.",
        When.ALWAYS,
        above=0,
        most=10**9,
    )
    node_timeout: float = setting(
        30.0,
        "Seconds of silence after which another node counts as lost.",
        When.SEVERAL_NODES,
        above=0,
        most=10**9,
    )
    deterministic: bool = setting(
        False,
        "Make runs bit-for-bit repeatable. Always true on a CPU.",
        OnDevices(("cpu", "cuda", "hpu")),
    )
    profile_steps: int | tuple[int, int] | None = setting(
        None,
        "Profile this many steps after the first, or steps `[FIRST,LAST]`, into `profile/`.",
        When.PROFILED,
        least=1,
        unset=(0,),
    )
    callbacks: tuple[dict[str, Any], ...] = setting(
        (), "Lightning callbacks, as Hydra `_target_` entries.", When.ALWAYS
    )
    loggers: tuple[dict[str, Any], ...] = setting(
        (), "Lightning loggers, as Hydra `_target_` entries.", When.ALWAYS
    )


@dataclass(frozen=True)
class Checkpointing:
    every_n_train_steps: int | None = setting(
        500, "Steps between checkpoints.", When.CHECKPOINTS, least=1, unset=(0,)
    )
    train_time_interval: float | str | None = setting(
        1800.0,
        "Also save when this long has passed since the last save: seconds, or `DD:HH:MM:SS`.",
        When.CHECKPOINTS,
    )
    save_top_k: int = setting(
        1,
        "How many of the best checkpoints by `monitor` are kept. -1 keeps all.",
        When.CHECKPOINTS,
        least=-1,
    )
    save_last_k: int = setting(
        2,
        "How many of the newest checkpoints are kept.",
        When.CHECKPOINTS,
        least=1,
        chosen="`2`, or `1` with `save_top_k`",
    )
    monitor: str = setting(
        "step",
        "What ranks checkpoints and steps: `step`, or a metric of the task such as `val_loss`.",
        Either(When.KEEPING, When.VALIDATING),
    )
    mode: Literal["min", "max"] | None = setting(
        None,
        "Which direction is better. Null: the metric's own, and the other is refused.",
        Either(When.RANKING, When.VALIDATING),
    )


@dataclass(frozen=True)
class ExpManager:
    exp_dir: str | None = setting(
        None, "The folder of all runs. Null: `runs`.", NO_OWN_DIR, path="always"
    )
    name: str | None = setting(
        None, "The experiment's folder in `exp_dir`. Null: the config's `name`.", NO_OWN_DIR
    )
    explicit_log_dir: str | None = setting(
        None, "The run directory, in place of the two keys above.", When.ALWAYS, path="always"
    )
    create_tensorboard_logger: bool = setting(True, "Write `tensorboard/`.", When.ALWAYS)
    log_parameter_norm: bool = setting(True, "Log `parameter_norm`.", When.ALWAYS)
    log_gradient_norm: bool = setting(True, "Log `gradient_norm`.", When.ALWAYS)
    export_model: bool | Literal["best"] = setting(
        True,
        "Write `model/` when training ends. "
        "`best`: from the step that validated best, not the last.",
        When.ALWAYS,
        chosen="`true`, or `best` with early stopping",
        kept=True,
    )
    create_checkpoint_callback: bool = setting(True, "Save checkpoints.", When.ALWAYS)
    checkpoint_dir: str | None = setting(
        None,
        "A folder or `s3://` URL. Null: `checkpoints/` in the run.",
        When.CHECKPOINT_FOLDER,
        path="always",
    )
    checkpoint_callback_params: Checkpointing = section(Checkpointing)
    async_checkpointing: bool = setting(
        False,
        "Copy the state to host memory and write it in the background.",
        When.CHECKPOINTS,
        When.SAVING_MIDWAY,
    )
    resume_if_exists: bool = setting(
        True, "Resume the run in the run directory, if there is one.", When.ALWAYS
    )
    resume_ignore_no_checkpoint: bool = setting(
        True, "If false, having nothing to resume is an error.", When.ALWAYS
    )
    resume_from_checkpoint: str | None = setting(
        None, "A checkpoint to start from.", When.ALWAYS, path="always", free=False
    )


@dataclass(frozen=True)
class Precision:
    type: Literal["auto", "fp32", "mixed_precision"] = setting(
        "auto",
        "`auto`: `mixed_precision` where the device computes bf16 natively, else `fp32`. "
        "NxDT's names work too.",
        When.ALWAYS,
    )
    parallel_layers_reduce_dtype: Literal["bf16", "fp32"] = setting(
        "bf16",
        "Under mixed precision, the type in which tensor-parallel ranks sum their activations.",
        When.TENSOR_PARALLEL,
        When.MIXED_PRECISION,
    )


@dataclass(frozen=True)
class Compile:
    enabled: bool = setting(
        True,
        "Compile the blocks. If compiling fails, the run continues uncompiled.",
        OnDevices(("cpu", "cuda", "neuron", "hpu", "tpu")),
    )
    cpu_attention: bool = setting(
        True,
        "On x86 Linux, build loomtrain's kernels (attention and others) with g++, and use them in "
        "place of torch's.",
        OnDevices(("cpu",)),
        When.NOT_PORTABLE,
    )


@dataclass(frozen=True)
class Launcher:
    name: Literal["local", "ray"] = setting(
        "local",
        "Set by `launcher=ray`. `local` also works under torchrun, Slurm and MPI.",
        When.ALWAYS,
    )
    address: str | None = setting(
        None, "A Ray cluster, as `HOST:PORT` or `auto`. Null: start one on this machine.", When.RAY
    )
    max_failures: int = setting(
        3, "How often Ray restarts the workers from the last checkpoint.", When.RAY, least=0
    )
