"""Holding what a run does now and then against its length: validating, saving and logging."""

from collections.abc import Iterator
from itertools import islice

from loomtrain.config import Config
from loomtrain.config.parse import with_values
from loomtrain.config.values import shown, value_of
from loomtrain.data.sampler import Sampler
from loomtrain.engine.validation_schedule import validation_steps
from loomtrain.resolve.defaults import choose
from loomtrain.resolve.sources import has_validation
from loomtrain.resolve.tasks import validation_metrics
from loomtrain.resolve.validate import setting_that_needs_validation
from loomtrain.run.fit.misfit import Misfit

_EVERY_STEPS = "trainer.val_check_interval"
_EVERY_EPOCHS = "trainer.check_val_every_n_epoch"
_PATIENCE = "trainer.early_stopping_patience"
_KEEP = "exp_manager.checkpoint_callback_params"
_VALIDATIONS_TO_CHOOSE_FROM = 5


def with_enough_validations(config: Config, sampler: Sampler) -> Config:
    """Choose when a new run validates, if it compares its validations and the user has not said.

    That is after each epoch, or more often if the epochs are too few. The run stores the choice.
    """
    origin = config.origin
    is_said = config.trainer.val_check_interval or origin.is_users_own(_EVERY_EPOCHS)
    goes_on = config.kept is not None and not config.model.weight_init_only
    if is_said or goes_on or not setting_that_needs_validation(config):
        return config

    total = _total_steps(config, sampler)
    patience = config.trainer.early_stopping_patience or 0
    # The best validation and those that the patience waits for must come before the last step.
    needed = patience + 2 if patience + 2 <= total else 2
    if _count_validations(config, sampler, needed) == needed:
        return config
    if _count_validations(with_values(config, {_EVERY_EPOCHS: 1}), sampler, needed) == needed:
        return choose(config, {_EVERY_EPOCHS: 1})
    wanted = max(_VALIDATIONS_TO_CHOOSE_FROM, 2 * (patience + 1))
    return choose(config, {_EVERY_STEPS: max(1, total // wanted)})


def interval_misfits(config: Config, sampler: Sampler) -> Iterator[Misfit]:
    yield from _limit_misfits(config, sampler)
    yield from _step_count_misfits(config, _total_steps(config, sampler))
    if has_validation(config):
        yield from _mode_misfits(config)
        yield from _validation_misfits(config, sampler)


def _limit_misfits(config: Config, sampler: Sampler) -> Iterator[Misfit]:
    """Tell of the user's limit on the length, if the file or recipe has another that is lower."""
    trainer = config.trainer
    if trainer.max_steps is None or trainer.max_epochs is None:
        return
    steps_by_key = {
        "trainer.max_steps": trainer.max_steps,
        "trainer.max_epochs": sampler.total_steps(None, trainer.max_epochs),
    }
    first, later = sorted(steps_by_key, key=steps_by_key.__getitem__)
    is_hidden = first in config.origin.inherited or later in config.origin.typed
    if is_hidden and first not in config.origin.typed and len(set(steps_by_key.values())) == 2:
        yield Misfit(
            (later,),
            f"{_as_written(config, later)} is not reached, since {_as_written(config, first)} "
            f"ends the run at step {steps_by_key[first]:,}.",
            f"To go on, add {first}=null",
            is_harmless=True,
        )


def _step_count_misfits(config: Config, total: int) -> Iterator[Misfit]:
    trainer = config.trainer
    manager = config.exp_manager
    outcomes = {}
    if trainer.log_every_n_steps > total:
        outcomes["trainer.log_every_n_steps"] = "only the last is logged"

    save_every = manager.checkpoint_callback_params.every_n_train_steps
    if manager.create_checkpoint_callback and save_every and save_every > total:
        outcomes[f"{_KEEP}.every_n_train_steps"] = "it adds no checkpoint"

    profiled = trainer.profile_steps
    first_profiled = profiled[0] if isinstance(profiled, tuple) else 2
    is_named_already = "trainer.profile_steps" in config.origin.accounted_for
    if profiled and first_profiled > total and not is_named_already:
        outcomes["trainer.profile_steps"] = "none is profiled"

    for key, outcome in outcomes.items():
        problem = f"{_as_written(config, key)} is beyond this run's {total:,} steps, so {outcome}."
        yield Misfit((key,), problem, is_harmless=True)


def _mode_misfits(config: Config) -> Iterator[Misfit]:
    keep = config.exp_manager.checkpoint_callback_params
    metric = validation_metrics(config).get(keep.monitor)
    if metric and keep.mode not in (None, metric.mode):
        yield Misfit(
            (f"{_KEEP}.mode",),
            f"{_KEEP}.mode={keep.mode} makes the worst {keep.monitor} count as the best.",
            f"Set {_KEEP}.mode={metric.mode}",
            depends_on_length=False,
        )


def _validation_misfits(config: Config, sampler: Sampler) -> Iterator[Misfit]:
    total = _total_steps(config, sampler)
    comparing = setting_that_needs_validation(config)
    if comparing and _count_validations(config, sampler, 2) < 2:
        keys = (_EVERY_STEPS, _EVERY_EPOCHS)
        problem = (
            f"{comparing} has nothing to compare, since this run validates only after its last "
            f"step, {total:,}."
        )
        if total == 1:  # which is then the best one
            yield Misfit(keys, problem, is_harmless=True)
        else:
            interval = _more_often(total, _VALIDATIONS_TO_CHOOSE_FROM)
            yield Misfit(keys, problem, f"Validate more often, as with {interval}")
        return

    yield from _idle_intervals(config, sampler)
    patience = config.trainer.early_stopping_patience
    if patience is None:
        return
    validations = _count_validations(config, sampler, patience + 2)
    if validations < patience + 2:
        fix = "Lower it."
        if patience + 2 <= total:
            fix = f"Lower it, or validate more often: {_more_often(total, 2 * (patience + 1))}"
        problem = (
            f"{_PATIENCE}={patience} cannot stop this run early, since it validates only "
            f"{validations} times."
        )
        yield Misfit((_PATIENCE,), problem, fix, is_harmless=True)


def _idle_intervals(config: Config, sampler: Sampler) -> Iterator[Misfit]:
    trainer = config.trainer
    total = _total_steps(config, sampler)
    first_steps = {}
    if isinstance(trainer.val_check_interval, int):
        first_steps[_EVERY_STEPS] = trainer.val_check_interval
    elif trainer.val_check_interval is not None:
        first_steps[_EVERY_STEPS] = int(trainer.val_check_interval * sampler.steps_per_epoch)
    if trainer.check_val_every_n_epoch is not None:
        first_steps[_EVERY_EPOCHS] = sampler.epoch_end(trainer.check_val_every_n_epoch - 1)

    for key, step in first_steps.items():
        if step > total:
            problem = (
                f"{_as_written(config, key)} adds no validation, since the first would follow "
                f"step {step:,}, and this run has {total:,}."
            )
            yield Misfit((key,), problem, is_harmless=True)


def _count_validations(config: Config, sampler: Sampler, most: int) -> int:
    return len(list(islice(validation_steps(config.trainer, sampler), most)))


def _total_steps(config: Config, sampler: Sampler) -> int:
    return sampler.total_steps(config.trainer.max_steps, config.trainer.max_epochs)


def _more_often(total: int, validations: int) -> str:
    return f"{_EVERY_STEPS}={max(1, total // validations)}"


def _as_written(config: Config, key: str) -> str:
    return f"{key}={shown(value_of(config, key))}"
