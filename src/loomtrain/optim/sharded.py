"""The one interface through which the training step updates weights.

An optimizer sees only the flat fp32 master weights that this rank owns, one tensor for each bucket.
It acts element by element, so it gives the same result however the model is sharded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loomtrain.parallel.bucket import Bucket, ParamGroup


@dataclass(frozen=True)
class Hyperparameters:
    """The config's optimizer settings, with the optimizer's own defaults filled in."""

    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    momentum: float | None
    fused: bool  # whether to use torch's fused kernel


@dataclass(frozen=True)
class Skip:
    """Whether an update must change nothing, because the loss or the gradient is not finite."""

    on_device: Tensor  # 1.0 to skip, and otherwise 0.0
    read: Callable[[], bool]  # the same on the host; the first call waits for the device

    @classmethod
    def known(cls, skips: bool, device: torch.device) -> "Skip":
        """Return a decision that the host has taken itself."""
        return cls(torch.tensor(float(skips)).to(device), lambda: skips)


class ShardedOptimizer(ABC):
    """Updates this rank's master weights. A subclass gives the rule, in `_update`.

    `torch_optimizer` holds the settings and the state under torch's names, also where a subclass
    never calls it. So a checkpoint passes between two forms of one optimizer, and Lightning's
    callbacks find what they expect.
    """

    # What else `_update` does in its own pass over memory.
    scales_in_passing = False  # the gradients, by `_pending_scale`
    rounds_in_passing = False  # the masters, into the model's weights

    def __init__(self, buckets: list[Bucket], torch_optimizer: torch.optim.Optimizer) -> None:
        self.buckets = buckets
        self.torch_optimizer = torch_optimizer
        self._pending_scale: Tensor | None = None  # not yet applied to the gradients

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        """For each master weight, the tensors that a checkpoint stores beside it."""
        return self.torch_optimizer.state

    def step(
        self,
        lr: float,
        grad_scale: Tensor,
        skip: Skip,
        on_gradients: Callable[[], object] | None = None,
    ) -> None:
        """Update the masters with the buckets' gradients times `grad_scale`, and round them.

        `on_gradients` is called just before the update. It may use `scaled_gradient` and
        `scale_gradients`.
        """
        for group in self.torch_optimizer.param_groups:
            group["lr"] = lr
        for bucket in self.buckets:
            bucket.master.grad = bucket.gradients[bucket.owned]
        self._pending_scale = grad_scale
        if not self.scales_in_passing:
            self.scale_gradients()

        if on_gradients is not None:
            on_gradients()
        self._update(skip)

        self._pending_scale = None
        if not self.rounds_in_passing:
            for bucket in self.buckets:
                bucket.round_master()

    def scale_gradients(self) -> None:
        """Apply the step's scale to the buckets' gradients now, if it has not been applied."""
        if self._pending_scale is None:
            return
        for bucket in self.buckets:
            self._scale_in_place(bucket.gradients[bucket.owned], self._pending_scale)
        self._pending_scale = None

    def scaled_gradient(self, bucket: Bucket) -> Tensor:
        """Return the gradient that the update is about to use, and leave the update as it is."""
        gradient = bucket.gradients[bucket.owned]
        if self._pending_scale is None:
            return gradient
        return self._scale_in_place(gradient.clone(), self._pending_scale)

    def _scale_in_place(self, gradient: Tensor, scale: Tensor) -> Tensor:
        """Round as the update would in passing, or adding a callback would change a run's bits."""
        return gradient.mul_(scale)

    def updated_squared_norm(self, bucket: Bucket) -> float | None:
        """Return the master's squared norm, if the last update found it in passing."""
        return None

    @abstractmethod
    def _update(self, skip: Skip) -> None:
        """Update each master from its `grad`. A skipped step must leave no trace in the state."""


def param_groups(buckets: list[Bucket], weight_decay: float) -> list[dict[str, Any]]:
    """Return torch's parameter groups: the masters that decay, and then those that do not."""
    decayed = [bucket.master for bucket in buckets if bucket.group is ParamGroup.DECAYED]
    undecayed = [bucket.master for bucket in buckets if bucket.group is ParamGroup.UNDECAYED]
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]
