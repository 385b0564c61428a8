"""Dropout for the CPU, where torch takes over ten times as long as numpy to draw a mask, compiled or not."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def _empty_mask(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


@torch.library.custom_op("loomtrain::dropout_mask", mutates_args=())
def _draw_mask(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    mask = _empty_mask(seed, shape, rate)
    draws = np.random.SFC64(int(seed)).random_raw(-(-mask.numel() // 2)).view(np.uint32)
    np.greater_equal(draws[: mask.numel()], int(rate * 2**32), out=mask.view(-1).numpy())
    return mask


_draw_mask.register_fake(_empty_mask)


def new_seed() -> Tensor:
    """From torch's generator, which the step seeds and activation checkpointing restores."""
    return torch.randint(1 << 62, ())


def keep_mask(like: Tensor, rate: float) -> Tensor:
    return _draw_mask(new_seed(), like.shape, rate)


def dropout(x: Tensor, rate: float) -> Tensor:
    return torch.where(keep_mask(x, rate), x, 0) * (1 / (1 - rate))
