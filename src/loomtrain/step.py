"""One optimizer update, and one validation batch, for any model, task and layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loomtrain import streams
from loomtrain.data.batch import MicroBatch
from loomtrain.models import Model
from loomtrain.parallel.buckets import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.pipeline import run_pipeline
from loomtrain.tasks import Task


@dataclass(frozen=True)
class Outcome:
    """Of a global batch. It is the same on every rank, so all of them decide alike."""

    loss: float
    gradient_norm: float
    tokens: int
    stop: bool  # some rank was asked to
    sums: tuple[float, ...] = ()  # the task's, as far as training needs them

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
        shared = torch.cat(
            [sums[: self.task.training_sums], sums.new_zeros(1) + squares, sums.new_tensor([tokens, stop()])]
        )
        *totals, squared, tokens, stopping = self.mesh.world.sum_(shared).tolist()

        # The loss was summed, so dividing once here gives each target the same weight however the batch was cut.
        count = max(totals[1], 1)
        norm = math.sqrt(squared) / count
        scale = min(1, self.clip / (norm + 1e-6)) if self.clip else 1
        for bucket in self.buckets.trainable:
            bucket.gradients[bucket.owned].mul_(scale / count)
        return Outcome(totals[0] / count, norm, round(tokens), stopping > 0, tuple(totals))

    def update(self, outcome: Outcome, optimizer_step: Callable[[], Any]) -> None:
        """After a non-finite outcome the optimizer is given no gradients, and so changes nothing."""
        for bucket in self.buckets.trainable:
            bucket.master.grad = bucket.gradients[bucket.owned] if outcome.finite else None
        optimizer_step()
        for bucket in self.buckets.trainable:
            bucket.publish()

    def evaluate(self, batches: list[MicroBatch], stop: Callable[[], bool] = bool) -> tuple[list[float], bool]:
        """The task's sums over the global batch, and whether some rank was asked to stop."""
        with torch.no_grad():
            sums = self._passes(batches, None)
        *totals, stopping = self.mesh.world.sum_(torch.cat([sums, sums.new_tensor([stop()])])).tolist()
        return totals, stopping > 0

    def parameter_norm(self) -> float:
        squares = torch.stack([bucket.squares(bucket.master) for bucket in self.buckets.all]).sum()
        return math.sqrt(self.mesh.world.sum_(squares).item())

    def blank(self, batch: MicroBatch) -> Tensor:
        """Room for what passes from one block to the next."""
        tokens, width = len(batch.tokens) // self.mesh.tensor.size, self.model.architecture.hidden_size
        return torch.empty(tokens, width, dtype=self.dtype, device=self.mesh.device.place)

    @property
    def reports(self) -> bool:
        """Of the ranks that work on the same examples, one adds them to the totals."""
        return self.mesh.tensor.index == 0 and self.mesh.pipeline.index == self.mesh.layout.pp - 1

    def _passes(self, batches: list[MicroBatch], step: int | None) -> Tensor:
        device, architecture = self.mesh.device, self.model.architecture
        sums = torch.zeros(self.task.sums, device=device.place)
        if self.model.training != (step is not None):
            self.model.train(step is not None)

        def forward(stage: int, index: int, x: Tensor | None) -> Tensor:
            if step is not None:
                device.seed(streams.key(self.seed, "dropout", step, index, stage, self.mesh.rank))
            batch = batches[index]
            result = self.model(self.stages[stage], x, batch, device.attention(batch.lengths, architecture.causal))
            if stage < len(self.stages) - 1:
                return result
            result = self.task.loss(result, batch)
            if self.reports:
                sums.add_(result.detach())
            return result[0]

        run_pipeline(self.mesh, len(batches), forward, lambda index: self.blank(batches[index]))
        return sums
