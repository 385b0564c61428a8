"""Class labels as files spell them, and the one mapping to ids that serves every split."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from loomtrain.data import Columns, Row
from loomtrain.data.sources.readers import same_name
from loomtrain.data.token_cache import TokenCache
from loomtrain.errors import UserError, short_list

Classes = tuple[str, ...]
MOST_CLASSES = 2000
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")  # as a column of numbers with a gap in it is saved
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-")
_TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_RARE = 20  # a class with one row is doubted where half of the rows are in classes with this many


class LabelReader:
    """Numbers labels as it meets them, and remembers where, so that the mapping can be chosen afterwards."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.numbers: dict[str, int] = {}
        self.first_seen: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.declared: dict[str, None] = {}  # the names of every file's ClassLabel, in order
        self.totals: set[str] = set()  # labels that were first seen in a row that calls itself a total
        self.corrected = False  # version 0.1 took the first file's names for all, and matched 2.0 as the index 2
        self._names: list[str] | None = None

    def number(self, row: Row) -> int:
        name = self._name(row, row.get(self.column, "data.label_column"))
        if name not in self.numbers:
            if len(self.numbers) == MOST_CLASSES:
                raise UserError(
                    f"{row.where}: the column {self.column!r} has more than {MOST_CLASSES:,} different labels, which "
                    "is the limit. It is probably not the column of classes: set data.label_column."
                )
            self.numbers[name] = len(self.numbers)
            self.first_seen[name] = row.where
            if any(str(value).strip(" :").casefold() in _TOTALS for value in row.values.values()):
                self.totals.add(name)
        self.counts[name] += 1
        return self.numbers[name]

    def _name(self, row: Row, value: Any) -> str:
        if isinstance(value, list | dict):
            raise UserError(f"{row.where} has several values in {self.column!r}. Give each row one class.")
        if names := row.class_names.get(row.column(self.column) or ""):
            if names is not self._names:
                self.corrected |= self._names not in (None, names) or any(map(_WHOLE_NUMBER.fullmatch, names))
                self._names, self.declared = names, self.declared | dict.fromkeys(names)
            if isinstance(value, int) and 0 <= value < len(names):
                return names[value]
            value = None  # -1 marks a row that has no label
        name = "" if value is None or value != value else str(value).strip()
        if not name:
            raise UserError(f"{row.where} has an empty label in {self.column!r}. Fill it in or remove the row.")
        return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name

    def doubts(self) -> dict[str, str]:
        """For each label that is probably no class, a warning that names its first row."""
        numbers = {name: value for name in self.counts if (value := _value(name)) is not None}
        rows, in_numbers = self.counts.total(), sum(self.counts[name] for name in numbers)
        in_large = sum(count for count in self.counts.values() if count >= _RARE)
        doubts = {}
        for name, count in self.counts.items():
            reasons = {
                "is the column's own name": same_name(name, self.column),
                "usually marks a missing value": name.casefold() in _MISSING,
                "is in a row of totals": name in self.totals and count == 1,
                "is no number, unlike most others": name not in numbers and 2 * in_numbers > rows,
                "looks like a measurement, and classes have no order": 2 * numbers.get(name, 0) % 1 != 0,
                "is in no other row": count == 1 and 2 * in_large > rows,
            }
            if name not in self.declared and (reason := next(filter(reasons.get, reasons), None)):
                doubts[name] = f"{self.first_seen[name]} has the label {name[:40]!r}, which {reason}."
        return doubts


def _value(label: str) -> float | None:
    return float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def meaning(label: str) -> str | float:
    """The same for `Pos` and `pos.`, or for `2.5` and `2.50`."""
    plain = unicodedata.normalize("NFKC", label).strip().rstrip(".").casefold()
    return plain if (value := _value(plain)) is None else value


def choose_classes(seen: list[str], declared: list[str] | None, models: Classes, count: int | None) -> Classes:
    """A fine-tuned model keeps its own order; else the data's declared order holds; else the sorted one."""
    fits = all(class_id(name, models) is not None for name in seen) and count in (None, len(models))
    # Numbers fit any head that is large enough, so they must fill it.
    if fits and (set(seen) <= set(models) or len(seen) == len(models) or count):
        return models
    if declared:
        return tuple(declared)
    if count and all(class_id(name, numbered(count)) is not None for name in seen):
        return numbered(count)
    return tuple(sorted(seen, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in seen) else sorted(seen))


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def class_id(label: str, classes: Classes, by_number: bool = True) -> int | None:
    """By name, in which 2 is 2.0; or by number, where no class is itself named by a number."""
    if label in classes:
        return classes.index(label)
    values, value = [_value(name.strip()) for name in classes], _value(label)
    if value is not None and values.count(value) == 1:
        return values.index(value)
    if by_number and label in numbered(len(classes)) and set(values) == {None}:
        return int(label)
    return None


@dataclass(frozen=True)
class Labelled:
    """A token cache's rows, with its own numbers for the labels turned into the run's class ids."""

    cache: TokenCache
    ids: np.ndarray

    @classmethod
    def of(cls, cache: TokenCache, classes: Classes, by_number: bool) -> "Labelled":
        ids = []
        for label, where in cache.metadata["first_seen"]:
            found = class_id(label, classes, by_number)
            if found is None:
                raise UserError(
                    f"{where} has the label {label!r}, which is not among the classes: {short_list(classes, 12)}. "
                    "Correct it, or add that class to the training data."
                )
            ids.append(found)
        return cls(cache, np.array(ids))

    def __len__(self) -> int:
        return len(self.cache)

    def __getitem__(self, index: int) -> Columns:
        row = self.cache[index]
        return row | {"label": self.ids[row["label"]]}
