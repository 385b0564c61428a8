"""Gradient accumulation fusion: a kernel multiplies a weight's gradient straight into the step's fp32 sum.

The gradient that it then gives autograd is an empty tensor, which nothing may read.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

# A sum, and whether it holds anything yet; or None, where the gradient must pass through autograd.
Claim = Callable[[], tuple[Tensor, bool] | None]

claims: dict[Any, Claim] = {}  # during a step's passes, by `place`


def place(weight: Tensor) -> Any:
    """Activation checkpointing gives the backward pass another tensor for the same weight."""
    return weight.untyped_storage(), weight.storage_offset(), weight.shape


def claim_sum(weight: Tensor) -> tuple[Tensor, bool] | None:
    claim = claims.get(place(weight))
    return claim() if claim else None
