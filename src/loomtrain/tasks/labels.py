"""Class labels as files spell them, and the one mapping to ids that serves every split."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from loomtrain.data import Columns, Row
from loomtrain.data.token_cache import TokenCache
from loomtrain.errors import UserError, short_list

Classes = tuple[str, ...]
MOST_CLASSES = 2000
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")  # as a column of numbers with a gap in it is saved


class LabelReader:
    """Numbers labels as it meets them, and remembers where, so that the mapping can be chosen afterwards."""

    def __init__(self, column: str, class_names: list[str] | None) -> None:
        self.column, self.class_names = column, class_names
        self.numbers: dict[str, int] = {}
        self.first_seen: dict[str, str] = {}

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
        return self.numbers[name]

    def _name(self, row: Row, value: Any) -> str:
        if isinstance(value, list | dict):
            raise UserError(f"{row.where} has several values in {self.column!r}. Give each row one class.")
        if self.class_names and isinstance(value, int):
            value = self.class_names[value] if 0 <= value < len(self.class_names) else None
        name = "" if value is None or value != value else str(value).strip()
        if not name:
            raise UserError(f"{row.where} has an empty label in {self.column!r}. Fill it in or remove the row.")
        return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name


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


def class_id(label: str, classes: Classes) -> int | None:
    """By name; or by number, where no class is itself named by a number."""
    if label in classes:
        return classes.index(label)
    if label in numbered(len(classes)) and not any(name.isdigit() for name in classes):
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
            found = class_id(label, classes) if by_number or label in classes else None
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
