"""The defaults that depend on the task, and on whether the weights are new, pretrained or adapted.

docs/config.md has the table, and docs/benchmarks.md the runs behind it. A stored run keeps the
values that it began with, so these can change freely.
"""

from contextlib import suppress
from dataclasses import replace
from enum import Enum
from typing import Any

from loomtrain.config.parse import with_values
from loomtrain.config.schema import Config
from loomtrain.config.values import value_of
from loomtrain.errors import UserError
from loomtrain.resolve.effects import accounting_for
from loomtrain.resolve.model import architecture_of
from loomtrain.resolve.tasks import task_spec_of, validation_metrics
from loomtrain.specs.families.family import Head
from loomtrain.utils.notice import Notice

_SCHEDULE = "model.optim.sched"
_CHECKPOINTING = "exp_manager.checkpoint_callback_params"
_WARMUP_RATIO = 0.06
_WIDE_MODEL = 2048  # the hidden size of models with about a billion parameters


class Weights(Enum):
    NEW = "new"
    PRETRAINED = "pretrained"
    ADAPTED = "adapted"  # frozen, with a LoRA adapter


def weights_of(config: Config) -> Weights:
    if config.model_alignment_strategy.peft:
        return Weights.ADAPTED
    if config.model.pretrained:
        return Weights.PRETRAINED
    if config.exp_manager.resume_from_checkpoint and config.model.weight_init_only:
        return Weights.PRETRAINED
    return Weights.NEW


def with_defaults(config: Config) -> Config:
    """Fill in the keys that neither the file nor an override sets."""
    given = config.origin.given
    defaults: dict[str, Any] = {}
    # A task or a model that cannot be read is reported with the config's other problems.
    with suppress(UserError, OSError):
        if "model.optim.lr" not in given:
            defaults["model.optim.lr"] = _learning_rate(config)
        if "trainer.max_steps" not in given and "trainer.max_epochs" not in given:
            defaults["trainer.max_epochs"] = _epochs(config)

    # The warm-up belongs to the default schedule. One that the user names has only their own.
    if f"{_SCHEDULE}.name" not in given:
        defaults[f"{_SCHEDULE}.name"] = "WarmupAnnealing"
        if f"{_SCHEDULE}.warmup_steps" not in given:
            defaults[f"{_SCHEDULE}.warmup_ratio"] = _WARMUP_RATIO

    defaults["trainer.gradient_clip_val"] = 1.0
    if "data.micro_batch_size" not in config.distributed_strategy.auto:
        defaults["data.micro_batch_size"] = "auto"
    if config.model_alignment_strategy.peft:
        defaults["model_alignment_strategy.peft.target_modules"] = "all-linear"
    if config.trainer.early_stopping_patience:
        defaults["exp_manager.export_model"] = "best"
        # With one validation, at its end, a run could never stop early.
        if "trainer.val_check_interval" not in given:
            defaults["trainer.check_val_every_n_epoch"] = 1
    if f"{_CHECKPOINTING}.save_top_k" in given:  # the user has said how many to keep
        defaults[f"{_CHECKPOINTING}.save_last_k"] = 1

    config = choose(config, {key: value for key, value in defaults.items() if key not in given})
    return _without_stale_mode(_with_floor_below_peak(config))


def _with_floor_below_peak(config: Config) -> Config:
    """Let SquareAnnealing decay to 0 if its usual floor would hold the rate up."""
    optim = config.model.optim
    has_usual_floor = optim.sched.name == "SquareAnnealing" and optim.sched.min_lr is None
    if has_usual_floor and optim.lr <= optim.sched.floor:
        return choose(config, {f"{_SCHEDULE}.min_lr": 0.0})
    return config


def _without_stale_mode(config: Config) -> Config:
    """Drop the `mode: max` that NxDT's files have for `monitor: step`, if a loss is monitored."""
    key = f"{_CHECKPOINTING}.mode"
    if not config.origin.is_for_nxdt or config.origin.is_users_own(key):
        return config
    keep = config.exp_manager.checkpoint_callback_params
    with suppress(UserError, OSError):
        metric = validation_metrics(config).get(keep.monitor)
        if metric and keep.mode not in (None, metric.mode):
            text = (
                f"{key}={keep.mode} would keep the worst {keep.monitor}, "
                f"so mode={metric.mode} is used."
            )
            config = choose(config, {key: None})
            return replace(config, notices=(*config.notices, Notice("stale-mode", text)))
    return config


def choose(config: Config, values: dict[str, Any]) -> Config:
    """Put in plain values by dotted key, and note that they are not the user's."""
    config = with_values(config, values)
    chosen = {key: value_of(config, key) for key in values}
    origin = replace(config.origin, chosen=config.origin.chosen | chosen)
    return accounting_for(replace(config, origin=origin), values)


def _learning_rate(config: Config) -> float:
    weights = weights_of(config)
    strategy = config.model_alignment_strategy
    if strategy.dpo or strategy.orpo:  # a preference is a small correction
        return 1e-5 if weights is Weights.ADAPTED else 2e-6
    if weights is Weights.NEW:
        return 3e-4
    if weights is Weights.ADAPTED:
        return 2e-4
    # Adam moves every weight by about the rate, so a wider layer's output moves further.
    return 2e-5 if architecture_of(config).hidden_size >= _WIDE_MODEL else 5e-5


def _epochs(config: Config) -> int:
    """A head for labels is new, and needs several passes. A language model would memorize."""
    return 1 if task_spec_of(config).head is Head.LM else 3
