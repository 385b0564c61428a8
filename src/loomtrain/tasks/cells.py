"""Finding a row's labels, and reading a cell as people's files write it."""

import ast
import json
import re
import unicodedata
from typing import Any

from loomtrain.data import Row
from loomtrain.errors import UserError

LABEL_COLUMN = "data.label_column"  # the setting that an error about a missing column names
NO_LABEL = -1  # in a column that is a ClassLabel of `datasets`, and in many test sets
WORDS_FOR_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-")

_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|\.\d+)(e[-+]?\d+)?", re.I)
_WHOLE_NUMBER = re.compile(r"(-?\d++)\.0++")  # as a column of numbers with a gap in it is saved
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.]*+|[Tt]rue|[Ff]alse""")
_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{_LIST_ITEM.pattern})[\s,]*+)*+[\])}}]")
_NUMPY_SCALAR = re.compile(rf"np\.(?:\w++\(({_LIST_ITEM.pattern})\)|(True|False)_)")
_GAP = r"\.\.\.|None|nan|null"
# It needs a real item too, since `[...]` may be a word.
_LIST_WITH_GAP = re.compile(
    rf"\[\s*+(?:(?:{_GAP})[\s,]*+)*+(?:(?:{_LIST_ITEM.pattern}|{_GAP})[\s,]*+)++]"
)
_WORDS_FOR_A_TOTAL = ("total", "totals", "grand total", "subtotal", "sum")


def label_columns(row: Row, setting: str | tuple[str, ...], *usual: str) -> tuple[str, ...]:
    """Return the columns that `data.label_column` names.

    Its default stands for `label`, `labels` or one of the `usual` names.
    """
    if not isinstance(setting, str):
        return setting
    names = ("label", "labels", *usual) if setting == "label" else (setting,)
    column = row.column(*names)
    if column:
        return (column,)
    for name in names:
        if name in row.values:  # the row has the column, and no value in it
            return (name,)
    return (setting,)


def label_column(row: Row, setting: str | tuple[str, ...], *usual: str) -> str:
    columns = label_columns(row, setting, *usual)
    if len(columns) != 1:
        raise UserError(
            "data.label_column lists several columns. "
            "Name one, or use task=multi_label or regression."
        )
    return columns[0]


def is_missing(value: Any) -> bool:
    """Tell whether a cell is null or NaN."""
    return value is None or value != value


def as_number(text: str) -> float | None:
    """Return the number that a text spells, with a decimal point or a decimal comma."""
    if not _NUMBER.fullmatch(text):
        return None
    return float(text.replace(",", "."))


def without_zeros(label: str) -> str:
    """Return 2 for 2.0, and any other label as it is."""
    whole_number = _WHOLE_NUMBER.fullmatch(label)
    return whole_number[1] if whole_number else label


def composed(label: str) -> str:
    """Return one text for both ways to write an accent: in its letter, or after it."""
    return unicodedata.normalize("NFC", label)


def as_list(value: Any) -> list[Any] | None:
    """Return a cell's list, also one that a table holds as text. Any other value gives None."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and _LIST.fullmatch(value.strip()):
        return _parse_list(value.strip())
    return None


def list_in(row: Row, column: str, value: Any, reads_numpy_lists: bool) -> list[Any] | None:
    """Return a cell's list as `as_list` does, and know what else a script may print for one.

    A list with a gap is refused. As a text, its quotes and brackets would become words or classes.
    """
    items = as_list(value)
    if items is not None or not isinstance(value, str) or not reads_numpy_lists:
        return items
    text = _NUMPY_SCALAR.sub(r"\1\2", value.strip())
    if text == "set()":
        return []
    items = as_list(text)
    if items is None and _LIST_WITH_GAP.fullmatch(text):
        raise UserError(
            f"{row.location} has a list in {column!r} with items missing. Numpy prints ... for "
            "most of a long list, and pandas turns words such as null into nan. Save the original "
            "data as JSONL or Parquet."
        )
    return items


def _parse_list(text: str) -> list[Any] | None:
    """Parse a list, tuple or set as JSON, Python or numpy write it. Numpy's has no commas."""
    if not text.startswith("["):
        text = f"[{text[1:-1]}]"
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        items = _LIST_ITEM.findall(text)
        return [ast.literal_eval(item) if item.endswith(("'", '"')) else item for item in items]
    except (ValueError, SyntaxError):
        return None


def is_total(row: Row) -> bool:
    """Tell whether a row calls itself a total, as a spreadsheet's row of sums does."""
    return any(
        isinstance(value, str) and value.strip(" :").casefold() in _WORDS_FOR_A_TOTAL
        for value in row.values.values()
    )
