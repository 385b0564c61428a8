"""The labels of one source. They are cached under numbers of its own, before classes are chosen."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loomtrain.config.schema import Data
from loomtrain.data import Columns, Location, Row
from loomtrain.data.token_cache import TokenCache
from loomtrain.errors import UserError, short_list
from loomtrain.tasks.cells import LABEL_COLUMN, composed, is_missing, is_total, without_zeros
from loomtrain.tasks.labelled.classes import (
    Classes,
    LabelNames,
    class_id,
    fits_unnamed_head,
    is_unnamed,
    names_by_number,
)
from loomtrain.tasks.reading.options import Options

MOST_CLASSES = 2000


@dataclass(frozen=True)
class LabelSpelling(Options):
    """The settings that decide which name a label has."""

    label_names: LabelNames
    merge_numeric_labels: bool | None

    @classmethod
    def of(cls, data: Data) -> "LabelSpelling":
        return cls(data.label_names, data.merge_numeric_labels)


@dataclass
class SeenLabel:
    name: str
    first_seen: Location
    is_in_total: bool  # whether that first row calls itself a total
    is_string: bool  # in a format that tells strings from numbers, as a table does not
    count: int = 0


@dataclass(frozen=True)
class LabelSummary:
    """What is stored with a source's tokens, so that classes can be chosen without reading it."""

    column: str
    seen: list[SeenLabel]  # a label's place here is its number in the cache
    declared: list[str]  # the names in its files' ClassLabel features, in order

    @property
    def counts(self) -> list[int]:
        return [label.count for label in self.seen]


class LabelNumbering:
    """Numbers the labels of one column as it meets them, and remembers where it did."""

    def __init__(self, column: str, spelling: LabelSpelling) -> None:
        self.column = column
        self._merges_numbers = spelling.merge_numeric_labels
        self._given_names = names_by_number(spelling.label_names)
        self._names_by_text = {composed(name): name for name in self._given_names.values()}
        self._numbers: dict[str, int] = {}
        self._seen: list[SeenLabel] = []
        self._declared: dict[str, None] = {}  # an ordered set
        self._names_of_file: list[str] | None = None
        self._renames_file = False  # whether data.label_names replaces those names
        self.took_number_as_place = False  # among the named classes, in `name_among`

    def value(self, row: Row) -> Any:
        return row.get(self.column, LABEL_COLUMN)

    def number(self, row: Row, value: Any, is_present: bool = True) -> int:
        """Return a label's number, and count it unless the row only says that it lacks it."""
        name = self._name(row, value)
        if name not in self._numbers:
            self._add(name, row, is_string=isinstance(value, str) and row.columns_known)
        number = self._numbers[name]
        if is_present:
            self._seen[number].count += 1
        return number

    def name_among(self, classes: Classes, row: Row, value: Any) -> str:
        """Return a label as a model with those classes names it."""
        name = self._name(row, value)
        index = class_id(name, classes)
        declared = list(self._declared)
        if index is None and fits_unnamed_head(declared, classes):
            index = declared.index(name) if name in declared else None
        if index is None:
            raise UserError(f"The model has no class {name[:40]!r}.")
        if name == str(index) and name != classes[index] and not is_unnamed(classes):
            self.took_number_as_place = True
        return classes[index]

    def declare_order_so_far(self) -> None:
        """Take the order in which the labels came as the data's own, unless a file has one."""
        if not self._declared:
            self._declared = dict.fromkeys(self._numbers)

    def summary(self) -> LabelSummary:
        return LabelSummary(self.column, self._seen, list(self._declared))

    def _add(self, name: str, row: Row, is_string: bool) -> None:
        if len(self._seen) == MOST_CLASSES:
            raise UserError(
                f"{row.location}: the column {self.column!r} has more than {MOST_CLASSES:,} "
                "different labels, which is the limit. It is probably not the column of classes: "
                "set data.label_column."
            )
        self._numbers[name] = len(self._seen)
        self._seen.append(SeenLabel(name, row.location, is_total(row), is_string))

    def _name(self, row: Row, value: Any) -> str:
        if isinstance(value, list | dict):
            raise self._several_values(row, value)

        names_of_file = row.class_names.get(row.column(self.column) or "")
        if names_of_file:
            self._note_names_of_file(names_of_file)
            if not isinstance(value, int) or not 0 <= value < len(names_of_file):
                raise self._empty_label(row)
            if not self._renames_file:
                return names_of_file[value]

        name = "" if is_missing(value) else str(value).strip()
        if not name:
            raise self._empty_label(row)
        # Whether the zeros of a text count is known only from all labels: see spellings.py.
        if self._merges_numbers or isinstance(value, float):
            name = without_zeros(name)
        return self._renamed(name, row)

    def _note_names_of_file(self, names: list[str]) -> None:
        if names is self._names_of_file:
            return
        self._names_of_file = names
        self._declared |= dict.fromkeys(names)
        given = set(self._given_names.values())
        self._renames_file = bool(given) and not set(names) <= given

    def _renamed(self, name: str, row: Row) -> str:
        """Return the name that `data.label_names` has for a label, if that is set."""
        if not self._given_names:
            return name
        if name in self._given_names:
            return self._given_names[name]
        # A number is never taken as a name: with the names 1 to 5, the labels 0 to 4 would get
        # only four of them.
        if not name.isdecimal() and name in self._given_names.values():
            return name
        if not name.isdecimal() and composed(name) in self._names_by_text:
            return self._names_by_text[composed(name)]
        if self._merges_numbers is None and without_zeros(name) in self._given_names:
            return self._given_names[without_zeros(name)]
        raise UserError(
            f"{row.location} has the label {name[:40]!r}, but data.label_names names only "
            f"{short_list(self._given_names)}. A list starts at 0. For other labels write a "
            "mapping, such as {1: bad, 2: good}."
        )

    def _several_values(self, row: Row, value: Any) -> UserError:
        is_whole_cell = value is self.value(row)
        fix = "Flatten it."
        if isinstance(value, dict):
            fix = "Write the class's name or number in place of that object."
        elif is_whole_cell:
            fix = "Give each row one class, or use task=multi_label."
        return UserError(
            f"{row.location} has several values for one label in {self.column!r}. {fix}"
        )

    def _empty_label(self, row: Row) -> UserError:
        return UserError(
            f"{row.location} has an empty label in {self.column!r}. Fill it in or remove the row."
        )


@dataclass(frozen=True)
class LabelledRows:
    """A cache's rows, with the numbers in its column `label` turned into the run's class ids."""

    cache: TokenCache
    class_ids: np.ndarray  # by the cache's numbers

    @classmethod
    def of(
        cls, cache: TokenCache, labels: LabelSummary, classes: Classes, by_number: bool
    ) -> "LabelledRows":
        class_ids = []
        for label in labels.seen:
            index = class_id(label.name, classes, by_number)
            if index is None:
                raise UserError(
                    f"{label.first_seen} has the label {label.name!r}, which is not among the "
                    f"classes: {short_list(classes, 12)}. Correct it, or add that class to the "
                    "training data."
                )
            class_ids.append(index)
        return cls(cache, np.array(class_ids, int))

    def __len__(self) -> int:
        return len(self.cache)

    def __getitem__(self, index: int) -> Columns:
        row = self.cache[index]
        return row | {"label": self.class_ids[row["label"]]}
