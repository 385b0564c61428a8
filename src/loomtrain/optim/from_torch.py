"""torch's own optimizers."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from loomtrain.optim.sharded import Hyperparameters, ShardedOptimizer, Skip, param_groups
from loomtrain.parallel.bucket import Bucket


class TorchOptimizer(ShardedOptimizer):
    """Runs a class of `torch.optim`, with those of the settings that the class takes."""

    def __init__(
        self,
        torch_class: Callable[..., torch.optim.Optimizer],
        buckets: list[Bucket],
        settings: Hyperparameters,
    ) -> None:
        offered = {
            "betas": settings.betas,
            "eps": settings.eps,
            "momentum": settings.momentum,
            "fused": settings.fused,
        }
        accepted = inspect.signature(torch_class).parameters
        arguments = {name: value for name, value in offered.items() if value and name in accepted}
        groups = param_groups(buckets, settings.weight_decay)
        super().__init__(buckets, torch_class(groups, settings.lr, **arguments))
        self.is_fused = settings.fused
        on_gpu = all(bucket.master.is_cuda for bucket in buckets)
        self.scales_in_passing = self.is_fused and on_gpu

    def _scale_in_place(self, gradient: Tensor, scale: Tensor) -> Tensor:
        if self.scales_in_passing:
            return gradient.div_(scale.reciprocal())  # as the kernels in `_update` do
        return super()._scale_in_place(gradient, scale)

    def _update(self, skip: Skip) -> None:
        if self.scales_in_passing:
            # torch's fused kernels divide each gradient by this attribute as they read it.
            divisor = None if self._pending_scale is None else self._pending_scale.reciprocal()
            self.torch_optimizer.grad_scale = divisor  # type: ignore[attr-defined]
        if self.is_fused:
            # torch's fused kernels look for this attribute, and skip the step by themselves. So
            # the host need not wait for the loss.
            self.torch_optimizer.found_inf = skip.on_device  # type: ignore[attr-defined]
        elif skip.read():
            return
        self.torch_optimizer.step()


class Sgd(TorchOptimizer):
    def __init__(self, buckets: list[Bucket], settings: Hyperparameters) -> None:
        super().__init__(torch.optim.SGD, buckets, settings)
        if settings.momentum:
            # torch would leave the buffer uninitialized if the first step is skipped.
            for bucket in buckets:
                self.state[bucket.master]["momentum_buffer"] = torch.zeros_like(bucket.master)
