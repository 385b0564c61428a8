"""Problems that no single value shows: settings that clash with each other, with the model or with the disk."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from loomtrain.config import derive
from loomtrain.config.parse import shown
from loomtrain.config.registry import ALIGNMENT_TASKS, TASKS, resolve_accelerator, task_class, validation_metrics
from loomtrain.config.schema import Config
from loomtrain.config.validate_layout import layout_problems
from loomtrain.errors import UserError
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head


def problems_of(config: Config, ranks: int | None) -> Iterator[str]:
    """`ranks` is None while the number of devices is not known."""
    yield from _schedule_problems(config)
    yield from _alignment_problems(config)
    try:
        derive.blend_of(config), derive.splits_of(config)
        yield from _run_problems(config)
    except UserError as error:
        yield str(error)
    architecture = None
    try:
        architecture = derive.architecture_of(config)
    except UserError as error:
        yield str(error)
    if architecture:
        yield from _model_problems(config, architecture)
    yield from layout_problems(config, architecture, ranks)


def data_problems(config: Config, needed: str = "train_dir") -> Iterator[str]:
    prefixes = [each for each in config.data.data_prefix or () if isinstance(each, str)]
    for path in (Path(prefix + suffix) for prefix in prefixes for suffix in (".idx", ".bin")):
        if not path.is_file():
            yield f"data.data_prefix names {path}, which does not exist. Give the path without .bin or .idx."
    if prefixes and (config.data.train_dir or config.data.val_dir):
        yield "data.data_prefix and data.train_dir or val_dir are both set. Set one kind to null."
    for name in ("vocab_file", "merge_file"):
        files = config.data.tokenizer
        if (files.vocab_file or files.merge_file) and not Path(getattr(files, name) or "").is_file():
            yield f"data.tokenizer.{name}={shown(getattr(files, name))} does not exist. Name both of GPT-2's files."
    if needed and not (prefixes or getattr(config.data, needed) or config.data.train_dir):
        yield f"data.{needed} is not set. Name a file, a folder or hub:NAME:SPLIT."
    for name in ("train_dir", "val_dir"):
        source = getattr(config.data, name)
        unused = config.trainer.limit_val_batches == 0 if name == "val_dir" else needed != name and config.data.val_dir
        if not source or unused or source.startswith(("hub:", "builtin:")):
            continue
        path = Path(source)
        if not path.exists() and not glob.glob(source, recursive=True):  # noqa: PTH207
            yield f"data.{name}={source} does not exist. Check the path; a Hub set is written hub:NAME:SPLIT."
        elif path.is_file() and path.stat().st_size == 0:
            yield f"data.{name}={source} is empty. Name a file that holds data."
    tokenizer = config.data.tokenizer.type
    if tokenizer and (Path(tokenizer).is_absolute() or tokenizer.endswith(".model")) and not Path(tokenizer).exists():
        yield f"data.tokenizer.type={tokenizer} does not exist. Name a folder, a .model file or a Hub name."


def _model_problems(config: Config, model: Architecture) -> Iterator[str]:
    suited = [name for name, target in TASKS.items() if resolve_name(target).causal in (None, model.causal)]
    if config.task not in suited:
        yield f"task={config.task} does not suit a {model.model_type} model. Use task={' or task='.join(suited)}."
    length = derive.seq_length_of(config, model)
    if length > model.longest_input:
        key = "data.seq_length" if config.data.seq_length else "model.encoder_seq_length"
        longer = ", or raise model.max_position_embeddings" if model.causal else ""
        yield f"{key}={length} is more than the model's {model.longest_input} positions. Use that or less{longer}."


def _alignment_problems(config: Config) -> Iterator[str]:
    strategy = config.model_alignment_strategy
    methods = [f"model_alignment_strategy.{name}" for name in ALIGNMENT_TASKS if getattr(strategy, name)]
    if len(methods) > 1:
        yield f"{' and '.join(methods)} are set together. Set all but one to null."
    if (methods or config.data.data_prefix) and config.task != "causal_lm":
        yield f"task={config.task} cannot be combined with {(methods or ['data.data_prefix'])[0]}. Use task=causal_lm."
    if methods and config.data.data_prefix:
        yield f"{methods[0]} cannot read data.data_prefix. Set that to null, and name a file with data.train_dir."
    if isinstance(pattern := getattr(config.model_alignment_strategy.peft, "target_modules", None), str):
        try:
            re.compile(pattern)
        except re.error as error:
            yield f"model_alignment_strategy.peft.target_modules={pattern} is a bad regex ({error}). Give a list."


def _schedule_problems(config: Config) -> Iterator[str]:
    optim, sched = config.model.optim, config.model.optim.sched
    if sched.warmup_steps and sched.warmup_ratio is not None:
        yield f"model.optim.sched.warmup_ratio={sched.warmup_ratio} conflicts with warmup_steps. Set one of the two."
    if sched.name == "CosineAnnealing" and (sched.min_lr or 0) > optim.lr:
        yield f"model.optim.sched.min_lr={sched.min_lr} is above model.optim.lr={optim.lr}. Lower it."


def _run_problems(config: Config) -> Iterator[str]:
    trainer, manager = config.trainer, config.exp_manager
    for name in ("val_check_interval", "limit_val_batches"):
        if isinstance(value := getattr(trainer, name), float) and value > 1:
            yield f"trainer.{name}={value} is a fraction above 1. For a count, write an integer: {int(value)}."
    if isinstance(steps := trainer.profile_steps, tuple) and steps[0] > steps[1]:
        yield f"trainer.profile_steps={list(steps)} is an empty range. Write [FIRST,LAST], or a count."
    for name in ("callbacks", "loggers"):
        for entry in getattr(trainer, name):
            if "_target_" not in entry:
                yield f"trainer.{name} has the entry {shown(entry)}. Name its class with _target_."
    try:
        derive.max_seconds_of(config)
    except UserError as error:
        yield str(error)
    if config.data.delimiter and len(config.data.delimiter.replace("\\t", "\t")) > 1:
        yield f"data.delimiter={config.data.delimiter} is not one character. Give one, or \\t for a tab."
    for name in ("exp_dir", "explicit_log_dir"):
        if "://" in (getattr(manager, name) or ""):
            yield f"exp_manager.{name}={getattr(manager, name)} must be a folder. Only checkpoint_dir takes a URL."
    monitor = manager.checkpoint_callback_params.monitor
    key, known = f"exp_manager.checkpoint_callback_params.monitor={monitor}", ["step", *validation_metrics(config)]
    if monitor not in known:
        yield f"{key} is not a metric of this task. Use one of: {', '.join(known)}."
    elif monitor != "step" and not derive.has_validation(config):
        yield f"{key} needs validation. Set data.val_dir, or monitor step."


def ignored_keys(config: Config) -> list[str]:
    """Keys that are set, but that have no effect given the others."""
    model, data, strategy, optim = config.model, config.data, config.distributed_strategy, config.model.optim
    no_pipeline = strategy.pipeline_model_parallel_size == 1
    adam = "adam" in optim.name
    device = resolve_accelerator(config.trainer.accelerator)
    classifies = task_class(config).head is Head.CLASSIFICATION
    ignored = {
        "trainer.portable": config.trainer.portable and device == "cuda",
        "compile.enabled": not config.compile.enabled and device == "xla",  # which always compiles
        "launcher.address": config.launcher.name != "ray" and config.launcher.address,
        "distributed_strategy.sequence_parallel": not strategy.sequence_parallel,
        "distributed_strategy.kv_replicator": strategy.kv_replicator > 1,
        "distributed_strategy.virtual_pipeline_model_parallel_size": no_pipeline
        and (strategy.virtual_pipeline_model_parallel_size or 1) > 1,
        "model.pipeline_cuts": no_pipeline and model.pipeline_cuts,
        "model.model_config": derive.is_hugging_face(model.pretrained) and model.model_config,
        "model.weight_init_only": model.weight_init_only and not config.exp_manager.resume_from_checkpoint,
        "model.optim.weight_decay": optim.name == "rprop" and optim.weight_decay,
        "model.num_labels": not classifies and model.num_labels,
        "model.activations_checkpoint_recompute": model.activations_checkpoint_granularity != "selective"
        and model.activations_checkpoint_recompute,
        "model.optim.momentum": optim.name not in ("sgd", "rmsprop") and optim.momentum,
        "model.optim.betas": not adam and optim.betas,
        "model.optim.eps": optim.name in ("sgd", "rprop") and optim.eps,
        "model.optim.sched.min_lr": optim.sched.name in ("constant", "LinearAnnealingWithWarmUp")
        and optim.sched.min_lr,
        "model.optim.sched.constant_steps": optim.sched.name != "CosineAnnealing" and optim.sched.constant_steps,
        "data.val_fraction": data.val_dir and data.val_fraction,
        "data.text_pair_column": not classifies and data.text_pair_column,
        "data.tokenizer.vocab_size": (data.tokenizer.type or model.pretrained) and data.tokenizer.vocab_size,
    }
    return [key for key, is_ignored in ignored.items() if is_ignored]


def unused_data_keys(config: Config, used: set[str]) -> list[str]:
    """A notice of the keys that are set for reading data, and that the task did not use on this data."""
    unused = [key for key in ("data.chat_template",) if config.data.chat_template and key not in used]
    return [f"These keys have no effect on this data: {', '.join(unused)}."] if unused and used else []
