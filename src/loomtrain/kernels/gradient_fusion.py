"""Gradient accumulation fusion: a kernel adds a weight's gradient straight to the step's fp32 sum.

The kernel then gives autograd no gradient. A graph could not add that to another, so a compiled
region may use such a weight only once, and the sum of one that several layers hold is not offered.

All blocks share their compiled graphs, so a graph cannot name the sum that it is to add to. The
kernel finds the sum by the memory of the weight instead, among those that the buckets offer.

The LM head is in no graph. It is lent its sum directly.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class GradientSum(NamedTuple):
    tensor: Tensor
    is_started: bool  # if not, it holds the last step's values, and must be overwritten


# Where a weight lies in memory: its storage, its offset there, and its shape.
Place = tuple[torch.UntypedStorage, int, torch.Size]
# Returns a weight's sum, or None where this time the gradient must pass through autograd.
Claim = Callable[[], GradientSum | None]

_offered: dict[Place, Claim] = {}


def place_of(weight: Tensor) -> Place:
    """Identify a weight. Activation checkpointing gives the backward pass another tensor for it."""
    return weight.untyped_storage(), int(weight.storage_offset()), weight.shape


def offer_sums(claims: Mapping[Place, Claim]) -> None:
    """Let kernels claim the sums of those weights, and of no others, during a step's passes."""
    _offered.clear()
    _offered.update(claims)


def no_sum() -> None:
    """Be the `Claim` of a weight whose gradient always passes through autograd."""
    return


def withdraw_sums() -> None:
    _offered.clear()


def claim_sum(weight: Tensor) -> GradientSum | None:
    """Return the sum to which the caller must now add the weight's gradient, if one is offered."""
    claim = _offered.get(place_of(weight))
    if claim is None:
        return None
    return claim()


def add_to_rows(total: Tensor, rows: Tensor, gradients: Tensor) -> None:
    """Add the gradients of an embedding's rows, which may repeat, to its sum in a fixed order."""
    if total.is_cpu:
        total.index_add_(0, rows, gradients.float())
    else:  # there `index_add_` adds with atomics, and this sorts the rows first
        total.index_put_((rows,), gradients.float(), accumulate=True)
