"""The forms in which a row can have several labels.

They are a list, a delimited text, a list with a 0 or 1 for each class, or a column for each class.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from loomtrain.config.schema import Data
from loomtrain.data import Row
from loomtrain.errors import UserError
from loomtrain.tasks.cells import LABEL_COLUMN, as_number, is_missing, label_columns, list_in
from loomtrain.tasks.labelled.classes import LabelNames
from loomtrain.tasks.labelled.labels import LabelNumbering, LabelSpelling, LabelSummary
from loomtrain.tasks.labelled.texts import Cells, TextSummary
from loomtrain.tasks.reading.options import Options

ROWS_TO_JUDGE = 100  # from which the form of a source's labels is told

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_USUAL_DELIMITERS = {",", ";", "|"}
_IN_BRACKETS = re.compile(r"^\s*\[([^][]*)]\s*$")


@dataclass(frozen=True)
class LabelSetOptions(Options):
    label_column: tuple[str, ...]
    label_names: LabelNames
    merge_numeric_labels: bool | None
    read_numpy_lists: bool
    # It is `data.label_delimiter`, which counts as obeyed only if some row is a delimited text.
    given_delimiter: str | None
    has_a_column_for_each_class: bool
    flags_in_list: int  # the length of each row's list of 0 and 1; 0 if rows list their labels


@dataclass(frozen=True)
class LabelSetSummary(TextSummary):
    labels: LabelSummary
    most_in_a_row: int
    has_delimited_text: bool


class Mention(NamedTuple):
    """A label that a row speaks of."""

    label: Any
    is_present: bool


class LabelSets:
    """Reads the set of labels of each row of one source."""

    summary_class = LabelSetSummary

    def __init__(self, first_rows: list[Row], data: Data, classes: int) -> None:
        """Tell the form from the first rows, and from the number of classes, or 0 if unknown."""
        self.columns = label_columns(first_rows[0], data.label_column)
        self.numbering = LabelNumbering(self.columns[0], LabelSpelling.of(data))
        self._given_delimiter = data.label_delimiter
        self._reads_numpy_lists = data.read_numpy_lists
        self._delimiters: set[str] = set()  # that the rows so far could be split at
        self._has_delimited_text = False
        self._most_in_a_row = 0

        in_columns = not isinstance(data.label_column, str)
        self.options = LabelSetOptions(
            label_column=self.columns,
            label_names=data.label_names,
            merge_numeric_labels=data.merge_numeric_labels,
            read_numpy_lists=data.read_numpy_lists,
            given_delimiter=data.label_delimiter,
            has_a_column_for_each_class=in_columns,
            flags_in_list=0 if in_columns else self._count_flags(first_rows, classes),
        )

    def encode(self, row: Row) -> Cells:
        present = set()
        for label, is_present in self.mentions(row):
            number = self.numbering.number(row, label, is_present)
            if is_present:
                present.add(number)
        if self.options.has_a_column_for_each_class or self.options.flags_in_list:
            self.numbering.declare_order_so_far()  # each row speaks of every class
        self._most_in_a_row = max(self._most_in_a_row, len(present))
        return {"label": sorted(present)}

    def summarize(self, empty_texts: int) -> LabelSetSummary:
        return LabelSetSummary(
            empty_texts, self.numbering.summary(), self._most_in_a_row, self._has_delimited_text
        )

    def mentions(self, row: Row) -> list[Mention]:
        if self.options.has_a_column_for_each_class:
            return [
                Mention(column, _as_flag(row, column, row.get(column, LABEL_COLUMN)))
                for column in self.columns
            ]

        values = self._listed(row)
        flags = self.options.flags_in_list
        if not flags:
            without_repeats = {str(value): value for value in values}
            return [Mention(value, is_present=True) for value in without_repeats.values()]

        column = self.numbering.column
        if len(values) != flags:
            raise UserError(
                f"{row.location} has {len(values)} values in {column!r}, where the rows before it "
                f"have a 0 or 1 for each of {flags} classes. Write all rows alike."
            )
        return [Mention(index, _as_flag(row, column, value)) for index, value in enumerate(values)]

    def _count_flags(self, rows: list[Row], classes: int) -> int:
        """Return the length of the rows' lists if they hold flags, and not numbers of classes."""
        if rows[0].column(self.numbering.column) in rows[0].class_names:
            return 0
        lists = [self._listed(row) for row in rows]
        length = classes or max(len(lists[0]), 2)
        for values in lists:
            if len(values) != length or not all(_could_be_flag(value) for value in values):
                return 0
        return length

    def _listed(self, row: Row) -> list[Any]:
        value = self.numbering.value(row)
        values = list_in(row, self.numbering.column, value, self._reads_numpy_lists)
        if values is not None:
            return values
        if isinstance(value, str):
            return self._split(value, row)
        return [] if is_missing(value) else [value]

    def _split(self, cell: str, row: Row) -> list[str]:
        text = _IN_BRACKETS.sub(r"\1", cell)
        self._has_delimited_text = True
        if self._given_delimiter:
            self._delimiters.add(self._given_delimiter.replace("\\t", "\t"))
        else:
            self._delimiters |= set(text) & _USUAL_DELIMITERS
        if len(self._delimiters) > 1:
            either = " or at ".join(repr(delimiter) for delimiter in sorted(self._delimiters))
            raise UserError(
                f"{row.location}: {self.numbering.column!r} could be split at {either}. "
                "Set data.label_delimiter."
            )
        delimiter = next(iter(self._delimiters), ",")
        return [part.strip() for part in text.split(delimiter) if part.strip()]


def _could_be_flag(value: Any) -> bool:
    """Tell whether a value lies from 0 to 1. One in between is then refused, with its row."""
    if str(value).lower() in _FLAGS:
        return True
    number = as_number(str(value))
    return number is not None and 0 <= number <= 1


def _as_flag(row: Row, column: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text in _FLAGS:
        return _FLAGS[text]
    number = as_number(text)
    if number not in (0, 1):
        raise UserError(
            f"{row.location} has {str(value)[:40]!r} in {column!r}. "
            "Write 1 for a class that applies, else 0."
        )
    return number == 1
