"""One optimizer update, and one validation batch, for any model, task and layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from loomtrain import streams
from loomtrain.data.batch import MicroBatch
from loomtrain.models import Model
from loomtrain.optim.traced import Traced
from loomtrain.parallel.buckets import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.pipeline import run_pipeline
from loomtrain.tasks import Task


class Outcome:
    """Of a global batch. It is the same on every rank, so all of them decide alike.

    Its figures stay on the device until one is asked for: a portable device ends the whole step before that.
    """

    def __init__(self, figures: Tensor) -> None:
        self.figures = figures  # the loss, the gradient's norm, tokens, ranks that were asked to stop, the task's sums

    @cached_property
    def _numbers(self) -> list[float]:
        return self.figures.cpu().tolist()

    loss = property(lambda self: self._numbers[0])
    gradient_norm = property(lambda self: self._numbers[1])
    tokens = property(lambda self: round(self._numbers[2]))
    stop = property(lambda self: self._numbers[3] > 0)
    sums = property(lambda self: self._numbers[4:])  # as far as training needs them

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


@dataclass
class Stepper:
    model: Model
    task: Task
    mesh: Mesh
    stages: list[range]
    buckets: Buckets
    optimizer: torch.optim.Optimizer
    dtype: torch.dtype
    seed: int
    clip: float | None

    def gradients(self, batches: list[MicroBatch], step: int, stop: Callable[[], bool] = bool) -> Outcome:
        """Leave in the buckets the clipped gradient of the global batch's mean loss."""
        self.buckets.expect(len(batches))
        with torch.enable_grad():
            sums = self._passes(batches, step)
        self.buckets.reduce()

        tokens = sum(batch.real_tokens for batch in batches) * self.reports
        squares = sum(bucket.squares(bucket.gradients[bucket.owned]) for bucket in self.buckets.trainable)
        known = torch.tensor([tokens, stop()], dtype=sums.dtype).to(sums.device)
        shared = self.mesh.world.sum_(torch.cat([sums.new_zeros(1) + squares, known, sums[: self.task.training_sums]]))

        # The loss was summed, so dividing once here gives each target the same weight however the batch was cut.
        count = shared[4].clamp(min=1)
        norm = shared[0].sqrt() / count
        # A NaN must not get into the scale: it would stay in the buckets' padding, which no later step overwrites.
        scale = ((self.clip / (norm + 1e-6)).clamp(max=1).nan_to_num() if self.clip else 1) / count
        for bucket in self.buckets.trainable:
            bucket.gradients[bucket.owned].mul_(scale)
        outcome = Outcome(torch.cat([torch.stack([shared[3] / count, norm]), shared[1:]]))
        self.mesh.device.cut()
        return outcome

    def update(self, outcome: Outcome, step: Callable[[], Any] | None = None) -> None:
        """After a non-finite outcome the optimizer changes nothing. `step` is called in place of its own."""
        if traced := isinstance(self.optimizer, Traced):
            self.optimizer.finite = outcome.figures[:2].isfinite().all()
        for bucket in self.buckets.trainable:
            bucket.master.grad = bucket.gradients[bucket.owned] if traced or outcome.finite else None
        (step or self.optimizer.step)()
        for bucket in self.buckets.trainable:
            bucket.publish()
        self.mesh.device.cut()

    def evaluate(self, batches: list[MicroBatch], stop: Callable[[], bool] = bool) -> tuple[list[float], bool]:
        """The task's sums over the global batch, and whether some rank was asked to stop."""
        with torch.no_grad():
            sums = self._passes(batches, None)
        *totals, stopping = self._total(torch.cat([sums, torch.tensor([float(stop())]).to(sums.device)]))
        return totals, stopping > 0

    def parameter_norm(self) -> float:
        squares = torch.stack([bucket.squares(bucket.master) for bucket in self.buckets.all]).sum(0, keepdim=True)
        return math.sqrt(abs(self._total(squares)[0]))  # a trial's numbers are anything

    def blank(self, batch: MicroBatch) -> Tensor:
        """Room for what passes from one block to the next."""
        tokens, width = len(batch.tokens) // self.mesh.tensor.size, self.model.architecture.hidden_size
        return torch.empty(tokens, width, dtype=self.dtype, device=self.mesh.device.place)

    @property
    def reports(self) -> bool:
        """Of the ranks that work on the same examples, one adds them to the totals."""
        return self.mesh.tensor.index == 0 and self.mesh.pipeline.index == self.mesh.layout.pp - 1

    def _total(self, figures: Tensor) -> list[float]:
        self.mesh.world.sum_(figures)
        self.mesh.device.cut()
        return figures.cpu().tolist()

    def _passes(self, batches: list[MicroBatch], step: int | None) -> Tensor:
        device, architecture = self.mesh.device, self.model.architecture
        sums = torch.zeros(self.task.sums, device=device.place)
        if self.model.training != (step is not None):
            self.model.train(step is not None)

        def forward(stage: int, index: int, x: Tensor | None) -> Tensor:
            if step is not None:
                device.seed(streams.key(self.seed, "dropout", step, index, stage, self.mesh.rank))
            batch = batches[index]
            attend = device.attention(batch.lengths, architecture.causal, batch.grid)
            result = self.model(self.stages[stage], x, batch, attend)
            if stage < len(self.stages) - 1:
                return result
            result = self.task.loss(result, batch)
            if self.reports:
                sums.add_(result.detach())
            return result[0]

        run_pipeline(self.mesh, len(batches), forward, lambda index: self.blank(batches[index]))
        return sums
