"""Encoding tagged sentences: each tag goes to its word's first token, in exactly one example."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loomtrain.data import IGNORE, Columns, Row
from loomtrain.data.diagnostics import Finding
from loomtrain.data.token_cache import Tally
from loomtrain.data.windows import Frame
from loomtrain.errors import UserError
from loomtrain.tasks.cells import LABEL_COLUMN, as_number, label_column, list_in
from loomtrain.tasks.inputs.base import NO_TOKEN, Input
from loomtrain.tasks.inputs.words import TokenizedWordEncoder, WordEncoder
from loomtrain.tasks.labelled.labels import LabelNumbering, LabelSummary

SentenceEncoder = WordEncoder | TokenizedWordEncoder

_TAG_COLUMNS = ("ner_tags", "tags")
# Only such tags are split at commas. Among other tags, a comma may be a part of speech.
_TAGS_WITH_COMMAS = re.compile(r"[\w-]+(, ?[\w-]+)+")
_NO_TAGGED_WORD = Finding("no-tagged-word", "{row} has no tagged word, and is skipped.")


@dataclass(frozen=True)
class TagSummary:
    labels: LabelSummary
    slots: int  # that the windows of its long rows take up: see entities.py


def tag_column(row: Row, setting: str | tuple[str, ...], sentences: SentenceEncoder) -> str:
    if isinstance(sentences, TokenizedWordEncoder):
        return "labels"
    return label_column(row, setting, *_TAG_COLUMNS)


def tags_of(row: Row, column: str, sentences: SentenceEncoder) -> list[Any]:
    """Return a row's tags as the file writes them, one for each position of its input."""
    if isinstance(sentences, TokenizedWordEncoder):
        return sentences.tags(row)
    value = row.get(column, LABEL_COLUMN)
    if isinstance(value, str) and _TAGS_WITH_COMMAS.fullmatch(value.strip()):
        return re.split(", ?", value.strip())
    tags = list_in(row, column, value, sentences.options.read_numpy_lists)
    return row.text(column, LABEL_COLUMN).split() if tags is None else tags


def tagged_words(row: Row, sentence: Input, tags: list[Any]) -> list[int]:
    """Return the numbers of the words that have both a token and a tag."""
    if len(sentence.positions) != len(tags):
        raise UserError(
            f"{row.location} has {len(sentence.positions)} words and {len(tags)} tags. "
            "Give each word one tag."
        )
    placed = np.flatnonzero(sentence.positions != NO_TOKEN).tolist()
    return [word for word in placed if as_number(str(tags[word])) != IGNORE]


class TagEncoder:
    """Makes the examples of one source."""

    def __init__(self, sentences: SentenceEncoder, numbering: LabelNumbering, tally: Tally) -> None:
        self._sentences = sentences
        self._numbering = numbering
        self._tally = tally
        self._limit = sentences.options.limit
        self._slots = 0

    def examples(self, rows: Iterator[Row]) -> Iterator[Columns]:
        for row, sentence in self._sentences.inputs(rows, self._tally):
            tags = tags_of(row, self._numbering.column, self._sentences)
            words = tagged_words(row, sentence, tags)
            if not words:
                self._tally.diagnostics.report(_NO_TAGGED_WORD, row.location)
                continue

            self._tally.examples += 1
            labels = np.array([self._numbering.number(row, tags[word]) for word in words])
            tagged = replace(sentence, positions=sentence.positions[words])
            if len(tagged.tokens) <= self._limit:
                yield _example(tagged, labels)
            else:
                yield from self._windows(tagged, labels)

    def summary(self) -> TagSummary:
        return TagSummary(self._numbering.summary(), self._slots)

    def _windows(self, tagged: Input, labels: np.ndarray) -> Iterator[Columns]:
        """Yield overlapping windows of a long row, each with the tags that it answers for."""
        self._tally.divided += 1
        self._slots += 1  # an empty one comes before each row
        for window, words in tagged.in_windows(self._limit, self._frame(tagged)):
            yield _example(window, labels[words]) | {"slot": np.array([self._slots])}
            self._slots += 1

    def _frame(self, tagged: Input) -> Frame:
        """Return the row's frame. A token that has a tag is a word, and no part of it."""
        frame = self._sentences.frame(tagged)
        tokens_after = len(tagged.tokens) - 1 - tagged.positions[-1]
        return Frame(min(frame.opening, tagged.positions[0]), min(frame.closing, tokens_after))


def _example(tagged: Input, labels: np.ndarray) -> Columns:
    return tagged.columns() | {"positions": tagged.positions, "label": labels}
