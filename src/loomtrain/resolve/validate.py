"""Problems that no single value shows: settings that clash with each other or with the model.

Each check yields one sentence or more for each problem, with its fix, so that a user is told of
all of them at once.
"""

import re
import shlex
from collections.abc import Iterator

from loomtrain.config.schema import Config
from loomtrain.config.values import shown
from loomtrain.errors import UserError
from loomtrain.resolve.durations import checkpoint_seconds_of, max_seconds_of
from loomtrain.resolve.lengths import seq_length_of
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.model import architecture_of
from loomtrain.resolve.sources import blend_of, has_validation, has_validation_data, splits_of
from loomtrain.resolve.tasks import (
    alignment_methods_of,
    task_name,
    task_spec_of,
    validation_metrics,
)
from loomtrain.resolve.validate_layout import layout_problems
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.tasks import TASKS, TaskSpec

_LARGEST_SIZES = {
    "num_hidden_layers": 10_000,
    "num_attention_heads": 10_000,
    "head_dim": 10_000,
    "num_local_experts": 10_000,
    "hidden_size": 10**8,
    "intermediate_size": 10**8,
    "vocab_size": 10**8,
    "max_position_embeddings": 10**8,
}
_MONITOR = "exp_manager.checkpoint_callback_params.monitor"


def problems_of(config: Config, ranks: int | None) -> Iterator[str]:
    """Yield a config's problems. `ranks` is None while the number of devices is not known."""
    try:
        task_spec_of(config)
    except UserError as error:  # most of the other checks ask about the task
        yield str(error)
        return

    yield from _schedule_problems(config)
    yield from _task_problems(config)
    yield from _lora_problems(config)
    yield from _run_problems(config)
    try:
        architecture = architecture_of(config)
        _require_sizes_within_limits(architecture)
    except UserError as error:
        yield str(error)
        yield from layout_problems(config, None, ranks)
        return
    yield from _head_problems(config, architecture)
    yield from _length_problems(config, architecture)
    yield from layout_problems(config, architecture, ranks)


def _schedule_problems(config: Config) -> Iterator[str]:
    optim = config.model.optim
    sched = optim.sched
    if sched.warmup_steps and sched.warmup_ratio is not None:
        yield (
            f"model.optim.sched.warmup_ratio={sched.warmup_ratio} conflicts with "
            f"warmup_steps={sched.warmup_steps}. "
            "Set model.optim.sched.warmup_steps=0 or model.optim.sched.warmup_ratio=null."
        )
    # run/fit checks the other schedules, since a stored run may have such a floor and goes on.
    is_always_refused = sched.name in ("CosineAnnealing", "WarmupStableDecay")
    if is_always_refused and sched.floor > optim.lr:
        yield (
            f"model.optim.sched.min_lr={sched.min_lr} is above model.optim.lr={optim.lr}. Lower it."
        )


def _method_keys(config: Config) -> list[str]:
    return [f"model_alignment_strategy.{name}" for name in alignment_methods_of(config)]


def _key_that_implies_generation(config: Config) -> str | None:
    """Return the key that chooses a causal objective in place of `task`, if one does."""
    methods = _method_keys(config)
    if methods:
        return methods[0]
    if config.data.data_prefix:
        return "data.data_prefix"
    return None


def _task_problems(config: Config) -> Iterator[str]:
    methods = _method_keys(config)
    if len(methods) > 1:
        yield f"{' and '.join(methods)} are set together. Set all but one to null."
    other_key = _key_that_implies_generation(config)
    if other_key is not None and config.task != "causal_lm":
        yield f"task={task_name(config)} cannot be combined with {other_key}. Use task=causal_lm."
    if methods and config.data.data_prefix:
        yield (
            f"{methods[0]} cannot read data.data_prefix. "
            "Set that to null, and name a file with data.train_dir."
        )


def _lora_problems(config: Config) -> Iterator[str]:
    peft = config.model_alignment_strategy.peft
    if peft is None or not isinstance(peft.target_modules, str):
        return
    try:
        re.compile(peft.target_modules)
    except (re.error, OverflowError, RecursionError) as error:
        yield (
            f"model_alignment_strategy.peft.target_modules={peft.target_modules} is a bad regex "
            f"({error}). Give a list."
        )


def _run_problems(config: Config) -> Iterator[str]:
    try:
        blend_of(config)
        splits_of(config)
    except UserError as error:  # without these, it is not known whether the run validates
        yield str(error)
        return
    yield from _trainer_problems(config)
    yield from _duration_problems(config)
    yield from _family_problems(config)
    yield from _delimiter_problems(config)
    yield from _directory_problems(config)
    yield from _source_problems(config)
    yield from _monitor_problems(config)


def _trainer_problems(config: Config) -> Iterator[str]:
    trainer = config.trainer
    counts_or_fractions = {
        "trainer.val_check_interval": trainer.val_check_interval,
        "trainer.limit_val_batches": trainer.limit_val_batches,
    }
    for key, value in counts_or_fractions.items():
        if isinstance(value, float) and value > 1:
            yield (
                f"{key}={value} is a fraction above 1. For a count, write an integer: {int(value)}."
            )

    if isinstance(trainer.profile_steps, tuple):
        first, last = trainer.profile_steps
        if first > last:
            yield (
                f"trainer.profile_steps=[{first}, {last}] is an empty range. "
                "Write [FIRST,LAST], or a count."
            )

    entries_by_key = {"trainer.callbacks": trainer.callbacks, "trainer.loggers": trainer.loggers}
    for key, entries in entries_by_key.items():
        for entry in entries:
            if "_target_" not in entry:
                yield f"{key} has the entry {shown(entry)}. Name its class with _target_."


def _duration_problems(config: Config) -> Iterator[str]:
    for seconds_of in (max_seconds_of, checkpoint_seconds_of):
        try:
            seconds_of(config)
        except UserError as error:
            yield str(error)


def _family_problems(config: Config) -> Iterator[str]:
    family = config.model.family or {}
    extra_names = [name for name in family if name != "_target_"]
    if extra_names:
        yield f"model.family.{extra_names[0]} is not a setting. A family has only _target_."


def _delimiter_problems(config: Config) -> Iterator[str]:
    delimiter = config.data.delimiter
    if delimiter is not None and len(delimiter) > 1 and delimiter != "\\t":
        yield f"data.delimiter={delimiter} is not one character. Give one, or \\t for a tab."


def _directory_problems(config: Config) -> Iterator[str]:
    directories = {
        "exp_manager.exp_dir": config.exp_manager.exp_dir,
        "exp_manager.explicit_log_dir": config.exp_manager.explicit_log_dir,
    }
    for key, directory in directories.items():
        if directory is not None and "://" in directory:
            yield f"{key}={directory} must be a folder. Only checkpoint_dir takes a URL."


def _source_problems(config: Config) -> Iterator[str]:
    source = config.exp_manager.resume_from_checkpoint
    if source and locate(source) is Kind.MODEL:
        yield (
            f"exp_manager.resume_from_checkpoint names {source}, which is a Hugging Face model and "
            "no checkpoint. To start from its weights, set exp_manager.resume_from_checkpoint=null "
            f"model.pretrained={shlex.quote(source)}"
        )


def _monitor_problems(config: Config) -> Iterator[str]:
    monitor = config.exp_manager.checkpoint_callback_params.monitor
    known = ["step", *validation_metrics(config)]
    if monitor not in known:
        yield (
            f"{_MONITOR}={monitor} is not a metric of this task. Use one of: {', '.join(known)}."
        )

    needing = setting_that_needs_validation(config)
    if needing is not None and not has_validation(config):
        yield f"{needing} needs validation. Set {' and '.join(_ways_to_validate(config))}."


def setting_that_needs_validation(config: Config) -> str | None:
    """Return a setting that compares validations, with its value, if the config has one."""
    monitor = config.exp_manager.checkpoint_callback_params.monitor
    if monitor in validation_metrics(config):
        return f"{_MONITOR}={monitor}"
    if config.trainer.early_stopping_patience:
        return f"trainer.early_stopping_patience={config.trainer.early_stopping_patience}"
    if config.exp_manager.export_model == "best":
        return "exp_manager.export_model=best"
    return None


def _ways_to_validate(config: Config) -> list[str]:
    fixes = []
    if not has_validation_data(config):
        if config.data.data_prefix:
            fixes.append("data.splits_string=969,30,1")
        else:
            fixes.append("data.val_dir or data.val_fraction=0.05")
    if config.trainer.limit_val_batches == 0:
        fixes.append("trainer.limit_val_batches=1.0")
    return fixes


def _require_sizes_within_limits(architecture: Architecture) -> None:
    for canonical_key, most in _LARGEST_SIZES.items():
        key = architecture.family.key(canonical_key)
        size = architecture.hf.get(key)
        if isinstance(size, int) and size > most:
            raise UserError(f"The model's {key} is {size:,}, and {most:,} is the limit. Lower it.")


def _head_problems(config: Config, architecture: Architecture) -> Iterator[str]:
    generating_key = _key_that_implies_generation(config)
    if generating_key is not None:
        if not architecture.causal:
            yield (
                f"{generating_key} needs a model that generates text, and "
                f"{architecture.model_type} does not. Name another model."
            )
    elif not _suits(task_spec_of(config), architecture):
        suited = [f"task={name}" for name, task in TASKS.items() if _suits(task, architecture)]
        yield (
            f"task={task_name(config)} does not suit a {architecture.model_type} model. "
            f"Use {' or '.join(suited)}."
        )


def _suits(task: TaskSpec, architecture: Architecture) -> bool:
    if task.causal is not None and task.causal != architecture.causal:
        return False
    return task.head in architecture.family.heads  # or the model could not be exported


def _length_problems(config: Config, architecture: Architecture) -> Iterator[str]:
    length = seq_length_of(config, architecture)
    if length <= architecture.longest_input:
        return
    key = "data.seq_length" if config.data.seq_length else "model.encoder_seq_length"
    fix = "Use that or less"
    if architecture.causal:
        fix += ", or raise model.max_position_embeddings"
    yield (
        f"{key}={length} is more than the model's {architecture.longest_input} positions. {fix}."
    )
