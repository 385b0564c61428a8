"""One rank's training, from claiming the run directory to the end of the loop."""

import json
import pickle
from contextlib import ExitStack
from functools import partial
from typing import Any

from loomtrain.checkpoint.claim import claimed, require_space, sole_writer
from loomtrain.checkpoint.manager import CheckpointManager, steps_in
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.config.registry import alignment_of, task_name
from loomtrain.engine import resume
from loomtrain.engine.resume import TrainState
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import UserError
from loomtrain.lightning.callbacks.best import BestStep
from loomtrain.lightning.callbacks.checkpoint import CheckpointCallback, restore_callbacks
from loomtrain.lightning.callbacks.profiler import ProfilerCallback
from loomtrain.lightning.finish import already_finished, finish, save_weights
from loomtrain.lightning.loggers import create_loggers, logging_to, tensorboard_logger
from loomtrain.lightning.module import Module
from loomtrain.lightning.private import set_validation
from loomtrain.lightning.trainer import make_trainer, plain_attributes, user_callbacks
from loomtrain.optim.optimizers import state_per_weight
from loomtrain.utils import console
from loomtrain.utils.signals import PreemptionSignal


def fit(run: Run, stop: PreemptionSignal, callbacks: bytes | None = None) -> dict[str, Any]:
    """Returns the summary. With the pickled `callbacks` of a script, it also has what they have recorded."""
    directory, given = RunDirectory(run.config), pickle.loads(callbacks) if callbacks else []
    with ExitStack() as held:
        held.enter_context(sole_writer(directory.path, directory.lock, run.mesh.cpu))
        checkpoints = resume.checkpoint_manager(run, directory)
        summary = already_finished(run, directory, checkpoints) or _fit(run, stop, directory, checkpoints, held, given)
    return summary | {"callbacks": [plain_attributes(each) for each in given]} if given else summary


def _fit(
    run: Run,
    stop: PreemptionSignal,
    directory: RunDirectory,
    checkpoints: CheckpointManager,
    held: ExitStack,
    given: list[Any],
) -> dict[str, Any]:
    config, manager = run.config, run.config.exp_manager
    callbacks = user_callbacks(run, given)
    if not callbacks:  # they may read the model's weights between steps
        run.train_step.expect_no_readers()
    if manager.create_checkpoint_callback:
        run.mesh.cpu.broadcast_object(checkpoints.refuse_foreign_folders)
    train_state, own = checkpoints.with_latest(partial(_start, run, directory, []))
    restore_callbacks(callbacks, train_state.callbacks)
    best = _best_so_far(run, directory, checkpoints, train_state, own or directory.names_own_checkpoint)
    callbacks += [best] * bool(run.validation_batches)
    loggers = create_loggers(config, directory.path, own)
    if manager.create_tensorboard_logger:
        loggers.append(tensorboard_logger(directory.path, train_state.step if own else None))

    def protect_checkpoints() -> None:
        checkpoints.protected = set(directory.finished_steps())
        if manager.export_model == "best" and best.step is not None:
            checkpoints.protected.add(best.step)

    def keep_best(module: Module) -> None:
        if not manager.create_checkpoint_callback:
            save_weights(module, directory)
            return
        checkpoints.wait()  # an earlier save must not delete the last best before this one is stored
        run.mesh.cpu.broadcast_object(protect_checkpoints)
        saving.save(module, manager.async_checkpointing)

    def begin() -> None:
        _prove_saving(run, train_state, directory)
        if manager.create_checkpoint_callback:
            held.enter_context(claimed(checkpoints.root, directory.owner()))
        directory.begin(train_state.step, train_state.validated, str(run.mesh.layout))
        protect_checkpoints()
        console.keep_transcript(directory.path / "log.txt")
        held.enter_context(logging_to(loggers, config, directory.path, own, directory.status))

    run.mesh.cpu.broadcast_object(begin)
    console.keep_rank_log(directory.path / "logs", run.mesh.rank)

    saved_step = train_state.step if own or directory.names_own_checkpoint else -1
    saving = CheckpointCallback(checkpoints, callbacks, saved_step, train_state.validated)
    if manager.export_model == "best":
        best.keep = keep_best
    module = Module(run, train_state, stop, directory.record)
    steps = config.trainer.profile_steps
    profiling = [ProfilerCallback(steps, train_state.step, directory.path / "profile")] if steps else []
    every = [*callbacks, *profiling, *[saving] * manager.create_checkpoint_callback]
    trainer = make_trainer(module, every, loggers, directory.path)

    def validate() -> None:
        if run.validation_batches and not (train_state.validated or module.interrupted):
            set_validation(trainer, True)
            trainer.validate(module, verbose=False)

    held.enter_context(stop.interrupting_blocked_calls())
    stop.install_handlers()
    if run.validates_after(train_state.step) and (own or train_state.step == 0):
        validate()  # the initial model; or a validation that was interrupted
    if train_state.step < run.total_steps and not (module.interrupted or best.out_of_patience):
        trainer.fit(module)
    validate()  # a callback ended the run early
    stop.heartbeat(False)
    if manager.create_checkpoint_callback and train_state.step:
        saving.save(module)
        checkpoints.wait()
    return finish(module, directory, checkpoints, best)


def _best_so_far(
    run: Run, directory: RunDirectory, checkpoints: CheckpointManager, train_state: TrainState, own: bool
) -> BestStep:
    """A run that starts from another's checkpoint has no best step yet."""
    best = BestStep(run)
    if own and run.validation_batches and best.state_key in train_state.callbacks:
        restore_callbacks([best], train_state.callbacks)
    elif own and run.validation_batches:
        last = train_state.validation.get("global_step", -1)
        best.replay(run.mesh.cpu.broadcast_object(lambda: list(directory.records("val_samples"))), last)
    needed = run.config.exp_manager.export_model == "best" and best.step is not None
    if needed and best.step not in run.mesh.cpu.broadcast_object(lambda: steps_in(checkpoints.root)):
        console.say(f"Warning: no checkpoint holds the best step so far, {best.step}, so the best is chosen anew.")
        best.forget()
    return best


def _start(run: Run, directory: RunDirectory, tried: list[Any], latest: Checkpoint | None) -> tuple[TrainState, bool]:
    """Load the weights. Returns where the run stands, and whether that is from a checkpoint of its own."""
    checkpoint, own = resume.find_checkpoint(run, directory, latest)
    train_state = resume.restore_position(run, checkpoint, own)
    if train_state.step >= run.total_steps and not own:
        raise UserError(
            f"{run.config.exp_manager.resume_from_checkpoint} is at step {train_state.step}, and this run ends at step "
            f"{run.total_steps}. Raise trainer.max_steps, or load only the weights with model.weight_init_only=true."
        )
    if not tried:
        _introduce(run, directory, train_state.step)
    tried.append(checkpoint)
    resume.load(run, checkpoint, own)
    return train_state, own


def _introduce(run: Run, directory: RunDirectory, step: int) -> None:
    task, layout, strategy = run.task, run.mesh.layout, run.config.distributed_strategy
    purpose = alignment_of(run.config) or task_name(run.config)
    joint = " and" if " with " in str(layout) else " with"
    zero = f"{joint} ZeRO-{strategy.zero_stage}" if layout.zero_ranks() > 1 and strategy.zero1 else ""
    for notice in (*run.config.notices, *task.notices):
        console.say(notice)
    console.say(
        f"Training {task.architecture.model_type} ({run.parameters:,} parameters) for {purpose} on "
        f"{run.device.name}: {layout}{zero}, {run.precision}.\n"
        f"{run.sampler.size:,} examples of up to {task.seq_length} tokens; {run.total_steps:,} steps of "
        f"{run.sampler.batch_size}.\n"
        f"{'Run directory:' if step else 'New run in'} {directory.path}"
    )


def _prove_saving(run: Run, train_state: TrainState, directory: RunDirectory) -> None:
    """Whatever would fail at the first save should fail before the first step."""
    manager = run.config.exp_manager
    state, _ = resume.describe(run, train_state)
    json.dumps(state)
    if manager.create_checkpoint_callback and not run.config.model_alignment_strategy.peft:
        size = 4 * run.parameters * (1 + state_per_weight(run.config.model.optim))
        require_space(directory.checkpoints, size, "A checkpoint", "Free some, or set exp_manager.checkpoint_dir.")
    if manager.export_model:
        size = run.dtype.itemsize * run.parameters
        require_space(str(directory.path), size, "The exported model", "Free some, or set exp_manager.exp_dir.")
