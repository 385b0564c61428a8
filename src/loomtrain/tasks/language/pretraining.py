"""Reading for pretraining: running text is cut into blocks, and tokenized rows stay rows."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from loomtrain.data import IGNORE, Columns, Row, Rows, Source, Tokenizer
from loomtrain.data.document_marks import Marked
from loomtrain.data.lengths import ExampleLengths
from loomtrain.data.token_cache import Tally
from loomtrain.data.token_stream import TokenBlocks
from loomtrain.data.tokenized import TOKEN_COLUMNS, Cut, read_tokenized
from loomtrain.data.windows import NEXT_LABEL
from loomtrain.errors import UserError
from loomtrain.resolve.stop_tokens import listed
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.options import Options, tokenizer_key
from loomtrain.tasks.reading.reader import Reader, is_tokenized

_FINE_TUNING_COLUMNS = ("chosen", "instruction", "prompt", "messages", "conversations")


@dataclass(frozen=True)
class TokenizedRowOptions(Options):
    limit: int
    causal: bool
    split_long_rows: bool
    # An encoder's windows repeat the special tokens that its tokenizer puts around a text.
    framing_tokenizer: str | None


@dataclass(frozen=True)
class TokenizedRowSummary:
    targets: int  # how many tokens are predicted


@dataclass(frozen=True)
class _DocumentMarks:
    """The tokens by which documents are told apart in a tokenized row."""

    opening: list[int]
    closing: list[int]


class PretrainingReader(Reader):
    """What the readers of causal and of masked language modelling share."""

    refusal_to_prepare = None
    cuts_blocks = True

    @abstractmethod
    def token_blocks(self, source: Source, tokenizer: Tokenizer) -> TokenBlocks:
        """Tokenize running text, and cut it into blocks of `block_length`."""

    @abstractmethod
    def divide(self, row: Columns) -> list[Columns] | None:
        """Make several examples of a long tokenized row, unless they would make no sense alone."""

    @property
    def packs(self) -> bool:
        """Tell whether the documents in an example are sequences of their own."""
        return self.config.data.reset_attention_mask

    def is_running_text(self, source: Source) -> bool:
        return not is_tokenized(source)

    def read(self, sources: list[Source]) -> list[Rows]:
        if self.packs:
            self.findings.used_keys.add("data.reset_attention_mask")
        return [self._read_source(source) for source in sources]

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        data = super().finish(train, validation)
        examples = data.lengths.examples
        full_length = examples is None or examples.shortest == data.lengths.fitted
        return replace(data, packs=self.packs, full_length=full_length)

    def sources_for_shapes(self, sources: list[Source]) -> list[Source]:
        return [source for source in sources if is_tokenized(source)]  # they may differ in length

    def assume_shapes(self, unread: list[Source]) -> None:
        if unread:
            self._note_blocks()

    def _read_source(self, source: Source) -> Rows:
        if self.is_running_text(source):
            return self._read_text(source)
        rows = self._read_tokenized(source)
        return self._with_document_marks(rows, source) if self.packs else rows

    # Running text

    def _read_text(self, source: Source) -> TokenBlocks:
        self._refuse_fine_tuning_rows(source)
        tokenizer = self.require_tokenizer(f"{source.location} holds text")
        blocks = self.token_blocks(source, tokenizer)
        stats = blocks.cache.stats
        self.take_in(blocks.cache, source)
        self._note_blocks()
        self.findings.used_keys.add("data.split_special_tokens")
        if stats.has_columns:
            self.findings.used_keys.add("data.text_column")
        self.tell_of_unread_columns(source, [self.config.data.text_column])

        if blocks.inner_length <= 0 or not len(blocks):
            raise UserError(
                f"{source.location} has {stats.tokens:,} tokens, which make no block of "
                f"{self.block_length}. Change data.seq_length, or give more text."
            )
        if self.packs and stats.documents == 1:
            self.findings.tell(
                "one-document",
                f"{source.location} is one document, so data.reset_attention_mask has no effect "
                "on it. Give each document a row or a file of its own.",
            )
        return blocks

    def _note_blocks(self) -> None:
        self.findings.note_lengths(ExampleLengths(self.block_length, self.block_length))

    def _refuse_fine_tuning_rows(self, source: Source) -> None:
        """Refuse them by name: advice to name a text column would pretrain on the answers alone."""
        first_row = source.first()
        has_text = first_row.is_line or first_row.column(self.config.data.text_column)
        if has_text or not self.architecture.causal:
            return
        column = first_row.column(*_FINE_TUNING_COLUMNS)
        if not column:
            return
        method = "dpo" if column == first_row.column("chosen") else "sft"
        raise UserError(
            f"{source.location} has the column {column!r}, so it holds rows for fine-tuning. Add "
            f"'model_alignment_strategy.{method}={{}}'. To learn one column as plain text, set "
            "data.text_column."
        )

    # Tokenized rows

    def _read_tokenized(self, source: Source) -> Rows:
        causal = self.architecture.causal
        label_column = "labels" if causal else None
        self.tell_of_unread_columns(source, [*TOKEN_COLUMNS, label_column])
        options = TokenizedRowOptions(
            limit=self.seq_length,
            causal=causal,
            split_long_rows=self.config.data.split_long_rows,
            framing_tokenizer=None if causal else tokenizer_key(self.tokenizer),
        )
        cache = self.encode(source, [options], partial(self._encode_tokenized, options))
        if not cache.summary(TokenizedRowSummary).targets:
            raise UserError(
                f"{source.location} has nothing to predict: every label is {IGNORE}. "
                "Check its labels."
            )
        return cache

    def _encode_tokenized(
        self, options: TokenizedRowOptions, rows: Iterator[Row], tally: Tally
    ) -> Iterator[Columns]:
        causal = options.causal
        truncate_at = None if options.split_long_rows else options.limit
        cut = Cut(keeps_frame=not causal)
        targets = 0
        for row in rows:
            columns = read_tokenized(row, tally, truncate_at, labels=causal, cut=cut)
            if not columns:
                continue
            tally.examples += 1
            for example in self._within_limit(columns, options.limit, tally):
                labels = example.get("labels", example["tokens"])
                predicted = labels[1:] if causal else labels  # nothing predicts the first token
                targets += int((predicted != IGNORE).sum()) + len(example.get(NEXT_LABEL, ()))
                if np.array_equal(labels, example["tokens"]):
                    example.pop("labels", None)  # the usual case, which would double the cache
                yield example
        tally.summary = TokenizedRowSummary(targets)

    def _within_limit(self, row: Columns, limit: int, tally: Tally) -> list[Columns]:
        if len(row["tokens"]) <= limit:
            return [row]
        parts = self.divide(row)
        if parts:
            tally.divided += 1
            return parts
        tally.truncated += 1
        return [{name: values[:limit] for name, values in row.items()}]

    def _with_document_marks(self, rows: Rows, source: Source) -> Marked:
        """Divide tokenized rows into documents, which only their special tokens can tell."""
        marks = self._document_marks()
        places = [f"at the token {token}" for token in marks.opening]
        places += [f"after the token {token}" for token in marks.closing]
        if not places:
            raise UserError(
                f"{source.location} is tokenized, and no special token is known that marks its "
                "documents. Name its tokenizer with data.tokenizer.type, or set "
                "data.reset_attention_mask=false."
            )
        self.findings.tell(
            "document-marks", f"In {source.location}, a document begins {' or '.join(places)}."
        )
        return Marked(rows, marks.opening, marks.closing)

    def _document_marks(self) -> _DocumentMarks:
        """Choose the marks. A token that both opens and closes documents counts as only one."""
        if self.tokenizer:
            opening = self.tokenizer.info.before[:1]
            closing = [token for token in listed(self.tokenizer.info.eos) if token not in opening]
        else:
            hf = self.architecture.hf
            closing = listed(hf.get("eos_token_id"))[:1]
            opening = [token for token in listed(hf.get("bos_token_id")) if token not in closing]
        if not self.architecture.causal:
            closing = []  # an encoder's closing token also stands between the texts of a pair
        return _DocumentMarks(opening, closing)
