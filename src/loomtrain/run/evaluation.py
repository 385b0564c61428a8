"""Which weights `loomtrain evaluate` scores."""

import logging
import shlex
from functools import partial
from pathlib import Path

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.manifest import CorruptCheckpoint
from loomtrain.checkpoint.meta import CheckpointMeta, Saved
from loomtrain.config.run_settings import SOURCE, START_KEYS, RunSettings, changed_keys
from loomtrain.engine.rank import RankRun
from loomtrain.errors import UserError, short_list
from loomtrain.interop.hf.head_units import read_rescaled
from loomtrain.resolve.locate import METRICS_FILE
from loomtrain.run.announce import OF_INITIAL_WEIGHTS
from loomtrain.run.compare import Identity, compare
from loomtrain.run.directory import RunDirectory
from loomtrain.run.history import history_of
from loomtrain.run.objective_state import set_up_objective
from loomtrain.run.restore import identity_of, open_named_checkpoint, reference_weights
from loomtrain.run.saving import checkpoint_manager, data_digest, validation_digest
from loomtrain.run.spec_weights import exported_weights
from loomtrain.run.start import (
    require_honest_validation,
    require_same_adapter,
    require_same_classes,
)
from loomtrain.run.stored import exported_best, settings_in
from loomtrain.run.summary import Summary

logger = logging.getLogger(__name__)


def load_for_evaluation(run: RankRun, checkpoint: str | None) -> int:
    """Load the weights to score, and return their step.

    They are those of `checkpoint`, or else the run's best or newest checkpoint, or else its
    exported model, or else its initial weights.
    """
    if checkpoint:
        return _load_checkpoint(run, open_named_checkpoint(run, checkpoint, prefer_exported=True))
    directory = RunDirectory(run.config)
    named = None if run.spec.position else run.config.exp_manager.resume_from_checkpoint

    def load(own: Checkpoint | None) -> int:
        # A run that began from the named checkpoint has something later. Any other run's is not
        # what was asked for.
        if own and (not named or own.meta.settings.values[SOURCE] == named):
            return _load_checkpoint(run, own)
        if named:
            return _load_checkpoint(run, open_named_checkpoint(run, named, prefer_exported=True))
        return _load_without_checkpoint(run, directory)

    checkpoints = checkpoint_manager(run, directory)
    best = run.mesh.object_group.on_first_rank(lambda: exported_best(directory.path))
    if best is None:
        return checkpoints.with_latest(load, set_aside=False)
    logger.info(f"The run exported its best step, {best}.")
    if best in checkpoints.steps():
        try:
            return load(checkpoints.open(best))
        except CorruptCheckpoint as error:  # the exported model has the same weights
            logger.info(f"Its checkpoint is corrupt ({error.problem}).")
    return load(None)


def _load_checkpoint(run: RankRun, checkpoint: Checkpoint) -> int:
    saved = Saved(checkpoint.folder, checkpoint.meta)
    identity = identity_of(run)
    differences = compare(identity, saved.meta)
    changes = changed_keys(saved.meta.settings.trained, identity.settings.trained)
    if set(changes) - set(START_KEYS):
        fix = f"To score it as it was trained, run: loomtrain evaluate {checkpoint.folder}"
    else:
        fix = (
            "The settings are its own, so the model's config.json or the training data has "
            "changed. Undo that."
        )
    try:
        require_same_classes(saved, differences)
        require_same_adapter(saved, differences)
    except UserError as error:
        raise UserError(f"{error}\n{fix}") from None
    if differences.architecture:
        features = "; ".join(differences.architecture.values())
        raise UserError(f"{checkpoint.folder} holds a different model: {features}.\n{fix}")
    is_at_risk = (
        differences.held_out
        or differences.val_dir
        or _has_lost_its_split(run, identity, saved.meta)
    )
    require_honest_validation(saved, is_at_risk, only_scores=True)
    _tell_of_changed_data(run, saved.meta.settings, saved.meta.validation_digest)

    set_up_objective(run, checkpoint, lambda: reference_weights(run, saved.meta.began_from))
    stored_scale = saved.meta.choices.target_scale
    own_scale = run.spec.data.choices.target_scale
    read = partial(read_rescaled, checkpoint.read_weights, stored_scale, own_scale)
    run.buckets.load_params(read)
    logger.info(f"Scoring the checkpoint {checkpoint.folder}.")
    return saved.meta.step


def _tell_of_changed_data(run: RankRun, stored: RunSettings, digest: str | None) -> None:
    """Warn if the scores may not be those of unseen data, or of the run's own validation."""
    config = run.config
    lacks_training_data = stored.values["data.train_dir"] and not config.data.train_dir
    if lacks_training_data and not history_of(config).is_whole:
        logger.info(
            "Warning: the training data is not there, so rows that were trained on cannot be left "
            "out. If it has moved, name it with data.train_dir."
        )
    val_dir = RunSettings.of(run.config).values["data.val_dir"]
    if val_dir == stored.values["data.val_dir"] and digest not in (None, validation_digest(run)):
        logger.info(
            "Warning: the validation examples are not those that the run had, "
            "so these scores cannot be compared with its own."
        )


def _has_lost_its_split(run: RankRun, identity: Identity, meta: CheckpointMeta) -> bool:
    """Return whether the data has changed so much that the run's validation rows are lost."""
    prefixes = identity.settings.values["data.data_prefix"]
    if prefixes and prefixes == meta.settings.values["data.data_prefix"]:
        return identity.data.content != meta.data.content
    return run.spec.data.choices.held_out not in (None, meta.choices.held_out)


def _load_without_checkpoint(run: RankRun, directory: RunDirectory) -> int:
    config = run.config
    set_up_objective(run, None, lambda: run.read_initial_weights)
    summary = directory.summary()
    if summary and directory.model.exists():
        stored = settings_in(directory.path)
        if stored:
            _tell_of_changed_data(run, stored, summary.validation_digest)
        return _load_exported_model(run, directory.model, summary)
    if config.exp_manager.explicit_log_dir and settings_in(directory.path):
        raise UserError(
            f"The run in {directory.path} has neither a checkpoint nor an exported model. Train "
            f"it first.{_way_to_score_base(directory)}"
        )
    others = sorted(path.parent for path in directory.path.parent.glob(f"*/{METRICS_FILE}"))
    hint = ""
    if others:
        hint = f" To score a run with other settings, name its directory: {short_list(others, 3)}"
    if not run.spec.pretrained:
        raise UserError(
            f"{directory.path} has no weights to score. Train first, or set model.pretrained.{hint}"
        )
    source = (
        config.exp_manager.resume_from_checkpoint or f"model.pretrained={config.model.pretrained}"
    )
    if run.spec.pretrained.new_tensors:
        raise UserError(
            f"{source} has no head for this task and these labels, so the score would be that of "
            f"random weights ({short_list(run.spec.pretrained.new_tensors, 4)}). Set the task and "
            f"the labels that it was trained for, or train it first.{hint}"
        )
    logger.info(f"Scoring {source}, since {directory.path} has no weights.{hint}")
    for notice in run.spec.notices:
        if notice.code in OF_INITIAL_WEIGHTS:
            logger.info(notice.text)
    run.buckets.load_params(run.read_initial_weights)
    return 0


def _way_to_score_base(directory: RunDirectory) -> str:
    base = directory.config.model.pretrained
    if base is None:
        return ""
    words = [
        str(directory.path / "config.yaml"),
        f"model.pretrained={base}",
        f"exp_manager.explicit_log_dir={directory.path}-base",
    ]
    return f" To score the model that it began from, run: loomtrain evaluate {shlex.join(words)}"


def _load_exported_model(run: RankRun, folder: Path, summary: Summary) -> int:
    data = run.config.data
    holds_out = data.val_fraction and not data.val_dir
    if holds_out and summary.data_digest not in (None, data_digest(run)):
        raise UserError(
            f"data.val_fraction may hold out rows that {folder} was trained on, since the data or "
            "the split is not the one that it had. Name rows that it has not seen with "
            "data.val_dir."
        )
    logger.info(f"Scoring the run's exported model, {folder}.")
    merged = exported_weights(folder, run.spec)
    run.buckets.load_params(partial(run.read_weights, merged))
    return summary.step_of_model
