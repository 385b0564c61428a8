"""The end of a run: the exported model and the summary. And what a second start of a finished run does."""

import math
from functools import partial
from typing import Any

from loomtrain.checkpoint.hf.export import export, export_adapter
from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.engine import resume
from loomtrain.engine.compatibility import data_state
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import RunError, UserError
from loomtrain.lightning.module import DIVERGENCE_ADVICE, Module
from loomtrain.utils import console
from loomtrain.utils.files import digest
from loomtrain.utils.storage import Folder


def already_finished(run: Run, directory: RunDirectory, checkpoints: CheckpointManager) -> dict[str, Any] | None:
    """The summary, if there is nothing left to train. No tensor is read to find that out."""
    summary = run.mesh.cpu.broadcast_object(directory.summary)
    if not summary or summary["status"] != "finished":
        return None
    checkpoint, own = checkpoints.with_latest(partial(resume.find_checkpoint, run, directory), False, deep=False)
    resume.restore_position(run, checkpoint, own)
    if max(summary["global_step"], summary.get("max_steps", 0)) < run.total_steps:
        if not checkpoint:
            raise UserError(f"The run in {directory.path} finished without a checkpoint. {directory.new_run_hint()}")
        return None
    if not own and summary.get("data_digest") not in (None, digest(data_state(run))):
        raise UserError(f"The training data has changed since the run in {directory.path}. {directory.new_run_hint()}")
    console.say(
        f"The run in {directory.path} finished at step {summary['global_step']}, so there is nothing to do.\n"
        f"Raise trainer.max_steps or trainer.max_epochs to continue it. {directory.new_run_hint()}"
    )
    missing = run.mesh.cpu.broadcast_object(
        lambda: run.config.exp_manager.export_model and not directory.model.exists()
    )
    if missing and checkpoint and checkpoint.state["step"] == summary["global_step"]:
        _export(run, Checkpoint.checked(checkpoint.folder, run.mesh.cpu), directory)
        console.say(f"Its model was missing, and has been exported again to {directory.model}")
    return summary


def finish(module: Module, directory: RunDirectory, checkpoints: CheckpointManager) -> dict[str, Any]:
    run, train_state, manager = module.run, module.train_state, module.run.config.exp_manager
    if not module.interrupted:
        _refuse_divergence(module, checkpoints)
    if manager.export_model and not module.interrupted:
        source = checkpoints.root / f"step-{train_state.step}"
        if not manager.create_checkpoint_callback:  # the ranks' shards meet on disk all the same
            source = Folder(str(directory.path / ".weights"))
            resume.snapshot(run, train_state, with_optimizer=False).write(source, run.mesh.checkpoint)
        _export(run, Checkpoint(source), directory)

    ranks = run.mesh.cpu.gather_object((run.device.peak_bytes(), *run.device.graph_counts()))
    return run.mesh.cpu.broadcast_object(lambda: _summarize(module, directory, ranks))


def _refuse_divergence(module: Module, checkpoints: CheckpointManager) -> None:
    """A skipped last step may be one bad batch. Only a validation can show that the model is still sound."""
    run, state = module.run, module.train_state
    loss = state.validation.get("val_loss") if state.validated else None
    if not math.isfinite(run.train_step.squared_parameter_norm().cpu().item()):
        sign = "its weights are not finite"
    elif loss is not None and not math.isfinite(loss):
        sign = "its validation loss is not finite"
    elif loss is None and state.skipped_in_a_row:
        sign = "its last step was skipped"
    else:
        return
    saved = f" Its checkpoints are in {checkpoints.root}" if run.config.exp_manager.create_checkpoint_callback else ""
    raise RunError(f"The run has diverged: {sign}, so no model is exported. {DIVERGENCE_ADVICE}{saved}")


def _export(run: Run, checkpoint: Checkpoint, directory: RunDirectory) -> None:
    first, checkpoint.base_elsewhere = run.mesh.rank == 0, run.config.model.pretrained
    run.mesh.cpu.broadcast_object(directory.keep_earlier_exports)
    export(checkpoint, directory.model, group=run.mesh.cpu)
    if first:
        export_adapter(checkpoint, directory.path / "adapter")
        Folder(str(directory.path / ".weights")).remove()


def _summarize(module: Module, directory: RunDirectory, ranks: list[tuple[int, int, int]]) -> dict[str, Any]:
    run, train_state, layout = module.run, module.train_state, module.run.mesh.layout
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
        "data_digest": digest(data_state(run)),
    }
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
        console.say(
            "Train on your text: CONF_FILE=smollm2_135m ./train.sh data.train_dir=my.txt data.val_fraction=0.05"
        )
