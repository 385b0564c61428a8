"""A micro-batch: its sequences end to end, with almost no padding. Every task uses this form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from loomtrain.utils.arithmetic import round_up

if TYPE_CHECKING:
    import torch

IGNORE = -100  # the label of a position that has none


@dataclass(frozen=True)
class Sequence:
    """Tokens that attend to one another, and what the head should say at each.

    A label is a token, a class, or IGNORE.
    """

    tokens: np.ndarray
    labels: np.ndarray
    types: np.ndarray | None = None
    positions: np.ndarray | None = None  # where they do not simply count up
    number: int = 0  # lets a task identify the sequence in its loss
    targets: np.ndarray | None = None  # real numbers: a row for each position that has a label
    weight: float | None = None  # its share of the loss's count; by default, its number of labels


@dataclass(frozen=True)
class StaticShape:
    """The one shape of every micro-batch, on a device that recompiles for each new shape."""

    rows: int
    length: int
    targets: int  # room for the positions that reach the head
    packed: bool  # a row may hold several sequences
    masked: bool  # attention needs a mask to keep them apart


@dataclass(frozen=True)
class BatchShape:
    """What a run's micro-batches look like.

    It is known before the first step, and so are the graphs that they need.
    """

    max_length: int  # of a sequence
    max_tokens: int
    multiple: int  # tensor-parallel ranks take equal shares of the tokens
    fixed: bool  # always `max_tokens`, rather than as many as there are
    sparse_labels: bool  # few positions have a label, so the model's end runs on those alone
    static: StaticShape | None = None  # in portable mode
    target_size: int = 0  # the length of a row of `Sequence.targets`

    def padded(self, count: int) -> int:
        """Return the size to which that many tokens or labels are padded."""
        # No rank gets a single token: torch compiles a graph of its own for a length of 1.
        least = 2 * self.multiple
        return round_up(max(count, least), self.multiple)


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass reads. Padding is laid out as further sequences without labels."""

    tokens: torch.Tensor  # (tokens,)
    positions: torch.Tensor  # (tokens,)
    types: torch.Tensor  # (tokens,)
    lengths: list[int]  # of the sequences, padding included
    weights: list[float]  # for each of those, its share of the loss's count
    real_tokens: int
    label_positions: torch.Tensor | None  # (labels,): where the head reads; None for everywhere
    labels: torch.Tensor  # (labels,)
    sequence_ids: torch.Tensor  # (labels,): the sequence of each; padding counts to the first
    numbers: list[int]  # each `Sequence.number`, without the padding
    static: StaticShape | None
    targets: torch.Tensor | None = None  # (labels, target_size) in fp32; zeros at IGNORE
    rows: tuple[int, ...] = ()  # the row of the data that each sequence is of, without the padding
