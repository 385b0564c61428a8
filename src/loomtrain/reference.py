"""DPO's reference scores: measured once, from the starting weights, and carried along in checkpoints."""

from collections.abc import Callable
from typing import Any

import torch

from loomtrain import console
from loomtrain.checkpoint.snapshot import Checkpoint
from loomtrain.checkpoint.tensors import raw_bytes
from loomtrain.files import digest
from loomtrain.parallel.shards import Piece
from loomtrain.run import Run
from loomtrain.tasks.preference import Dpo


def reference_files(run: Run) -> dict[str, bytes]:
    task = run.inputs.task
    return {_file_name(run): bytes(raw_bytes(task.reference))} if isinstance(task, Dpo) else {}


def blank_reference(run: Run) -> bool:
    """Room for the scores. Returns whether the task has any."""
    if isinstance(task := run.inputs.task, Dpo):
        task.reference = torch.zeros(2 * (len(run.inputs.train or ()) + len(run.inputs.validation or ())))
    return isinstance(task, Dpo)


def provide_reference(
    run: Run, checkpoint: Checkpoint | None, starting_weights: Callable[[], Callable[[Piece], Any]]
) -> None:
    """Take the checkpoint's scores if they are for this data. Measuring leaves the starting weights in the model."""
    task, inputs = run.inputs.task, run.inputs
    if not isinstance(task, Dpo):
        return
    if checkpoint and _file_name(run) in checkpoint.folder.names():
        task.reference = torch.frombuffer(bytearray(checkpoint.folder.read(_file_name(run))), dtype=torch.float32)
        return
    blank_reference(run)
    pairs, size = len(task.reference) // 2, run.config.data.global_batch_size
    console.say(f"Scoring {pairs:,} pairs with the starting model, once, as DPO's reference.")
    run.stepper.buckets.fill(starting_weights())
    task.measuring = True
    with console.progress_bar() as bar:
        progress = bar.add_task("reference", total=pairs, note="")
        for rows, key in ((inputs.train, "train"), (inputs.validation, "validation")):
            for first in range(0, len(rows or ()), size):
                indices = list(range(len(rows or ()))[first : first + size])
                run.stepper.evaluate(run.micro_batches(rows, indices, (key,)))
                bar.advance(progress, len(indices))
    task.measuring = False
    run.mesh.hosts.sum_(task.reference.mul_(run.stepper.reports))


def _file_name(run: Run) -> str:
    """It names the data that the scores are for."""
    data = run.config.data
    held_out = [data.val_fraction, data.shuffle, run.config.seed] if data.val_fraction and not data.val_dir else None
    return f"reference-{digest([run.inputs.task.contents, held_out])[:16]}.bin"
