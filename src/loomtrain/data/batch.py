"""A micro-batch: its sequences end to end, with no padding to speak of. One form serves every task."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loomtrain.layout import round_up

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
    owners: Tensor  # and which sequence each lies in
    numbers: list[int]  # of the sequences, without the padding


def collate(sequences: list[Sequence], shape: Shape, device: torch.device) -> MicroBatch:
    lengths = [len(sequence.tokens) for sequence in sequences]
    padding = shape.padded(shape.most if shape.fixed else sum(lengths)) - sum(lengths)
    lengths += [min(shape.longest, padding - done) for done in range(0, padding, shape.longest)]

    def joined(parts: Iterable[np.ndarray], size: int = sum(lengths), fill: int = 0) -> np.ndarray:
        values = np.concatenate(list(parts), dtype=np.int64)
        return np.pad(values, (0, size - len(values)), constant_values=fill)

    def placed(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device)

    labels, picks = joined((sequence.labels for sequence in sequences), fill=IGNORE), None
    owners = np.repeat(np.arange(len(lengths)), lengths)
    positions = [each.positions for each in sequences] + [None] * (len(lengths) - len(sequences))
    if shape.narrow:
        targets = np.flatnonzero(labels != IGNORE)
        picks = placed(joined([targets], shape.padded(len(targets))))
        labels = joined([labels[targets]], len(picks), IGNORE)
        owners = joined([owners[targets]], len(picks))
    return MicroBatch(
        tokens=placed(joined(sequence.tokens for sequence in sequences)),
        positions=placed(
            joined(np.arange(size) if own is None else own for size, own in zip(lengths, positions, strict=True))
        ),
        types=placed(joined(np.zeros_like(each.tokens) if each.types is None else each.types for each in sequences)),
        lengths=lengths,
        real_tokens=sum(lengths) - padding,
        picks=picks,
        labels=placed(labels),
        owners=placed(owners),
        numbers=[sequence.number for sequence in sequences],
    )
