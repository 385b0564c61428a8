"""What the two language-modelling tasks share: blocks of text, cross-entropy over the vocabulary, perplexity."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Rows, Source, Tokenizer
from loomtrain.data.token_cache import TokenBlocks
from loomtrain.data.tokenization import TOKEN_COLUMNS, encoded, tokenized
from loomtrain.errors import UserError
from loomtrain.tasks.base import Loss, Metric, Task

if TYPE_CHECKING:
    from loomtrain.models.lm_head import Logits


class TokenLoss(Task):
    """Cross-entropy over the vocabulary."""

    metrics: ClassVar = Task.metrics | {"perplexity": Metric("perplexity", "min")}
    sum_shapes = {"correct": ()}  # noqa: RUF012

    def loss(self, outputs: Logits, batch: MicroBatch) -> Loss:
        total, correct = outputs.cross_entropy(batch.labels)
        return Loss(total, (batch.labels != IGNORE).sum(), {"correct": correct})

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss.total / loss.count, 700))}

    def stop_where_documents_end(self) -> None:
        """Have the exported model stop at the tokenizer's EOS. A pretrained one keeps its other stop tokens."""
        eos = self.tokenizer.metadata["eos"] if self.tokenizer else None
        given = self.architecture.hf.get("eos_token_id")
        stops = given if isinstance(given, list) else [given] * (given is not None)
        if eos is not None and eos not in stops and eos < self.architecture.vocab_size:
            keeps = stops and self.config.model.pretrained and not self.config.data.tokenizer.type
            self.architecture = self.architecture.replace(eos_token_id=[eos, *stops] if keeps else eos)


class PretrainingTask(TokenLoss):
    full_length = True

    @abstractmethod
    def token_blocks(self, source: Source, tokenizer: Tokenizer) -> TokenBlocks: ...

    def read(self, source: Source) -> Rows:
        if source.first().column("input_ids"):
            self.name_unread_columns(source, *TOKEN_COLUMNS, "labels" if self.architecture.causal else None)
            return self._read_tokenized(source)
        blocks = self.token_blocks(source, self.require_tokenizer(f"{source.location} holds text"))
        tokens = self.checked(blocks.cache, source).metadata["tokens"]
        self.used_keys |= {"data.split_special_tokens", *["data.text_column"] * blocks.cache.metadata["has_columns"]}
        self.name_unread_columns(source, self.config.data.text_column)
        if self.seq_length <= len(blocks.before + blocks.after) or not len(blocks):
            raise UserError(
                f"{source.location} has {tokens:,} tokens, which make no block of {self.seq_length}. "
                "Change data.seq_length, or give more text."
            )
        return blocks

    def infer_shapes(self, sources: dict[str, Source], read: Callable[[Source], Any]) -> None:
        for source in sources.values():
            if source.first().column("input_ids"):  # tokenized rows may differ in length
                read(source)

    def _read_tokenized(self, source: Source) -> Rows:
        causal = self.architecture.causal

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[Columns]:
            metadata["targets"] = 0
            for row in rows:
                columns = tokenized(row, metadata, self.seq_length, labels=causal, framed=not causal)
                if not columns:
                    continue
                labels = columns.get("labels", columns["tokens"])
                metadata["targets"] += int((labels[causal:] != IGNORE).sum())
                if np.array_equal(labels, columns["tokens"]):
                    columns.pop("labels", None)  # the usual case, which would double the cache
                yield columns

        cache = self.checked(encoded(source, ["tokenized", causal, self.seq_length], encode), source)
        if not cache.metadata["targets"]:
            raise UserError(f"{source.location} has nothing to predict: every label is {IGNORE}. Check its labels.")
        self.full_length &= cache.metadata["tokens"] == len(cache) * self.seq_length
        return cache
