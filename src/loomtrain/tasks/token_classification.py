"""A tag for each word, read at the word's first token and scored by entity."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from loomtrain.config import Config
from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Rows, Sequence, Source, Tokenizer
from loomtrain.data.sources.conll import sentences
from loomtrain.data.token_cache import Tally, TokenCache
from loomtrain.data.tokenized import TOKEN_COLUMNS
from loomtrain.errors import UserError, short_list
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.inputs.words import TokenizedWordEncoder, WordEncoder, word_column, words_of
from loomtrain.tasks.labelled.class_objective import ClassCounts, ClassObjective
from loomtrain.tasks.labelled.class_reader import ClassReader, LabelledCache
from loomtrain.tasks.labelled.classes import Classes, is_unnamed
from loomtrain.tasks.labelled.entities import EDGES, count_entities, edge_table_shape, join_windows
from loomtrain.tasks.labelled.labels import LabelNumbering, LabelSpelling, LabelSummary
from loomtrain.tasks.labelled.pooling import token_types_in
from loomtrain.tasks.labelled.tag_scheme import TagScheme
from loomtrain.tasks.labelled.tagged_rows import SentenceEncoder, TagEncoder, TagSummary, tag_column
from loomtrain.tasks.objective import ExampleKey, Loss, is_validation
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading import row_inputs
from loomtrain.tasks.reading.options import Options

_ROWS_TO_JUDGE = 5  # with as many rows of one word each, a row is probably no sentence


@dataclass(frozen=True)
class TagOptions(Options):
    label_column: str | tuple[str, ...]


class TagReader(ClassReader):
    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(config, architecture, tokenizer)
        # The windows of all long validation rows share one table: see labelled/entities.py.
        self._slots = 0
        self._first_slots: dict[str, int] = {}  # of each source, by its name

    def join_lines(self, rows: Iterator[Row]) -> Iterator[Row]:
        return sentences(rows, self.config.data)

    def row_input(self, row: Row) -> bytes | None:
        tokens = row_inputs.tokens_in(row)
        data = self.config.data
        return tokens or row_inputs.folded(words_of(row, data.text_column, data.read_numpy_lists))

    def read(self, sources: list[Source]) -> list[Rows]:
        parts = []
        for source, rows in zip(sources, super().read(sources), strict=True):
            first_slot = self._first_slots.get(source.name)
            parts.append(_WithSlotsFrom(rows, first_slot) if first_slot else rows)
        return parts

    def read_labelled(self, source: Source) -> LabelledCache:
        data = self.config.data
        first_row = next(self.join_lines(source.rows()), None) or source.first()
        encoder: SentenceEncoder
        if first_row.column("input_ids"):
            causal = self.architecture.causal
            encoder = TokenizedWordEncoder(data, self.tokenizer, self.seq_length, causal)
            input_columns = list(TOKEN_COLUMNS)
        else:
            tokenizer = self.require_tokenizer(f"{source.location} holds text")
            encoder = WordEncoder(data, tokenizer, self.seq_length)
            input_columns = [word_column(first_row, data.text_column)]
        column = tag_column(first_row, data.label_column, encoder)
        cache = self._encode(source, encoder, column)

        summary = cache.summary(TagSummary)
        _require_sentences(cache, summary.labels, source)
        self.tell_of_unread_columns(source, [column, *input_columns])
        if source.split != "train":
            self._first_slots[source.name] = self._slots
            self._slots += summary.slots
        return LabelledCache(cache, summary.labels)

    def tell_of_classes(self, classes: Classes) -> None:
        super().tell_of_classes(classes)
        scheme = TagScheme.of(classes)
        if scheme.marks_entities:
            types = short_list(scheme.entity_types, 12)
            self.findings.tell("scored-by-entity", f"Scores are by entity, of the types {types}.")
            return
        text = "The tags mark no entities, so each word is scored by itself."
        if is_unnamed(classes):
            text += " If they stand for tags such as O and B-PER, set data.label_names."
        self.findings.tell("scored-by-word", text)

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        data = super().finish(train, validation)
        return replace(data, stats=replace(data.stats, window_slots=self._slots))

    def _encode(self, source: Source, sentence_encoder: SentenceEncoder, column: str) -> TokenCache:
        data = self.config.data
        spelling = LabelSpelling.of(data)
        options: list[Options] = [sentence_encoder.options, spelling]
        if isinstance(sentence_encoder, WordEncoder):
            options.append(TagOptions(data.label_column))

        def encode(rows: Iterator[Row], tally: Tally) -> Iterator[Columns]:
            encoder = TagEncoder(sentence_encoder, LabelNumbering(column, spelling), tally)
            yield from encoder.examples(self.join_lines(rows))
            tally.summary = encoder.summary()

        return self.encode(source, options, encode)


def _require_sentences(cache: TokenCache, labels: LabelSummary, source: Source) -> None:
    rows = cache.stats.examples
    has_a_word_a_row = rows >= _ROWS_TO_JUDGE and rows == sum(labels.counts)
    if has_a_word_a_row or not len(cache):
        raise UserError(
            f"No row of {source.location} has several tagged words. Give each row a sentence. A "
            "file with a word on each line, and an empty line after each sentence, is read as such "
            "if you rename it to .conll and leave data.column_names and data.delimiter unset."
        )


@dataclass(frozen=True)
class _WithSlotsFrom:
    """A source's rows, with their slots placed after those of the sources before it."""

    rows: Rows
    first_slot: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Columns:
        row = self.rows[index]
        if "slot" not in row:
            return row
        return row | {"slot": row["slot"] + self.first_slot}


class TokenClassification(ClassObjective):
    reader_class = TagReader

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        self._scheme = TagScheme.of(self.classes)
        self._slots = data.stats.window_slots
        self.scored = self._scheme.entity_types

        shapes = dict(self.sum_shapes) | ClassCounts.shapes(len(self.scored))
        shapes |= {"words": (), "right_words": ()}
        if self._slots:
            shapes[EDGES] = edge_table_shape(self._slots)
        self.sum_shapes = shapes

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        labels = np.full(len(row["tokens"]), IGNORE)
        labels[row["positions"]] = row["label"]
        is_scored_window = len(row.get("slot", ())) > 0 and is_validation(key)
        slot = int(row["slot"][0]) if is_scored_window else 0
        return [self.weighted(Sequence(row["tokens"], labels, token_types_in(row), number=slot))]

    def loss(self, outputs: Tensor, batch: MicroBatch) -> Loss:
        by_word = self.cross_entropy(outputs, batch.labels)
        word_counts = {
            "words": by_word.sums["examples"].sum(),
            "right_words": by_word.sums["correct"].sum(),
        }
        # These take the place of the counts by word.
        entity_counts = count_entities(self._scheme, outputs.argmax(1), batch, self._slots)
        return replace(by_word, sums=by_word.sums | word_counts | entity_counts)

    def unflatten(self, values: ArrayLike) -> Loss:
        loss = super().unflatten(values)
        if not self._slots:
            return loss
        return replace(loss, sums=join_windows(self._scheme, loss.sums))

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        counts = ClassCounts.of(loss)
        pooled = counts.pooled()
        return {
            "precision": float(pooled.precision()),
            "recall": float(pooled.recall()),
            "f1": float(pooled.f1()),
            "macro_f1": counts.macro_f1(),
            "accuracy": loss.sums["right_words"] / loss.sums["words"],
        }
