"""`loomtrain verify`: the ranks train and save their tensors, then the first rank repeats the steps alone."""

import math
from dataclasses import dataclass, replace

import torch

from loomtrain.checkpoint.state import WEIGHTS, weight_chunks, with_prefix
from loomtrain.checkpoint.tensors import TensorReader, save_tensors
from loomtrain.config.layout import Layout
from loomtrain.config.schema import Compile
from loomtrain.engine.build import build
from loomtrain.engine.dpo_reference import provide_reference
from loomtrain.engine.run import Run
from loomtrain.engine.step import StepResult
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils import console
from loomtrain.utils.signals import PreemptionSignal
from loomtrain.utils.storage import Folder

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

    def row(self) -> list[str]:
        verdict = "ok" if self.share_of_allowed <= 1 else "DIFFERS"
        return [self.what, str(self.step), f"{self.largest:.3e}", f"{self.error:.3e}", verdict]


def verify(run: Run, stop: PreemptionSignal, folder: str, steps: int) -> bool:
    mesh = run.mesh
    root = Folder(mesh.cpu.broadcast_object(lambda: folder))
    console.say(f"Comparing {mesh.layout} with one device, in fp32 with no dropout, over {steps} steps.")
    results = _train_and_save(run, root, steps)
    if mesh.rank:
        return True
    config = replace(run.config, compile=Compile(enabled=False))
    config = replace(config, model=replace(config.model, activations_checkpoint_granularity=None))
    alone = build(config, run.inputs, Mesh(Layout(), 0, mesh.device, 1, config.trainer.hang_timeout))
    return _report(*_compare(alone, root, results))


def gradient_chunks(run: Run) -> list[TensorChunk]:
    owned = ((bucket, bucket.gradients[bucket.owned]) for bucket in run.buckets.trainable)
    return [chunk for bucket, gradients in owned for chunk in bucket.chunks(gradients)]


def _train_and_save(run: Run, root: Folder, steps: int) -> list[StepResult]:
    """Train, and save each step's weights and the gradients that were found for them."""
    provide_reference(run, None, lambda: run.read_initial_weights)
    run.buckets.load_params(run.read_initial_weights)
    results = []
    for step in range(steps):
        results.append(run.train_step.forward_backward(run.training_batch(step), step))
        chunks = weight_chunks(run.buckets) + with_prefix(GRADIENTS, gradient_chunks(run))
        save_tensors(chunks, root / str(step), run.mesh.checkpoint)
        run.set_learning_rate(step)
        run.train_step.optimizer_step(results[-1])
    return results


def _compare(alone: Run, root: Folder, results: list[StepResult]) -> tuple[list[Difference], list[str]]:
    """Each step starts from the layout's weights, so that rounding does not build up through the optimizer."""
    buckets = alone.buckets
    buckets.load_params(alone.read_initial_weights)
    first = TensorReader(root / "0")
    initial = {chunk.name: chunk.tensor for chunk in weight_chunks(buckets)}
    unequal = [name for name in initial if not torch.equal(initial[name].float().cpu(), first.full_tensor(name))]
    differences = []
    for step, theirs in enumerate(results):
        saved = TensorReader(root / str(step))
        buckets.load_params(lambda chunk, saved=saved: saved.read(chunk, WEIGHTS))  # type: ignore[misc]
        ours = alone.train_step.forward_backward(alone.training_batch(step), step)
        scalars = ("loss", ours.loss, theirs.loss), ("gradient norm", ours.gradient_norm, theirs.gradient_norm)
        for what, a, b in scalars:
            differences.append(Difference(what, step + 1, abs(a), abs(a - b)))
        for chunk in gradient_chunks(alone):
            error = (chunk.tensor.cpu() - saved.full_tensor(GRADIENTS + chunk.name)).abs().max().item()
            differences.append(Difference(chunk.name, step + 1, chunk.tensor.abs().max().item(), error))
    return differences, unequal


def _report(differences: list[Difference], unequal: list[str]) -> bool:
    worst = {each.what: each for each in sorted(differences, key=lambda each: each.share_of_allowed)}
    totals = [worst.pop("loss"), worst.pop("gradient norm")]
    ranked = sorted(worst.values(), key=lambda each: -each.share_of_allowed)
    rows = [each.row() for each in totals + ranked[:_ROWS_SHOWN]]
    console.say(console.table([["worst differences", "step", "largest value", "largest error", ""], *rows]))
    verdict = f"{len(unequal)} differ, such as {unequal[0]}" if unequal else "bit-identical"
    console.say(f"Initial weights: {verdict}.")
    wrong = sum(each.share_of_allowed > 1 for each in totals + ranked)
    if wrong or unequal:
        console.say(f"FAILED: {wrong} of {len(ranked) + 2} values are off by more than {TOLERANCE:g} of their largest.")
    else:
        console.say(f"Passed: the loss, its gradient's norm and all {len(ranked)} gradients agree to rounding.")
    return not (wrong or unequal)
