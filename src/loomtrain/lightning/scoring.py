"""One rank's part in scoring a saved model. Nothing is written."""

from pathlib import Path
from typing import Any

from loomtrain import console, resume
from loomtrain.checkpoint.pretrained import match
from loomtrain.checkpoint.shelf import Shelf, open_checkpoint
from loomtrain.errors import UserError
from loomtrain.lightning.module import Module
from loomtrain.lightning.trainer import make_trainer
from loomtrain.models import create
from loomtrain.reference import provide_reference
from loomtrain.run import Run
from loomtrain.rundir import RunDirectory
from loomtrain.stop import Stop
from loomtrain.storage import Folder


def score(run: Run, stop: Stop) -> dict[str, Any]:
    """The validation's metrics; none if it was interrupted."""
    for notice in (*run.config.notices, *run.inputs.task.notices):
        console.say(notice)
    progress = resume.Progress(step=_load_latest(run))
    module = Module(run, progress, stop, record=lambda metrics: None)
    make_trainer(module, [], [], Path()).validate(module, verbose=False)
    if progress.validation and (report := run.inputs.task.report(module.sums)):
        console.say(f"\n{report}")
    return progress.validation


def _load_latest(run: Run) -> int:
    """Returns the step of the weights."""
    config, task, buckets = run.config, run.inputs.task, run.stepper.buckets
    directory, named = RunDirectory(config), config.exp_manager.resume_from_checkpoint
    shelf = Shelf(Folder(directory.checkpoints), config.exp_manager.checkpoint_callback_params, run.mesh.hosts)
    checkpoint = None if named and directory.names_own_checkpoint else shelf.newest(set_aside=False)
    checkpoint = checkpoint or (open_checkpoint(named, run.mesh.hosts) if named and not run.inputs.position else None)
    provide_reference(run, checkpoint, lambda: resume.starting_weights(run))
    if checkpoint:
        console.say(f"Scoring the checkpoint {checkpoint.folder}.")
        resume.require_same_classes(run, checkpoint)
        buckets.fill(checkpoint.read_weights)
        return checkpoint.state["step"]
    if directory.model.exists():
        console.say(f"Scoring the run's exported model, {directory.model}.")
        merged = match(str(directory.model), create(task.architecture, task.classifies), True)
        buckets.fill(lambda piece: (merged.read if piece.name in merged.found else run.read_first_weights)(piece))
        return (directory.summary() or {}).get("global_step", 0)
    if not run.inputs.pretrained:
        raise UserError(
            f"There are no weights to score: {directory.path} has none. Train first, or set model.pretrained."
        )
    console.say(
        f"Scoring {named or f'model.pretrained={config.model.pretrained}'}, since {directory.path} has no weights."
    )
    buckets.fill(run.read_first_weights)
    return 0
