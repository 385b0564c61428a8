"""A row's own label, to hold a prediction against. It is read as training reads it.

Each reader returns None for a row without a label, and raises UserError for one that it cannot use.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from loomtrain.config.schema import Data
from loomtrain.data import Row
from loomtrain.errors import UserError
from loomtrain.tasks.cells import (
    NO_LABEL,
    WORDS_FOR_MISSING,
    as_list,
    as_number,
    is_missing,
    label_column,
    label_columns,
)
from loomtrain.tasks.inputs.base import Input
from loomtrain.tasks.labelled.classes import Classes
from loomtrain.tasks.labelled.label_sets import ROWS_TO_JUDGE, LabelSets
from loomtrain.tasks.labelled.labels import LabelNumbering, LabelSpelling
from loomtrain.tasks.labelled.tagged_rows import SentenceEncoder, tag_column, tagged_words, tags_of
from loomtrain.tasks.labelled.targets import TargetOptions, TargetReader


class OwnLabels:
    """Reads the labels of one source, as a model with these `classes` names them."""

    def __init__(self, data: Data, classes: Classes, all_rows: Callable[[], Iterator[Row]]) -> None:
        self._data = data
        self._classes = classes
        self._all_rows = all_rows
        self._numberings: dict[str, LabelNumbering] = {}  # by column
        self._target_readers: dict[tuple[str, ...], TargetReader] = {}

    @property
    def took_numbers_as_places(self) -> bool:
        """Whether a label so far was a number, and was taken as a place among named classes."""
        return any(numbering.took_number_as_place for numbering in self._numberings.values())

    def class_of(self, row: Row) -> str | None:
        column = label_column(row, self._data.label_column)
        value = _cell(row, column)
        try:
            return self._numbering(column).name_among(self._classes, row, value)
        except UserError:
            if _stands_for_none(value):  # only now, since -1 or NA may be a class
                return None
            raise

    def classes_of(self, row: Row) -> list[str] | None:
        """Return a row's several classes, in the model's order."""
        if not self._has_label_columns(row) or not self._has_any_label:
            return None
        label_sets = self._label_sets
        if isinstance(label_sets, UserError):
            raise UserError(str(label_sets))
        names = set()
        for label, is_present in label_sets.mentions(row):
            name = label_sets.numbering.name_among(self._classes, row, label)
            if is_present:
                names.add(name)
        return [name for name in self._classes if name in names]

    def targets_of(self, row: Row) -> list[float] | None:
        columns = label_columns(row, self._data.label_column)
        cells = [_cell(row, column) for column in columns]
        if any(_is_blank(cell) for cell in cells) or not self._has_any_label:
            return None
        if len(columns) != len(self._classes):
            raise UserError(
                f"The model gives {len(self._classes)} scores. "
                "Name that many columns in data.label_column."
            )
        if columns not in self._target_readers:
            options = TargetOptions(columns, self._data.decimal_mark)
            self._target_readers[columns] = TargetReader(options, self._all_rows)
        return self._target_readers[columns].targets(row)

    def tags_of(self, row: Row, sentence: Input, encoder: SentenceEncoder) -> dict[int, str] | None:
        """Return the tags that validation would score, by the numbers of their words."""
        column = tag_column(row, self._data.label_column, encoder)
        cell = _cell(row, column)
        if cell == [] or _stands_for_none(cell):
            return None
        tags = tags_of(row, column, encoder)
        numbering = self._numbering(column)
        words = tagged_words(row, sentence, tags)
        names = {word: numbering.name_among(self._classes, row, tags[word]) for word in words}
        return names or None

    def _numbering(self, column: str) -> LabelNumbering:
        if column not in self._numberings:
            self._numberings[column] = LabelNumbering(column, LabelSpelling.of(self._data))
        return self._numberings[column]

    def _has_label_columns(self, row: Row) -> bool:
        columns = label_columns(row, self._data.label_column)
        return all(row.has_column(column) for column in columns)

    def _is_labelled(self, row: Row) -> bool:
        columns = label_columns(row, self._data.label_column)
        return not all(_stands_for_none(_cell(row, column)) for column in columns)

    @cached_property
    def _has_any_label(self) -> bool:
        """An empty cell is a set of no classes, and -1 a target, unless no row has another."""
        return any(self._is_labelled(row) for row in self._all_rows())

    @cached_property
    def _label_sets(self) -> LabelSets | UserError:
        """The form of the labels, or why the first rows that have some do not show it."""
        labelled = filter(self._is_labelled, self._all_rows())
        first_rows = list(islice(labelled, ROWS_TO_JUDGE))
        try:
            return LabelSets(first_rows, self._data, len(self._classes))
        except UserError as error:
            return error


def _cell(row: Row, name: str) -> Any:
    column = row.column(name)
    return row.values[column] if column else None


def _is_blank(cell: Any) -> bool:
    return is_missing(cell) or str(cell).strip().casefold() in ("", *WORDS_FOR_MISSING)


def _stands_for_none(cell: Any) -> bool:
    """Tell whether a cell is one of the ways in which a test set hides its labels."""
    items = as_list(cell)
    if items is None:
        items = [cell]
    if not items:  # an empty list is a set of no classes
        return False
    return all(_is_blank(item) or as_number(str(item).strip()) == NO_LABEL for item in items)
