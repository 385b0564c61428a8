"""What the two language-modelling tasks share: blocks of text, cross-entropy over the vocabulary, perplexity."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loomtrain.data.batch import IGNORE, MicroBatch
from loomtrain.data.encode import encoded, tokenized
from loomtrain.data.readers import Row
from loomtrain.data.source import Source
from loomtrain.data.store import Blocks, Columns, Rows
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError
from loomtrain.models.vocabulary import Logits
from loomtrain.tasks.base import Task


class TokenLoss(Task):
    sums = 3

    def loss(self, outputs: Logits, batch: MicroBatch) -> Tensor:
        loss, hits = outputs.cross_entropy(batch.labels)
        return torch.stack([loss, (batch.labels != IGNORE).sum().float(), hits.float()])

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        return {"perplexity": math.exp(min(sums[0] / sums[1], 700))}


class LanguageTask(TokenLoss):
    full_length = True

    @abstractmethod
    def blocks(self, source: Source, tokenizer: Tokenizer) -> Blocks: ...

    def read(self, source: Source) -> Rows:
        if source.first().column("input_ids"):
            return self._read_tokenized(source)
        blocks = self.blocks(source, self.needed_tokenizer(f"{source.location} holds text"))
        tokens = self.checked(blocks.store, source).facts["tokens"]
        if self.seq_length <= len(blocks.before + blocks.after) or not len(blocks):
            raise UserError(
                f"{source.location} has {tokens:,} tokens, which make no block of {self.seq_length}. "
                "Change data.seq_length, or give more text."
            )
        return blocks

    def _read_tokenized(self, source: Source) -> Rows:
        causal = self.architecture.causal

        def encode(rows: Iterator[Row], facts: dict[str, Any]) -> Iterator[Columns]:
            facts["targets"] = 0
            for row in rows:
                columns = tokenized(row, facts, self.seq_length, labels=causal, framed=not causal)
                labels = columns.get("labels", columns["tokens"])
                facts["targets"] += int((labels[causal:] != IGNORE).sum())
                if np.array_equal(labels, columns["tokens"]):
                    columns.pop("labels", None)  # the usual case, which would double the cache
                yield columns

        store = self.checked(encoded(source, ["tokenized", causal, self.seq_length], encode), source)
        if not store.facts["targets"]:
            raise UserError(f"{source.location} has nothing to predict: every label is {IGNORE}. Check its labels.")
        self.full_length &= store.facts["tokens"] == len(store) * self.seq_length
        return store
