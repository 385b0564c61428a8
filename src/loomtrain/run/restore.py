"""Carrying out a start: opening the checkpoints to decide by, and loading the chosen weights."""

import copy
import logging
import math
from dataclasses import replace
from functools import partial
from uuid import uuid4

from torch import Tensor

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.meta import BaseModel, CheckpointMeta, Saved, TrainState
from loomtrain.config.run_settings import OPTIONAL_SECTIONS, RunSettings, changed_keys
from loomtrain.config.secrets import without_passwords
from loomtrain.engine.rank import RankRun
from loomtrain.errors import UserError
from loomtrain.interop.base_model import open_checkpoint
from loomtrain.interop.hf import head_units
from loomtrain.models.param_spec import Part, Role
from loomtrain.parallel.sharding import ReadChunk, TensorChunk
from loomtrain.resolve.code import code_digest
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.sources import pretrained_of
from loomtrain.run.compare import Identity
from loomtrain.run.directory import RunDirectory
from loomtrain.run.held_out import shares_a_source
from loomtrain.run.objective_state import set_up_objective
from loomtrain.run.saving import Lineage, model_meta, training_data, validation_digest
from loomtrain.run.spec_weights import refuse_frozen_random
from loomtrain.run.start import Fork, Fresh, Place, Resume, Start, WeightsOnly, decide_start
from loomtrain.run.stored import find_checkpoint
from loomtrain.specs.families.family import Head

logger = logging.getLogger(__name__)

_KEEP_THE_DATA = (
    "Use the config and the data that the run had, for which the checkpoint holds the "
    "reference's scores."
)


def identity_of(run: RankRun) -> Identity:
    """Describe the run for a comparison with checkpoints. All ranks call this."""
    config = run.config
    pretrained = run.spec.pretrained
    base = None
    # Any other source is a conversion from NxDT, which is only cached.
    if pretrained and pretrained.source == pretrained_of(config):
        digest = run.mesh.object_group.on_first_rank(lambda: pretrained.digest)
        base = BaseModel(
            str(config.model.pretrained),
            digest,
            holds_frozen_weights=bool(config.model_alignment_strategy.peft),
        )
    return Identity(
        config=config,
        settings=RunSettings.of(config),
        data=training_data(run),
        model=model_meta(run, base),
        code=run.mesh.object_group.on_first_rank(lambda: code_digest(config)),
        validation_digest=validation_digest(run),
        sampler=run.spec.sampler,
    )


def find_start(
    run: RankRun, identity: Identity, directory: RunDirectory, own: Checkpoint | None
) -> tuple[Start, Checkpoint | None]:
    """Return the start and the checkpoint to load for it. `own` is the run's newest one."""
    checkpoint = own

    def open_named() -> Saved | Fresh:
        nonlocal checkpoint
        position = run.spec.position
        if position:  # it is NxDT's, and has become the initial weights
            return Fresh(identity.sampler_at(position.step, position.consumed))
        source = str(run.config.exp_manager.resume_from_checkpoint)
        checkpoint = open_named_checkpoint(
            run, source, prefer_exported=run.config.model.weight_init_only
        )
        return Saved(checkpoint.folder, checkpoint.meta)

    def look_around() -> Place:
        return Place(
            str(directory.path),
            directory.checkpoints,
            directory.earlier_settings(),
            directory.new_run_hint(),
            directory.names_own_checkpoint,
        )

    place = run.mesh.object_group.on_first_rank(look_around)
    start = decide_start(identity, place, Saved(own.folder, own.meta) if own else None, open_named)
    return start, checkpoint


def open_named_checkpoint(run: RankRun, source: str, prefer_exported: bool) -> Checkpoint:
    folder = run.mesh.object_group.on_first_rank(lambda: find_checkpoint(source, prefer_exported))
    return open_checkpoint(folder, run.mesh.object_group, base_elsewhere=pretrained_of(run.config))


def train_state_at(start: Start) -> TrainState:
    if isinstance(start, Resume | Fork):
        return copy.deepcopy(start.saved.meta.train_state)
    return TrainState(step=start.sampler.start_step)


def load(run: RankRun, identity: Identity, start: Start, checkpoint: Checkpoint | None) -> Lineage:
    """Fill the model and the optimizer. `checkpoint` is the one that the start names."""
    if isinstance(start, Fresh):
        _load_initial_weights(run, start)
        return Lineage(uuid4().hex, identity.model.base, identity.code)

    assert checkpoint is not None
    if _keeps_origin(identity, start):
        began_from = checkpoint.meta.began_from
    else:
        began_from = checkpoint.folder.url
    if isinstance(start, WeightsOnly):
        _load_weights_only(run, start, checkpoint)
    else:
        set_up_objective(run, checkpoint, lambda: reference_weights(run, began_from))
        _load_state(run, start, checkpoint)
    run_id = checkpoint.meta.run_id if continues_directory(start) else uuid4().hex
    return Lineage(run_id, _inherited_base(identity, checkpoint), identity.code, began_from)


def _keeps_origin(identity: Identity, start: Resume | Fork | WeightsOnly) -> bool:
    """Return whether this start goes on with the checkpoint's work, or begins a new stage."""
    if not isinstance(start, Fork):
        return isinstance(start, Resume)
    before = start.saved.meta.settings
    now = identity.settings
    same_methods = all(
        before.values.get(section) == now.values.get(section) for section in OPTIONAL_SECTIONS
    )
    return same_methods and shares_a_source(now, before)


def continues_directory(start: Start) -> bool:
    """Return whether the steps before this start were trained in the same folder."""
    return isinstance(start, Resume) or (isinstance(start, Fork) and start.in_place)


def _inherited_base(identity: Identity, checkpoint: Checkpoint) -> BaseModel | None:
    """Return the base for later checkpoints.

    It holds their frozen weights only if it is at hand.
    """
    stored_base = checkpoint.meta.model.base
    own_base = identity.model.base
    if stored_base is None:
        return None
    if own_base and own_base.digest == stored_base.digest:
        return replace(own_base, holds_frozen_weights=stored_base.holds_frozen_weights)
    return replace(stored_base, holds_frozen_weights=False)


def _load_initial_weights(run: RankRun, start: Fresh) -> None:
    set_up_objective(run, None, lambda: run.read_initial_weights)
    step = start.sampler.start_step
    if step:
        logger.info(
            f"Warning: resuming after step {step} of an NxDT checkpoint. NxDT leaves most ZeRO-1 "
            "shards of the optimizer state out of its checkpoints, so the optimizer state is "
            "reset."
        )
    run.buckets.load_params(run.read_initial_weights)


def _load_weights_only(run: RankRun, start: WeightsOnly, checkpoint: Checkpoint) -> None:
    needs_new_head = start.has_other_classes or _predicts_other_numbers(run, checkpoint)
    read = partial(_read_weights_only, run, checkpoint, needs_new_head)
    set_up_objective(run, None, lambda: read)
    logger.info(f"Loading only the weights of {checkpoint.folder}.")
    run.buckets.load_params(read)
    if start.changes:
        logger.info(f"Warning: its model differs from this run's: {'; '.join(start.changes)}.")


def _predicts_other_numbers(run: RankRun, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's regression head is for targets of another size."""
    scale = run.spec.data.choices.target_scale
    if scale is None or not checkpoint.has_weight(head_units.WEIGHT):
        return False

    def in_users_units(name: str) -> Tensor:
        return head_units.in_users_units(
            name, checkpoint.weight(name), checkpoint.meta.choices.target_scale
        )

    bias = in_users_units(head_units.BIAS) if checkpoint.has_weight(head_units.BIAS) else None
    if head_units.suits(in_users_units(head_units.WEIGHT), bias, scale):
        return False
    logger.info(
        f"The head of {checkpoint.folder} predicts numbers of another size than these targets. It "
        "is replaced."
    )
    return True


def _read_weights_only(
    run: RankRun, checkpoint: Checkpoint, needs_new_head: bool, chunk: TensorChunk
) -> None:
    """Fill a chunk from the checkpoint, unless it is of a new adapter or a new head."""
    param_spec = run.buckets.specs[chunk.name]
    is_for_other_classes = needs_new_head and param_spec.part is Part.CLASSIFIER
    is_for_other_task = chunk.name.startswith("head.") and checkpoint.head is not run.spec.head
    may_be_new = is_for_other_task or param_spec.role is Role.LORA
    if is_for_other_classes or (may_be_new and not checkpoint.has_weight(chunk.name)):
        refuse_frozen_random(run.spec, run.model, chunk.name)
        run.read_initial_weights(chunk)
    else:
        stored_scale = checkpoint.meta.choices.target_scale
        head_units.read_rescaled(
            checkpoint.read_weights, stored_scale, run.spec.data.choices.target_scale, chunk
        )


def _load_state(run: RankRun, start: Resume | Fork, checkpoint: Checkpoint) -> None:
    meta = checkpoint.meta
    run.buckets.load_params(checkpoint.read_weights)
    if isinstance(start, Resume) or start.keeps_optimizer:
        checkpoint.restore_optimizer(run.buckets, run.optimizer)

    logger.info(f"Resuming after step {meta.step}, from {checkpoint.folder}.")
    if isinstance(start, Fork) and start.changes:
        logger.info("\n  ".join(["Changed since that checkpoint:", *start.changes]))
    if checkpoint.architecture.tied and not run.spec.architecture.tied and run.spec.head is Head.LM:
        logger.info(
            "Its LM head was tied to the embedding. From here on the two are trained apart."
        )
    last_rate = meta.train_state.metrics.get("lr")
    if last_rate is not None and not math.isclose(last_rate, run.learning_rate(meta.step - 1)):
        logger.info(
            f"{_change_of_schedule(run, meta)}, so the learning rate jumps from "
            f"{last_rate:.3g} to {run.learning_rate(meta.step):.3g}."
        )


def _change_of_schedule(run: RankRun, meta: CheckpointMeta) -> str:
    changed = changed_keys(meta.settings.trained, RunSettings.of(run.config).trained)
    of_rate = [key for key in changed if key.startswith(("model.optim.lr", "model.optim.sched."))]
    if of_rate:
        return f"This run has another {' and '.join(of_rate)}"
    return f"The schedule now spans {run.total_steps:,} steps"


def reference_weights(run: RankRun, began_from: str | None) -> ReadChunk:
    """Return how to read the weights that the run began with, which are DPO's reference."""
    if began_from is None or run.spec.position:
        return run.read_initial_weights
    named = run.config.exp_manager.resume_from_checkpoint
    if locate(began_from) is Kind.REMOTE:
        # A folder is not trusted to name a URL, unless it lies at the one that the user has named.
        if not named or not began_from.startswith(without_passwords(named)):
            raise UserError(
                f"DPO's reference is {began_from}, which is not opened unasked. {_KEEP_THE_DATA}"
            )
        began_from = named + began_from.removeprefix(without_passwords(named))
    elif locate(began_from) in (Kind.NAME, Kind.NXDT):
        raise UserError(
            f"DPO's reference is {began_from}, which cannot be opened here. {_KEEP_THE_DATA}"
        )
    first = open_named_checkpoint(run, began_from, prefer_exported=False)
    return partial(_read_weights_only, run, first, False)
