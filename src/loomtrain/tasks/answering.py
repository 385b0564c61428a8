"""What the fine-tuning tasks share: rows of several sequences, in which only answers are predicted."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loomtrain.architecture import from_hugging_face
from loomtrain.config.parse import to_plain
from loomtrain.data.batch import IGNORE, Sequence
from loomtrain.data.encode import encoded
from loomtrain.data.readers import Row
from loomtrain.data.source import Source
from loomtrain.data.store import Columns, Rows
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError
from loomtrain.tasks.base import Task


class AnsweringTask(Task):
    @abstractmethod
    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, facts: dict[str, Any]) -> Iterator[Columns]:
        """Counts in `facts` the examples that are `cut`, and those left `unanswered`, which it leaves out."""

    def read(self, source: Source) -> Rows:
        tokenizer = self.needed_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], facts: dict[str, Any]) -> Iterator[Columns]:
            facts.update(unanswered=0, examples=0)
            return self.encode(rows, tokenizer, facts)

        method = to_plain(replace(self.config.model_alignment_strategy, peft=None))
        store = self.checked(encoded(source, [method, self.seq_length, tokenizer.folder.name], encode), source)
        if not len(store):
            raise UserError(
                f"No example of {source.location} has an answer within its first {self.seq_length} tokens. "
                "Check its columns and roles, or raise data.seq_length."
            )
        if count := store.facts["unanswered"]:
            self.notices.append(
                f"{count:,} examples of {source.location} have no answer left to learn, and are left out."
            )
        if source.split == "train":  # so that the exported model stops where its answers did
            stops = list(
                dict.fromkeys(stop for stop in (store.facts.get("stop"), tokenizer.facts["eos"]) if stop is not None)
            )
            self.architecture = from_hugging_face(
                self.architecture.hf | {"eos_token_id": stops[0] if len(stops) == 1 else stops}
            )
        return store

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        edges = row["lengths"].cumsum()[:-1]
        parts = zip(np.split(row["tokens"], edges), np.split(row["labels"], edges), strict=True)
        return [Sequence(tokens, np.append(labels[1:], IGNORE)) for tokens, labels in parts]
