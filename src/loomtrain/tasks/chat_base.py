"""What the fine-tuning tasks share: rows of several sequences, in which only answers are predicted."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loomtrain.config.parse import to_plain
from loomtrain.data import IGNORE, Columns, Row, Rows, Sequence, Source
from loomtrain.data.chat import ChatEncoder
from loomtrain.data.chat_forms import Forms
from loomtrain.data.chat_notes import Notes, notices_of
from loomtrain.data.tokenization import encoded
from loomtrain.errors import UserError
from loomtrain.tasks.base import Task

_FORMAT = 4  # raise it when the same rows would be encoded differently


class ChatTask(Task):
    causal = True
    pipeline = "text-generation"
    prompt_form = "text"  # of most rows of the first training source: also "instruction" or "messages"

    @abstractmethod
    def encode(self, rows: Iterator[Row], forms: Forms, metadata: dict[str, Any]) -> Iterator[Columns]:
        """Counts in `metadata` the examples that are truncated, and the `unanswered` ones, which it leaves out."""

    def read(self, source: Source) -> Rows:
        data = self.config.data
        options = data.chat_template_kwargs or {}, data.always_add_bos, data.split_special_tokens

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[Columns]:
            metadata.update(unanswered=0, examples=0)
            notes = Notes(metadata)
            encoder = ChatEncoder(self.tokenizer, notes, *options) if self.tokenizer else None
            forms = Forms(notes, encoder, lambda: self.require_tokenizer(f"{source.location} holds text"))
            yield from self.encode(rows, forms, metadata)
            forms.finish()

        method = to_plain(replace(self.config.model_alignment_strategy, peft=None))
        cache_key = [_FORMAT, method, self.seq_length, self.tokenizer and self.tokenizer.folder.name, options]
        cache = self.checked(encoded(source, cache_key, encode), source)
        metadata, notices = cache.metadata, notices_of(cache.metadata, source.location)
        if not len(cache):
            problem = (
                f"No example of {source.location} has an answer within its first {self.seq_length} tokens. "
                "Check its columns and roles, or raise data.seq_length."
            )
            raise UserError("\n  ".join([problem, *notices]))
        if count := metadata["unanswered"]:
            self.notices.append(f"{count:,} examples of {source.location} have no answer to learn, and are skipped.")
        self.notices += [notice for notice in notices if notice not in self.notices]
        self.used_keys.update(metadata["used_keys"])
        if source.split == "train":
            self._stop_at(metadata["stops"])
        if source.name == "train" and (forms := metadata["prompt_forms"]):
            self.prompt_form = max(forms, key=forms.get)
        return cache

    def _stop_at(self, learned: list[int]) -> None:
        """The exported model stops where its answers did, and wherever its base did."""
        known = self.tokenizer.metadata if self.tokenizer else {"eos": None, "special": []}
        base = self.architecture.hf.get("eos_token_id")
        base = base if isinstance(base, list) else [base]
        if self.tokenizer and not self.config.model.pretrained:  # an architecture's ids may be another tokenizer's
            base = [token for token in base if token in known["special"]]
        if stops := [token for token in dict.fromkeys([*learned, known["eos"], *base]) if token is not None]:
            self.architecture = self.architecture.replace(eos_token_id=stops[0] if len(stops) == 1 else stops)

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        edges = row["lengths"].cumsum()[:-1]
        parts = zip(np.split(row["tokens"], edges), np.split(row["labels"], edges), strict=True)
        return [Sequence(tokens, np.append(labels[1:], IGNORE)) for tokens, labels in parts]
