"""Where a run starts: afresh, from its own checkpoint, or from one that the user names.

Nothing here reads a file.
"""

from collections.abc import Callable
from dataclasses import dataclass

from loomtrain.checkpoint.meta import CheckpointMeta, Saved
from loomtrain.config.run_settings import (
    SOURCE,
    START_KEYS,
    VERSION,
    RunSettings,
    changed_keys,
    describe_change,
)
from loomtrain.config.schema import SIZE_KEYS, Config
from loomtrain.config.values import shown
from loomtrain.data.sampler import Sampler
from loomtrain.errors import UserError
from loomtrain.run.compare import Differences, Identity, compare, first_other_rate, has_same_base
from loomtrain.run.held_out import shares_a_source
from loomtrain.run.moved import only_moved


@dataclass(frozen=True)
class Fresh:
    """From the initial weights. Those of an NxDT checkpoint come with a place in the data."""

    sampler: Sampler


@dataclass(frozen=True)
class Resume:
    """From the run's own checkpoint. It will end as an unbroken run of this config would."""

    saved: Saved
    sampler: Sampler


@dataclass(frozen=True)
class Fork:
    """Go on from the state and step of a checkpoint that the user names, whatever has changed."""

    saved: Saved
    sampler: Sampler
    changes: list[str]
    keeps_optimizer: bool
    in_place: bool  # the checkpoint is the newest in this run's own folder


@dataclass(frozen=True)
class WeightsOnly:
    """From a checkpoint's weights, at step 0."""

    saved: Saved
    sampler: Sampler
    has_other_classes: bool
    changes: list[str]


Start = Fresh | Resume | Fork | WeightsOnly


@dataclass(frozen=True)
class Place:
    """The folders that the run would write to."""

    run_dir: str
    checkpoints: str
    earlier: RunSettings | None  # of the run that is already in `run_dir`
    new_run_hint: str
    # Whether resume_from_checkpoint names the run directory, or something in `checkpoints`.
    holds_the_source: bool


def decide_start(
    run: Identity, place: Place, own: Saved | None, open_named: Callable[[], Saved | Fresh]
) -> Start:
    """Choose where training begins, or refuse a start that would overwrite a run or mix two.

    `own` is the newest checkpoint in the run's folder. `open_named` gives what
    `resume_from_checkpoint` names. It is called only if that is needed, since a run that has
    checkpoints of its own outlives it.
    """
    manager = run.config.exp_manager
    source = manager.resume_from_checkpoint

    if own and source and place.holds_the_source and not run.config.model.weight_init_only:
        return _from_own_folder(run, place, own, source)
    if place.earlier:
        _require_same_settings(run, place, place.earlier, place.run_dir, own)
    if own:
        _require_same_settings(run, place, own.meta.settings, place.checkpoints, own)
        return _resume(run, place, own)

    if not source:
        if not manager.resume_ignore_no_checkpoint:
            raise UserError(
                f"{place.checkpoints} has no checkpoint. Set "
                "exp_manager.resume_ignore_no_checkpoint=true."
            )
        return Fresh(run.sampler)
    named = open_named()
    if isinstance(named, Fresh):
        _require_steps_left(run, named.sampler)
        return named
    if run.config.model.weight_init_only:
        return _weights_only(run, named)
    return _fork(run, named, in_place=False)


def _from_own_folder(run: Identity, place: Place, own: Saved, source: str) -> Start:
    """Go on from a checkpoint of this run, which the user names because something has changed."""
    changes = changed_keys(own.meta.settings.trained, run.settings.trained)
    if not changes:  # an earlier job has gone on with them, and this one is its requeue
        return _resume(run, place, own)

    names_of_newest = (place.run_dir, place.checkpoints.rstrip("/"), own.folder.url)
    if source.rstrip("/") not in names_of_newest:
        raise UserError(
            f"Resuming from {source} would overwrite {own.folder}. {place.new_run_hint}"
        )
    return _fork(run, own, in_place=True)


def _require_same_settings(
    run: Identity, place: Place, stored: RunSettings, location: str, own: Saved | None
) -> None:
    if not run.config.exp_manager.resume_if_exists:
        raise UserError(
            f"{location} holds a run, and exp_manager.resume_if_exists=false. {place.new_run_hint}"
        )
    before = stored.trained
    now = run.settings.trained
    keys = changed_keys(before, now)
    if not now[SOURCE]:  # resuming need not repeat where the run began
        keys = [key for key in keys if key not in START_KEYS]
    if own:  # which tells whether a file that has moved is still the same
        keys = [key for key in keys if not _is_checked_by_content(key, before, now, run, own.meta)]
    if keys:
        lines = [f"{location} holds a run that trains something else:"]
        lines += [f"  {describe_change(key, before, now)}" for key in keys]
        lines.append(place.new_run_hint)
        # From a checkpoint, the run would not get the other weights that it now names.
        if own and not {*START_KEYS, "model.pretrained"}.intersection(keys):
            lines += _ways_to_continue(run, place, own)
        raise UserError("\n".join(lines))


def _is_checked_by_content(
    key: str, before: dict[str, object], now: dict[str, object], run: Identity, meta: CheckpointMeta
) -> bool:
    if key == "model.pretrained":
        return has_same_base(run, meta)
    return key != SOURCE and only_moved(before.get(key), now.get(key))


def _resume(run: Identity, place: Place, own: Saved) -> Resume:
    obstacles = _obstacles(run, own)
    if obstacles:
        lines = [*obstacles, place.new_run_hint, *_ways_to_continue(run, place, own)]
        raise UserError("\n".join(lines))
    return Resume(own, run.sampler_at(own.meta.step, own.meta.consumed))


def _obstacles(run: Identity, own: Saved) -> list[str]:
    """Say why resuming would not end as a fresh run of this config does."""
    differences = compare(run, own.meta)
    since = f"has changed since {own.folder} was saved"
    obstacles = []
    if differences.base:
        obstacles.append(f"The base model {run.config.model.pretrained} {since}.")
    changes = differences.architecture | differences.regularization
    if changes:
        obstacles.append(f"The model {since}: {'; '.join(changes.values())}.")
    if differences.code:
        obstacles.append(f"The code of your task or family {since}.")
    if differences.data or differences.classes:
        obstacles.append(f"The training data or its tokenizer {since}.")
        if own.meta.tokens_may_differ or own.meta.settings.version < VERSION:
            obstacles.append(
                "Or else this version of loomtrain reads it differently than the one that saved it."
            )
    elif differences.adapter:
        obstacles.append(
            f"{own.folder} has other LoRA settings than this run: {differences.adapter}."
        )
    return obstacles or _length_obstacles(run, own)


def _length_obstacles(run: Identity, own: Saved) -> list[str]:
    meta = own.meta
    sampler = run.sampler_at(meta.step, meta.consumed)
    total_now = run.total_steps(sampler)
    if total_now < meta.step:
        return [
            f"This run would end at step {total_now:,}, and {own.folder} has trained for longer."
        ]

    total_then = sampler.total_steps(
        meta.settings.values["trainer.max_steps"], meta.settings.values["trainer.max_epochs"]
    )
    step = first_other_rate(run, total_then, total_now, meta.step)
    if step is None:
        return []
    rate_then = run.learning_rate(step, total_then)
    rate_now = run.learning_rate(step, total_now)
    return [
        f"{own.folder} is from a run of {total_then:,} steps, and this one has {total_now:,}. "
        f"That changes the schedule of the steps already done: step {step + 1:,} had a learning "
        f"rate of {rate_then:.3g}, and would now have {rate_now:.3g}."
    ]


def _ways_to_continue(run: Identity, place: Place, own: Saved) -> list[str]:
    """Advise only what would then be accepted."""
    differences = compare(run, own.meta)
    base = own.meta.model.base
    if differences.base and base and base.holds_frozen_weights:
        return [
            "To continue, put the original weights back, or name a copy of them with "
            "model.pretrained."
        ]
    if differences.shapes or differences.adapter or differences.classes:
        return [
            f"To continue, undo that change. The run's settings are in {own.folder / 'config.yaml'}"
        ]
    overrides = [f"{SOURCE}={own.folder}"]
    if run.config.exp_manager.export_model == "best":
        # In another directory, the best step would be forgotten.
        overrides.append(f"exp_manager.explicit_log_dir={place.run_dir}")
    if differences.val_dir or (differences.held_out and _needs_validation(run.config)):
        overrides.append("data.val_dir=UNSEEN_ROWS")
    elif differences.held_out:  # its split cannot be made again
        overrides.append("data.val_fraction=0")
    if run.config.model.weight_init_only:
        overrides.append("model.weight_init_only=false")

    action = "add"
    if run.total_steps(_sampler_of_fork(run, own.meta, differences)) <= own.meta.step:
        action = f"make the run longer than {own.meta.step:,} steps, and add"
    return [f"To continue from that checkpoint all the same, {action} {' '.join(overrides)}"]


def _needs_validation(config: Config) -> bool:
    manager = config.exp_manager
    is_ranked = manager.checkpoint_callback_params.monitor != "step"
    return (
        is_ranked
        or manager.export_model == "best"
        or config.trainer.early_stopping_patience is not None
    )


def _fork(run: Identity, saved: Saved, in_place: bool) -> Fork:
    differences = compare(run, saved.meta)
    require_same_classes(saved, differences)
    require_same_adapter(saved, differences)
    require_honest_validation(saved, differences.held_out or differences.val_dir)
    _require_changes_are_meant(run, saved, differences)
    sampler = _sampler_of_fork(run, saved.meta, differences)
    _require_steps_left(run, sampler)

    changes = _describe_changes(run, saved.meta, differences, sampler)
    keeps_optimizer = not differences.optimizer
    return Fork(saved, sampler, changes, keeps_optimizer, in_place)


def _describe_changes(
    run: Identity, meta: CheckpointMeta, differences: Differences, sampler: Sampler
) -> list[str]:
    """List for the user all that a fork does otherwise than the checkpoint's run."""
    before = meta.settings.trained
    now = run.settings.trained
    changes = []
    for key in changed_keys(before, now):
        if key not in START_KEYS:
            changes.append(describe_change(key, before, now))
    changes += (differences.architecture | differences.regularization).values()
    if differences.code:
        changes.append("the code of your task or family differs")
    if differences.data and sampler.start_consumed:
        changes.append("the training data differs, and keeps its place in the epoch")
    elif differences.data:
        changes.append("the training data differs, and is read from its start")
    if differences.optimizer:
        changes.append("the optimizer differs, so its state is reset")
    return changes


def _sampler_of_fork(run: Identity, meta: CheckpointMeta, differences: Differences) -> Sampler:
    same_files = only_moved(
        meta.settings.values["data.train_dir"], run.settings.values["data.train_dir"]
    )
    if not differences.data:
        consumed = meta.consumed
    elif meta.tokens_may_differ and same_files:
        consumed = meta.consumed * run.data.rows // meta.data.rows
    else:
        consumed = 0
    return run.sampler_at(meta.step, consumed)


def _weights_only(run: Identity, saved: Saved) -> WeightsOnly:
    differences = compare(run, saved.meta)
    if saved.meta.model.lora:  # a model without an adapter can be given one
        require_same_adapter(saved, differences)
    # Its weights may be put to any other use, as those of a pretrained model are.
    is_its_data = not differences.data or shares_a_source(run.settings, saved.meta.settings)
    require_honest_validation(saved, (differences.held_out and is_its_data) or differences.val_dir)
    _require_changes_are_meant(run, saved, differences)
    return WeightsOnly(
        saved, run.sampler, differences.classes, list(differences.architecture.values())
    )


def _require_changes_are_meant(run: Identity, saved: Saved, differences: Differences) -> None:
    """Refuse a config that changes what the weights compute by leaving out one of their keys."""
    if differences.shapes or not differences.architecture:  # loading says which tensor does not fit
        return
    before = saved.meta.settings.values
    now = run.settings.values
    forgotten = []
    for name in SIZE_KEYS:
        key = f"model.{name}"
        if before[key] is not None and now[key] is None:
            forgotten.append(f"{key}={shown(before[key])}")
    if forgotten:
        changes = "; ".join(differences.architecture.values())
        raise UserError(
            f"{saved.folder} was trained with {' '.join(forgotten)}, so {changes}. "
            "Add that setting, with its value or with the one that you want."
        )


def _require_steps_left(run: Identity, sampler: Sampler) -> None:
    total_steps = run.total_steps(sampler)
    if sampler.start_step >= total_steps:
        raise UserError(
            f"{run.config.exp_manager.resume_from_checkpoint} is at step {sampler.start_step}, "
            f"and this run ends at step {total_steps}. Raise trainer.max_steps, or load only the "
            "weights with model.weight_init_only=true."
        )


def require_same_classes(saved: Saved, differences: Differences) -> None:
    if differences.classes:
        raise UserError(
            f"{saved.folder} has other classes than this data. Name the data that it was trained "
            "on, or train a new head with model.weight_init_only=true."
        )


def require_same_adapter(saved: Saved, differences: Differences) -> None:
    if differences.adapter:
        raise UserError(
            f"{saved.folder} has other LoRA settings than this run: {differences.adapter}. Use "
            "those of its config.yaml, or merge it with `loomtrain export` and name the result "
            "as model.pretrained."
        )


def require_honest_validation(saved: Saved, is_at_risk: bool, only_scores: bool = False) -> None:
    """Refuse a validation that may have rows which the checkpoint has seen."""
    if not is_at_risk:
        return
    stored = saved.meta.settings.values
    if stored["data.data_prefix"]:
        splits = stored["data.splits_string"]
        fix = f"Keep its files as they were, and its data.splits_string={splits}."
    elif only_scores:
        fix = "Name rows that it has not seen with data.val_dir."
    else:
        fix = (
            "Name rows that it has not seen with data.val_dir, or set data.val_dir=null "
            "data.val_fraction=0."
        )
    raise UserError(
        f"The validation could take rows that {saved.folder} was trained on, since the data or "
        f"the split is not the one that it had. {fix}"
    )
