"""One rank's training, from claiming the run directory to the exported model."""

from contextlib import nullcontext
from typing import Any

from pytorch_lightning.loggers import TensorBoardLogger

from loomtrain import console, resume
from loomtrain.checkpoint.export import export, export_adapter
from loomtrain.checkpoint.shelf import Shelf
from loomtrain.checkpoint.snapshot import Checkpoint
from loomtrain.errors import UserError
from loomtrain.lightning.module import Module
from loomtrain.lightning.profiling import Profiling
from loomtrain.lightning.saving import Saving, restore_callbacks
from loomtrain.lightning.trainer import make_trainer, users_own
from loomtrain.run import Run
from loomtrain.rundir import RunDirectory
from loomtrain.stop import Stop
from loomtrain.storage import Folder


def train(run: Run, stop: Stop) -> dict[str, Any]:
    """Returns the summary."""
    directory = RunDirectory(run.config)
    with directory.lock() if run.mesh.rank == 0 else nullcontext():
        return _train(run, stop, directory)


def _train(run: Run, stop: Stop, directory: RunDirectory) -> dict[str, Any]:
    manager, first = run.config.exp_manager, run.mesh.rank == 0
    callbacks, loggers = users_own(run)
    shelf = Shelf(Folder(directory.checkpoints), manager.checkpoint_callback_params, run.mesh.savers)
    checkpoint, own = resume.find_start(run, directory, shelf)
    progress = resume.take_position(run, checkpoint, own)
    if finished := run.mesh.hosts.from_first(lambda: _already_finished(run, directory, checkpoint is not None)):
        return finished
    if progress.step >= run.total_steps and not own:
        raise UserError(
            f"{manager.resume_from_checkpoint} is at step {progress.step}, and this run ends at step "
            f"{run.total_steps}. Raise trainer.max_steps, or take the weights alone with model.weight_init_only=true."
        )

    if manager.create_checkpoint_callback:
        run.mesh.hosts.from_first(shelf.require_writable)
    _introduce(run, directory, progress.step)
    resume.load(run, checkpoint, own)
    restore_callbacks(callbacks, progress.callbacks)
    if first:
        directory.begin(progress.step, progress.validated)
        console.keep_transcript(directory.path / "log.txt")
    if manager.create_tensorboard_logger:
        purge = progress.step + 1 if own else None
        loggers.append(TensorBoardLogger(directory.path, "tensorboard", "", default_hp_metric=False, purge_step=purge))

    saving = Saving(shelf, callbacks, progress.step if own or directory.names_own_checkpoint else -1)
    module = Module(run, progress, stop, directory.record)
    steps = run.config.trainer.profile_steps
    profiling = [Profiling(steps, progress.step, directory.path / "profile")] if steps else []
    every = [*callbacks, *profiling, *[saving] * manager.create_checkpoint_callback]
    trainer = make_trainer(module, every, loggers, directory.path)

    def validate() -> None:
        if run.validation_batches and not (progress.validated or module.interrupted):
            trainer.limit_val_batches = 1.0
            trainer.validate(module, verbose=False)

    stop.listen()
    if run.validates_after(progress.step) and (own or progress.step == 0):
        validate()  # the starting model; or a validation that an interruption cut short
    if progress.step < run.total_steps and not module.interrupted:
        trainer.fit(module)
    validate()  # a callback ended the run early
    stop.beat(False)
    if manager.create_checkpoint_callback and progress.step:
        saving.save(module)
        shelf.wait()
    return _finish(module, directory, shelf)


def _already_finished(run: Run, directory: RunDirectory, can_resume: bool) -> dict[str, Any] | None:
    summary = directory.summary()
    if not summary or summary["status"] != "finished":
        return None
    if max(summary["global_step"], summary.get("max_steps", 0)) >= run.total_steps:
        console.say(
            f"The run in {directory.path} finished at step {summary['global_step']}, so there is nothing to do.\n"
            f"Raise trainer.max_steps or trainer.max_epochs to continue it. {directory.afresh()}"
        )
        return summary
    if not can_resume:
        raise UserError(
            f"The run in {directory.path} finished, and has no checkpoint to continue. {directory.afresh()}"
        )
    return None


def _introduce(run: Run, directory: RunDirectory, step: int) -> None:
    task, layout = run.inputs.task, run.mesh.layout
    zero = " with ZeRO-1" if layout.dp > 1 and run.config.distributed_strategy.zero1 else ""
    for notice in (*run.config.notices, *task.notices):
        console.say(notice)
    console.say(
        f"Training {task.architecture.family} ({run.parameters:,} parameters) for {run.config.task} on "
        f"{run.mesh.device.name}: {layout}{zero}, {run.precision}.\n"
        f"{run.order.size:,} examples of up to {task.seq_length} tokens; {run.total_steps:,} steps of "
        f"{run.order.batch_size}.\n"
        f"{'Run directory:' if step else 'A new run, in'} {directory.path}"
    )


def _finish(module: Module, directory: RunDirectory, shelf: Shelf) -> dict[str, Any]:
    run, progress, manager = module.run, module.progress, module.run.config.exp_manager
    exports = manager.export_model and not module.interrupted
    source = shelf.root / f"step-{progress.step}"
    if exports and not manager.create_checkpoint_callback:  # the ranks' pieces meet on disk all the same
        source = Folder(str(directory.path / ".weights"))
        resume.snapshot(run, progress, with_optimizer=False).write(source, run.mesh.savers)

    layout = run.mesh.layout
    ranks = run.mesh.hosts.collect((run.mesh.device.peak_bytes(), *run.mesh.device.graph_counts()))
    peaks, compiled, cached = map(list, zip(*ranks, strict=True))
    summary = {
        "status": "interrupted" if module.interrupted else "finished",
        **progress.validation,
        **progress.metrics,
        "global_step": progress.step,
        "max_steps": run.total_steps,
        "device": run.mesh.device.name,
        "precision": run.precision,
        "layout": {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp, "virtual_pp": layout.chunks},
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
            peaks[0] = run.mesh.device.peak_bytes()
        directory.write_summary(summary)
        _conclude(module, directory, summary)
    return summary


def _conclude(module: Module, directory: RunDirectory, summary: dict[str, Any]) -> None:
    run, step = module.run, summary["global_step"]
    if run.config.compile.enabled:
        console.say(f"Graphs: {summary['graphs_from_cache']} from the cache, {summary['graphs_compiled']} compiled.")
    if module.interrupted:
        saved = run.config.exp_manager.create_checkpoint_callback and step
        console.say(
            f"Interrupted after step {step}. "
            + ("It is saved: the same command goes on." if saved else "Nothing is saved.")
        )
        return
    if module.sums.any() and (report := run.inputs.task.report(module.sums)):
        console.say(f"\n{report}\n")
    console.say(f"Finished at step {step}.")
    if run.config.exp_manager.export_model:
        kind = {"classification": "text-classification", "masked_lm": "fill-mask"}.get(
            run.config.task, "text-generation"
        )
        console.say(f"The model is in {directory.model}")
        if run.inputs.task.tokenizer:
            console.say(f"Next, try it in Python: transformers.pipeline({kind!r}, {str(directory.model)!r})")
    if run.config.data.train_dir == "builtin:python_docs":
        console.say(
            "Or train on your own text: CONF_FILE=smollm2_135m ./train.sh data.train_dir=my.txt data.val_dir=null"
        )
