"""Summing one parameter's gradients over the micro-batches of a step."""

from collections.abc import Callable

import torch
from torch import Tensor

from loomtrain.kernels.gradient_fusion import GradientSum, add_to_rows
from loomtrain.utils import torch_private


def must_pass_through_autograd(parameter: Tensor) -> bool:
    """Whether something would read the parameter's gradient on its way to the sum."""
    return torch_private.has_gradient_hooks(parameter) or torch.is_anomaly_enabled()


class GradientAccumulator:
    """Moves each gradient of a parameter into `total`, its fp32 sum in a bucket, as it arrives.

    A step's first gradient overwrites the sum, which spares a pass over memory to zero it.
    """

    def __init__(self, total: Tensor, on_arrival: Callable[[], None]) -> None:
        self.total = total
        self.on_arrival = on_arrival
        self._is_started = False  # whether `total` holds a gradient of this step

    def start_step(self) -> None:
        self._is_started = False

    def finish_step(self) -> None:
        if not self._is_started:  # a short batch left this rank no example
            self.total.zero_()

    def lend(self, parameter: Tensor) -> GradientSum | None:
        """Let a kernel add a gradient to the sum itself. It then gives autograd none."""
        if must_pass_through_autograd(parameter):
            return None
        gradient_sum = GradientSum(self.total, self._is_started)
        self._is_started = True
        return gradient_sum

    def add(self, parameter: Tensor) -> None:
        """Take the gradient that autograd has just left on the parameter, if it has left one."""
        gradient = parameter.grad
        if gradient is not None:
            self._add_whole(gradient)
            parameter.grad = None
        self.on_arrival()

    def _add_whole(self, gradient: Tensor) -> None:
        if self._is_started:
            self.total += gradient
        else:
            self.total.copy_(gradient)
            self._is_started = True

    def add_rows(self, rows: Tensor, gradients: Tensor) -> None:
        """Take the gradients of some rows of an embedding."""
        if not self._is_started:
            self.total.zero_()
        add_to_rows(self.total, rows, gradients)
        self._is_started = True
        self.on_arrival()
