"""A row of the user's data.

Values are taken as written: `datasets` would turn the texts NA and 007 into a missing value and
a number.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loomtrain.data.location import Location
from loomtrain.errors import UserError, short_list

LONGEST_ROW = 1 << 24  # characters
UNNAMED = "Unnamed: "  # and its place, from 0, is what pandas too calls a column without a name


@dataclass(frozen=True)
class Row:
    location: Location
    values: dict[str, Any]  # by column, as JSON would hold them
    is_line: bool = False  # of a plain text file, which continues in the next row
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # of ClassLabel columns
    columns_known: bool = False  # its format names the columns, so a header cannot be missing

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing but nulls and white space."""
        values = [value for value in self.values.values() if value is not None]
        return all(isinstance(value, str) and not value.strip() for value in values)

    def column(self, *names: str) -> str | None:
        """Return the first of these columns in which the row has a value, as the row spells it.

        A table has null where JSON leaves a key out, so the two count as the same.
        """
        for name in names:
            column = self._spelling_of(name)
            if column and self.values[column] is not None:
                return column
        return None

    def has_column(self, name: str) -> bool:
        """Return whether the row has that column, even if without a value."""
        return self._spelling_of(name) is not None

    def get(self, name: str, key: str) -> Any:
        """Return the value in a column. `key` is the setting that names the column."""
        column = self._spelling_of(name)
        if not column:
            raise self._missing_column(name, key)
        return self.values[column]

    def text(self, name: str, key: str) -> str:
        """Return the string or the number in a column, as a string."""
        value = self.get(name, key)
        if not _is_text_or_number(value):
            shown = json.dumps(value, default=str)[:40]
            raise UserError(f"{self.location} has {shown} as its {name!r}. Give it a string.")
        text = str(value)
        if len(text) > LONGEST_ROW:
            raise too_long(self.location)
        if has_lone_surrogate(text):
            raise UserError(
                f"{self.location} has half of a surrogate pair in its {name!r}. "
                "Remove that \\u escape."
            )
        return text

    def _spelling_of(self, name: str) -> str | None:
        """Find a column by its exact name, or else in another letter case."""
        if name in self.values:
            return name
        alike = [column for column in self.values if same_name(column, name)]
        if len(alike) > 1:
            raise UserError(
                f"{self.location} has the columns {short_list(alike)}. Name one of them exactly."
            )
        return alike[0] if alike else None

    def _missing_column(self, name: str, key: str) -> UserError:
        if self.is_line:
            fix = "Name its columns: data.column_names."
            if self.values["text"].lstrip().startswith("{"):
                fix = "If it is JSON, rename it to .jsonl."
            return UserError(f"{self.location} is plain text with no column {name!r}. {fix}")

        fix = f"Set {key}." if key.endswith("_column") else "Add that column."
        if not self.columns_known:
            fix += " If the file has no header, set data.column_names."
            fix += " If it has a title above the header, remove that."
        present = short_list(repr(column[:40]) for column in self.values)
        return UserError(f"{self.location} has no column {name!r}, only {present}. {fix}")


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def too_long(location: Location) -> UserError:
    return UserError(
        f"{location} is longer than the limit of {LONGEST_ROW:,} characters a row. Split it."
    )


def has_lone_surrogate(text: str) -> bool:
    """Return whether a text has what JSON's escapes can spell, but no tokenizer can take."""
    if text.isascii():
        return False
    return text.encode(errors="replace").decode() != text


def decoded(value: Any) -> Any:
    """Return the list or object that a string spells in JSON, and any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value


def _is_text_or_number(value: object) -> bool:
    if type(value) is float:
        return not math.isnan(value)
    return type(value) in (str, int)  # which a bool is not
