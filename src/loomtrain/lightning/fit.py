"""One rank's training, from claiming the run directory to the end of the loop."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

from loomtrain.checkpoint.claim import claimed, require_space
from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.engine import resume
from loomtrain.engine.resume import TrainState
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import UserError
from loomtrain.lightning.callbacks.checkpoint import CheckpointCallback, restore_callbacks
from loomtrain.lightning.callbacks.profiler import ProfilerCallback
from loomtrain.lightning.finish import already_finished, finish
from loomtrain.lightning.loggers import create_loggers, logging_to, tensorboard_logger
from loomtrain.lightning.module import Module
from loomtrain.lightning.private import set_validation
from loomtrain.lightning.trainer import make_trainer, user_callbacks
from loomtrain.optim.optimizers import state_per_weight
from loomtrain.utils import console
from loomtrain.utils.signals import PreemptionSignal


def fit(run: Run, stop: PreemptionSignal) -> dict[str, Any]:
    """Returns the summary."""
    directory = RunDirectory(run.config)
    with ExitStack() as held:
        run.mesh.cpu.broadcast_object(lambda: held.enter_context(directory.lock()))
        checkpoints = resume.checkpoint_manager(run, directory)
        return already_finished(run, directory, checkpoints) or _fit(run, stop, directory, checkpoints, held)


def _fit(
    run: Run, stop: PreemptionSignal, directory: RunDirectory, checkpoints: CheckpointManager, held: ExitStack
) -> dict[str, Any]:
    config, manager = run.config, run.config.exp_manager
    callbacks = user_callbacks(run)
    if manager.create_checkpoint_callback:
        run.mesh.cpu.broadcast_object(checkpoints.refuse_foreign_folders)
    train_state, own = checkpoints.with_latest(partial(_start, run, directory, []))
    restore_callbacks(callbacks, train_state.callbacks)
    loggers = create_loggers(config, directory.path, own)
    if manager.create_tensorboard_logger:
        loggers.append(tensorboard_logger(directory.path, train_state.step if own else None))

    def begin() -> None:
        _prove_saving(run, train_state, directory)
        if manager.create_checkpoint_callback:
            held.enter_context(claimed(checkpoints.root, directory.owner()))
        directory.begin(train_state.step, train_state.validated)
        checkpoints.protected = set(directory.finished_steps())
        console.keep_transcript(directory.path / "log.txt")
        held.enter_context(logging_to(loggers, config, directory.path, own, directory.status))

    run.mesh.cpu.broadcast_object(begin)
    console.keep_rank_log(directory.path / "logs", run.mesh.rank)

    saved_step = train_state.step if own or directory.names_own_checkpoint else -1
    saving = CheckpointCallback(checkpoints, callbacks, saved_step, train_state.validated)
    module = Module(run, train_state, stop, directory.record)
    steps = config.trainer.profile_steps
    profiling = [ProfilerCallback(steps, train_state.step, directory.path / "profile")] if steps else []
    every = [*callbacks, *profiling, *[saving] * manager.create_checkpoint_callback]
    trainer = make_trainer(module, every, loggers, directory.path)

    def validate() -> None:
        if run.validation_batches and not (train_state.validated or module.interrupted):
            set_validation(trainer, True)
            trainer.validate(module, verbose=False)

    stop.install_handlers()
    if run.validates_after(train_state.step) and (own or train_state.step == 0):
        validate()  # the initial model; or a validation that was interrupted
    if train_state.step < run.total_steps and not module.interrupted:
        trainer.fit(module)
    validate()  # a callback ended the run early
    stop.heartbeat(False)
    if manager.create_checkpoint_callback and train_state.step:
        saving.save(module)
        checkpoints.wait()
    return finish(module, directory, checkpoints)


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
    task, layout = run.task, run.mesh.layout
    zero = " with ZeRO-1" if layout.dp > 1 and run.config.distributed_strategy.zero1 else ""
    for notice in (*run.config.notices, *task.notices):
        console.say(notice)
    console.say(
        f"Training {task.architecture.model_type} ({run.parameters:,} parameters) for {run.config.task} on "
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
