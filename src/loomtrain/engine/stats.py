"""What a training step and a validation batch report."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from loomtrain.data import MicroBatch


@dataclass(frozen=True)
class StepStats:
    """The figures of one global batch. Every rank has the same, so all take the same decisions."""

    loss: float  # the mean over the batch's targets
    gradient_norm: float  # before clipping
    count: float  # the targets, or the sum of their weights
    tokens: float  # a whole number, which does not count padding
    parameter_norm: float | None  # after the update, if it was asked for
    stop_requested: bool  # some rank was asked to stop
    save_requested: bool  # some rank's clock asked for a checkpoint
    loss_sums: list[float]  # the flattened loss: its sum, its count, then any metrics' sums
    routing_sums: list[float]  # of the experts' routing; a dense model has none

    @property
    def finite(self) -> bool:
        """Whether the update took place. Otherwise it was skipped."""
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


class LabelScores(NamedTuple):
    """What the model made of each label of one micro-batch. The tensors are still on the device."""

    batch: MicroBatch
    losses: Tensor  # (labels,)
    logits: Tensor | None  # (labels, classes); None for a head that predicts tokens


class EvaluationStats(NamedTuple):
    """The figures of one global batch that is only scored. All ranks agree on the first two."""

    loss_sums: list[float]  # the flattened loss
    stop_requested: bool
    by_label: list[LabelScores]  # of this rank's micro-batches, if it reports their loss
