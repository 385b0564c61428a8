"""A micro-batch: its sequences end to end, with no padding to speak of. One form serves every task."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loomtrain.layout import Grid, round_up

IGNORE = -100


@dataclass(frozen=True)
class Sequence:
    """Tokens that attend to one another, and what the head should say at each: a token, a class, or IGNORE."""

    tokens: np.ndarray
    labels: np.ndarray
    types: np.ndarray | None = None
    positions: np.ndarray | None = None  # where they do not simply count up
    number: int = 0  # by which a task can know it again


@dataclass(frozen=True)
class Shape:
    """What a run's micro-batches look like. It is known from the config, and so are the graphs that they need."""

    longest: int  # sequence
    most: int  # tokens
    multiple: int  # tensor-parallel ranks take equal shares of the tokens
    fixed: bool  # always `most` tokens, rather than as many as there are
    narrow: bool  # few positions have a label, so the model's end runs on those alone
    grid: Grid | None = None  # where nothing may vary at all

    def padded(self, count: int) -> int:
        # torch compiles a graph of its own for a length of 1.
        return round_up(max(count, 2 * self.multiple), self.multiple)


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor
    positions: Tensor
    types: Tensor
    lengths: list[int]  # of the sequences, padding included
    real_tokens: int
    picks: Tensor | None  # the positions that reach the head; None for all
    labels: Tensor  # one for each of those
    owners: Tensor  # and which sequence each lies in; padding counts to the first
    numbers: list[int]  # of the sequences, without the padding
    grid: Grid | None


def collate(sequences: list[Sequence], shape: Shape, device: torch.device) -> MicroBatch:
    laid = _in_rows(sequences, shape.grid) if shape.grid else _end_to_end(sequences, shape)
    parts = [part for _, part in laid]
    lengths = [len(part.tokens) for part in parts]

    def joined(arrays: Iterable[np.ndarray], size: int = sum(lengths), fill: int = 0) -> np.ndarray:
        values = np.concatenate(list(arrays), dtype=np.int64)
        return np.pad(values, (0, size - len(values)), constant_values=fill)

    def placed(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device)

    labels, picks = joined(part.labels for part in parts), None
    owners = np.repeat([owner for owner, _ in laid], lengths)
    if shape.narrow:
        targets = np.flatnonzero(labels != IGNORE)
        room = round_up(max(len(targets), 1), shape.grid.targets) if shape.grid else shape.padded(len(targets))
        picks = placed(joined([targets], room))
        labels, owners = joined([labels[targets]], room, IGNORE), joined([owners[targets]], room)
    return MicroBatch(
        tokens=placed(joined(part.tokens for part in parts)),
        positions=placed(joined(np.arange(len(p.tokens)) if p.positions is None else p.positions for p in parts)),
        types=placed(joined(np.zeros_like(part.tokens) if part.types is None else part.types for part in parts)),
        lengths=lengths,
        real_tokens=sum(len(sequence.tokens) for sequence in sequences),
        picks=picks,
        labels=placed(labels),
        owners=placed(owners),
        numbers=[sequence.number for sequence in sequences],
        grid=shape.grid,
    )


def _padding(count: int, longest: int) -> list[tuple[int, Sequence]]:
    blanks = (np.zeros(min(longest, count - done), np.int64) for done in range(0, count, longest))
    return [(0, Sequence(zeros, zeros + IGNORE, positions=zeros)) for zeros in blanks]


def _end_to_end(sequences: list[Sequence], shape: Shape) -> list[tuple[int, Sequence]]:
    """The sequences and their padding, each with its owner."""
    real = sum(len(sequence.tokens) for sequence in sequences)
    return [*enumerate(sequences), *_padding(shape.padded(shape.most if shape.fixed else real) - real, shape.longest)]


def _in_rows(sequences: list[Sequence], grid: Grid) -> list[tuple[int, Sequence]]:
    laid: list[tuple[int, Sequence]] = []
    used = 0
    for owner, sequence in enumerate(sequences):
        left = -used % grid.length
        if len(sequence.tokens) > left or not grid.packed:
            laid += _padding(left, grid.length)
            used += left
        laid.append((owner, sequence))
        used += len(sequence.tokens)
    empty_rows, left = divmod(grid.rows * grid.length - used, grid.length)
    return [*laid, *_padding(left, grid.length), *_padding(empty_rows * grid.length, grid.length)]
