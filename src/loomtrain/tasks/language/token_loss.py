"""Cross-entropy over the vocabulary, and the sequences that it is computed on."""

import math
from itertools import pairwise

import numpy as np
import torch

from loomtrain.data import IGNORE, Columns, MicroBatch, Sequence
from loomtrain.models.lm_head import Logits
from loomtrain.tasks.objective import Loss, Objective

_LARGEST_EXPONENT = 700  # beyond about this, math.exp overflows


class TokenObjective(Objective):
    """The base of the objectives that learn to give each labelled token."""

    sum_shapes = {"correct": ()}  # noqa: RUF012

    def loss(self, outputs: Logits, batch: MicroBatch) -> Loss:
        count = (batch.labels != IGNORE).sum()
        if torch.is_grad_enabled():
            total, correct = outputs.cross_entropy(batch.labels, is_whole_loss=True)
            return Loss(total, count, {"correct": correct})
        losses, correct = outputs.label_losses(batch.labels)
        return Loss(losses.sum(), count, {"correct": correct}, by_label=losses)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        mean_loss = loss.total / loss.count
        return {"perplexity": math.exp(min(mean_loss, _LARGEST_EXPONENT))}


def split_by_lengths(row: Columns, whole: Sequence) -> list[Sequence]:
    """Divide a row's sequence as its column `lengths` says, if it has that column."""
    if "lengths" not in row:
        return [whole]
    parts = []
    for start, stop in pairwise([0, *row["lengths"].cumsum()]):
        types = None if whole.types is None else whole.types[start:stop]
        parts.append(Sequence(whole.tokens[start:stop], whole.labels[start:stop], types))
    return parts


def next_token_sequences(row: Columns, labels: np.ndarray) -> list[Sequence]:
    """Return a row's sequences, in which each position predicts the label of the one after it."""
    parts = split_by_lengths(row, Sequence(row["tokens"], labels))
    return [Sequence(part.tokens, np.append(part.labels[1:], IGNORE)) for part in parts]
