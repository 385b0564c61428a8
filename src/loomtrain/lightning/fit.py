"""One rank's training, from claiming the run directory to the exported model."""

from contextlib import nullcontext
from typing import Any

from pytorch_lightning.loggers import TensorBoardLogger

from loomtrain.checkpoint.hf.export import export, export_adapter
from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.state import STATE, Checkpoint
from loomtrain.engine import resume
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import UserError
from loomtrain.lightning.callbacks.checkpoint import CheckpointCallback, restore_callbacks
from loomtrain.lightning.callbacks.profiler import ProfilerCallback
from loomtrain.lightning.module import Module
from loomtrain.lightning.private import set_validation
from loomtrain.lightning.trainer import make_trainer, user_plugins
from loomtrain.utils import console
from loomtrain.utils.signals import PreemptionSignal
from loomtrain.utils.storage import Folder


def fit(run: Run, stop: PreemptionSignal) -> dict[str, Any]:
    """Returns the summary."""
    directory = RunDirectory(run.config)
    with directory.lock() if run.mesh.rank == 0 else nullcontext():
        return _fit(run, stop, directory)


def _fit(run: Run, stop: PreemptionSignal, directory: RunDirectory) -> dict[str, Any]:
    manager, first = run.config.exp_manager, run.mesh.rank == 0
    callbacks, loggers = user_plugins(run)
    checkpoints = resume.checkpoint_manager(run, directory)
    summary = run.mesh.cpu.broadcast_object(directory.summary)
    if summary and summary["status"] == "finished":  # which can be confirmed without reading the tensors
        checkpoint, own = resume.find_checkpoint(run, directory, checkpoints.latest(set_aside=False, only=STATE))
        resume.restore_position(run, checkpoint, own)
        if _nothing_to_do(run, directory, summary, checkpoint is not None):
            return summary
    checkpoint, own = resume.find_checkpoint(run, directory, checkpoints.latest())
    train_state = resume.restore_position(run, checkpoint, own)
    if train_state.step >= run.total_steps and not own:
        raise UserError(
            f"{manager.resume_from_checkpoint} is at step {train_state.step}, and this run ends at step "
            f"{run.total_steps}. Raise trainer.max_steps, or load only the weights with model.weight_init_only=true."
        )

    if manager.create_checkpoint_callback:
        run.mesh.cpu.broadcast_object(checkpoints.require_writable)
    _introduce(run, directory, train_state.step)
    resume.load(run, checkpoint, own)
    restore_callbacks(callbacks, train_state.callbacks)
    if first:
        directory.begin(train_state.step, train_state.validated)
        console.keep_transcript(directory.path / "log.txt")
    if manager.create_tensorboard_logger:
        purge = train_state.step + 1 if own else None
        loggers.append(TensorBoardLogger(directory.path, "tensorboard", "", default_hp_metric=False, purge_step=purge))

    saved_step = train_state.step if own or directory.names_own_checkpoint else -1
    saving = CheckpointCallback(checkpoints, callbacks, saved_step)
    module = Module(run, train_state, stop, directory.record)
    steps = run.config.trainer.profile_steps
    profiling = [ProfilerCallback(steps, train_state.step, directory.path / "profile")] if steps else []
    every = [*callbacks, *profiling, *[saving] * manager.create_checkpoint_callback]
    trainer = make_trainer(module, every, loggers, directory.path)

    def validate() -> None:
        if run.validation_batches and not (train_state.validated or module.interrupted):
            set_validation(trainer, True)
            trainer.validate(module, verbose=False)

    stop.install_handlers()
    if run.validates_after(train_state.step) and (own or train_state.step == 0):
        validate()  # the starting model; or a validation that an interruption cut short
    if train_state.step < run.total_steps and not module.interrupted:
        trainer.fit(module)
    validate()  # a callback ended the run early
    stop.heartbeat(False)
    if manager.create_checkpoint_callback and train_state.step:
        saving.save(module)
        checkpoints.wait()
    return _finish(module, directory, checkpoints)


def _nothing_to_do(run: Run, directory: RunDirectory, summary: dict[str, Any], can_resume: bool) -> bool:
    if max(summary["global_step"], summary.get("max_steps", 0)) >= run.total_steps:
        console.say(
            f"The run in {directory.path} finished at step {summary['global_step']}, so there is nothing to do.\n"
            f"Raise trainer.max_steps or trainer.max_epochs to continue it. {directory.new_run_hint()}"
        )
        return True
    if not can_resume:
        raise UserError(f"The run in {directory.path} finished without a checkpoint. {directory.new_run_hint()}")
    return False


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


def _finish(module: Module, directory: RunDirectory, checkpoints: CheckpointManager) -> dict[str, Any]:
    run, train_state, manager = module.run, module.train_state, module.run.config.exp_manager
    exports = manager.export_model and not module.interrupted
    source = checkpoints.root / f"step-{train_state.step}"
    if exports and not manager.create_checkpoint_callback:  # the ranks' shards meet on disk all the same
        source = Folder(str(directory.path / ".weights"))
        resume.snapshot(run, train_state, with_optimizer=False).write(source, run.mesh.checkpoint)

    layout = run.mesh.layout
    ranks = run.mesh.cpu.all_gather_object((run.device.peak_bytes(), *run.device.graph_counts()))
    peaks, compiled, cached = map(list, zip(*ranks, strict=True))
    summary = {
        "status": "interrupted" if module.interrupted else "finished",
        **train_state.validation,
        **train_state.metrics,
        "global_step": train_state.step,
        "max_steps": run.total_steps,
        "device": run.device.name,
        "precision": run.precision,
        "layout": {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp, "virtual_pp": layout.virtual_pp},
        "peak_bytes": peaks,
        "first_step_seconds": module.first_step_seconds,
        "graphs_compiled": sum(compiled),
        "graphs_from_cache": sum(cached),
        "run_dir": str(directory.path),
    }
    if run.mesh.rank == 0:
        if exports:
            export(Checkpoint(source), directory.model)
            export_adapter(Checkpoint(source), directory.path / "adapter")
            Folder(str(directory.path / ".weights")).remove()
            peaks[0] = run.device.peak_bytes()
        directory.write_summary(summary)
        _conclude(module, directory, summary)
    return summary


def _conclude(module: Module, directory: RunDirectory, summary: dict[str, Any]) -> None:
    run, step = module.run, summary["global_step"]
    if run.config.compile.enabled:
        console.say(f"Graphs: {summary['graphs_from_cache']} from the cache, {summary['graphs_compiled']} compiled.")
    if module.interrupted:
        saved = run.config.exp_manager.create_checkpoint_callback and step
        outcome = "A checkpoint is saved. Run the same command to resume." if saved else "Nothing is saved."
        console.say(f"Interrupted after step {step}. {outcome}")
        return
    if module.sums.any() and (report := run.task.report(run.task.unflatten(module.sums))):
        console.say(f"\n{report}\n")
    console.say(f"Finished at step {step}.")
    if run.config.exp_manager.export_model:
        console.say(f"The model is in {directory.model}")
        if run.task.tokenizer:
            console.say(f"Try it in Python: transformers.pipeline({run.task.pipeline!r}, {str(directory.model)!r})")
    if run.config.data.train_dir == "builtin:python_docs":
        console.say("Train on your text: CONF_FILE=smollm2_135m ./train.sh data.train_dir=my.txt data.val_dir=null")
