"""What the fine-tuning tasks share: rows of several sequences, in which only answers are predicted."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loomtrain.config.parse import to_plain
from loomtrain.data import IGNORE, Columns, Row, Rows, Sequence, Source, Tokenizer
from loomtrain.data.tokenization import encoded
from loomtrain.errors import UserError
from loomtrain.tasks.base import Task


class ChatTask(Task):
    causal = True
    pipeline = "text-generation"

    @abstractmethod
    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, metadata: dict[str, Any]) -> Iterator[Columns]:
        """Counts in `metadata` the examples that are truncated, and the `unanswered` ones, which it leaves out."""

    def read(self, source: Source) -> Rows:
        tokenizer = self.require_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[Columns]:
            metadata.update(unanswered=0, examples=0)
            return self.encode(rows, tokenizer, metadata)

        method = to_plain(replace(self.config.model_alignment_strategy, peft=None))
        cache = self.checked(encoded(source, [method, self.seq_length, tokenizer.folder.name], encode), source)
        if not len(cache):
            raise UserError(
                f"No example of {source.location} has an answer within its first {self.seq_length} tokens. "
                "Check its columns and roles, or raise data.seq_length."
            )
        if count := cache.metadata["unanswered"]:
            self.notices.append(f"{count:,} examples of {source.location} have no answer to learn, and are skipped.")
        if source.split == "train":  # so that the exported model stops where its answers did
            ends = cache.metadata.get("stop"), tokenizer.metadata["eos"]
            stops = [token for token in dict.fromkeys(ends) if token is not None]
            self.architecture = self.architecture.replace(eos_token_id=stops[0] if len(stops) == 1 else stops)
        return cache

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        edges = row["lengths"].cumsum()[:-1]
        parts = zip(np.split(row["tokens"], edges), np.split(row["labels"], edges), strict=True)
        return [Sequence(tokens, np.append(labels[1:], IGNORE)) for tokens, labels in parts]
