"""Does a layout compute what one device computes? The ranks save their tensors; the first redoes it alone."""

import math
from dataclasses import dataclass, replace

import torch

from loomtrain import console
from loomtrain.checkpoint.snapshot import WEIGHTS, named, weight_pieces
from loomtrain.checkpoint.tensors import TensorReader, save_tensors
from loomtrain.config.schema import Compile
from loomtrain.layout import Layout
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.shards import Piece
from loomtrain.reference import provide_reference
from loomtrain.run import Run, build
from loomtrain.step import Outcome
from loomtrain.stop import Stop
from loomtrain.storage import Folder

GRADIENTS = "gradients/"
TOLERANCE, FLOOR = 1e-4, 1e-9  # of a tensor's largest value; and the least that counts
_ROWS_SHOWN = 10


@dataclass(frozen=True)
class Difference:
    what: str
    step: int
    largest: float
    error: float

    @property
    def share_of_allowed(self) -> float:
        share = self.error / max(TOLERANCE * self.largest, FLOOR)
        return math.inf if math.isnan(share) else share


def verify(run: Run, stop: Stop, folder: str, steps: int) -> bool:
    mesh = run.mesh
    root = Folder(mesh.hosts.from_first(lambda: folder))
    console.say(f"Comparing {mesh.layout} with one device, in fp32 with no dropout, over {steps} steps.")
    outcomes = trace(run, root, steps)
    if mesh.rank:
        return True
    config = replace(run.config, compile=Compile(enabled=False))
    config = replace(config, model=replace(config.model, activations_checkpoint_granularity=None))
    alone = build(config, run.inputs, Mesh(Layout(), 0, mesh.device, 1, config.trainer.hang_timeout))
    return _report(*_compare(alone, root, outcomes))


def gradient_pieces(run: Run) -> list[Piece]:
    owned = ((bucket, bucket.gradients[bucket.owned]) for bucket in run.stepper.buckets.trainable)
    return [piece for bucket, gradients in owned for piece in bucket.pieces(gradients)]


def trace(run: Run, root: Folder, steps: int) -> list[Outcome]:
    """Train, and save each step's weights and the gradients that were found for them."""
    provide_reference(run, None, lambda: run.read_first_weights)
    run.stepper.buckets.fill(run.read_first_weights)
    outcomes = []
    for step in range(steps):
        outcomes.append(run.stepper.gradients(run.training_batch(step), step))
        pieces = weight_pieces(run.stepper.buckets) + named(GRADIENTS, gradient_pieces(run))
        save_tensors(pieces, root / str(step), run.mesh.savers)
        run.set_learning_rate(step)
        run.stepper.update(outcomes[-1])
    return outcomes


def _compare(alone: Run, root: Folder, outcomes: list[Outcome]) -> tuple[list[Difference], list[str]]:
    """Each step starts from the layout's weights, so that rounding does not build up through the optimizer."""
    buckets = alone.stepper.buckets
    buckets.fill(alone.read_first_weights)
    first = TensorReader(root / "0")
    unequal = [
        piece.name
        for piece in weight_pieces(buckets)
        if not torch.equal(piece.tensor.float().cpu(), first.whole(piece.name))
    ]
    differences = []
    for step, theirs in enumerate(outcomes):
        saved = TensorReader(root / str(step))
        buckets.fill(lambda piece, saved=saved: saved.read(piece, WEIGHTS))  # type: ignore[misc]
        ours = alone.stepper.gradients(alone.training_batch(step), step)
        for what, a, b in (
            ("loss", ours.loss, theirs.loss),
            ("gradient norm", ours.gradient_norm, theirs.gradient_norm),
        ):
            differences.append(Difference(what, step + 1, abs(a), abs(a - b)))
        for piece in gradient_pieces(alone):
            error = (piece.tensor.cpu() - saved.whole(GRADIENTS + piece.name)).abs().max().item()
            differences.append(Difference(piece.name, step + 1, piece.tensor.abs().max().item(), error))
    return differences, unequal


def _report(differences: list[Difference], unequal: list[str]) -> bool:
    worst = {each.what: each for each in sorted(differences, key=lambda each: each.share_of_allowed)}
    totals = [worst.pop("loss"), worst.pop("gradient norm")]
    ranked = sorted(worst.values(), key=lambda each: -each.share_of_allowed)
    rows = [
        [
            each.what,
            str(each.step),
            f"{each.largest:.3e}",
            f"{each.error:.3e}",
            "ok" if each.share_of_allowed <= 1 else "DIFFERS",
        ]
        for each in totals + ranked[:_ROWS_SHOWN]
    ]
    console.say(console.table([["worst differences", "step", "largest value", "largest error", ""], *rows]))
    console.say(
        f"First weights: {len(unequal)} differ, such as {unequal[0]}." if unequal else "First weights: bit-identical."
    )
    wrong = sum(each.share_of_allowed > 1 for each in totals + ranked)
    if wrong or unequal:
        console.say(f"FAILED: {wrong} of {len(ranked) + 2} values are off by more than {TOLERANCE:g} of their largest.")
    else:
        console.say(f"Passed: the loss, its gradient's norm and all {len(ranked)} gradients agree to rounding.")
    return not (wrong or unequal)
