"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from loomtrain.families.architecture import Architecture
from loomtrain.utils.transfer import to_device


def rope_tables(architecture: Architecture, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[:, None, None] * to_device(_frequencies(architecture), positions.device)
    return angles.cos(), angles.sin()


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _frequencies(architecture: Architecture) -> Tensor:
    """How fast each pair of a head's features turns, in radians per position."""
    size, scaling = architecture.head_size, architecture.rope_scaling
    plain = 1.0 / architecture.rope_theta ** (torch.arange(0, size, 2).float() / size)
    if scaling is None:
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # llama3: pairs that turn often within the original context stay, slow ones slow down, the rest blend.
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / plain)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * slowed + kept * plain
