"""Numbers as people's files write them: with a decimal point or comma, and marks for thousands.

A number such as 1,250 does not show which of the two its mark is. The others in its file may.
"""

import re
from collections.abc import Iterable

from loomtrain.tasks.cells import as_number

# The values of `data.decimal_mark`.
POINT = "point"
COMMA = "comma"
EITHER = "either"  # whichever mark a number has is its decimal mark
MARKS = {POINT: ".", COMMA: ","}

_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {  # by the decimal mark
    POINT: re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})++(\.\d*+)?"),
    COMMA: re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})++(,\d*+)?"),
}
# No decimal mark looks like these, so they can only separate thousands: 1 250,5 and 1'250.5.
_GAP = re.compile("[ '\u00a0\u202f\u2019]")
_WITH_GAPS = re.compile(rf"[-+]?[1-9]\d{{0,2}}({_GAP.pattern}\d{{3}})++([.,]\d*+)?")


def plain_text_of(cell: object) -> str:
    """Return a cell's text, without what typesetting adds to a number."""
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    return _GAP.sub("", text) if _WITH_GAPS.fullmatch(text) else text


def is_ambiguous(text: str) -> bool:
    return _AMBIGUOUS.fullmatch(text) is not None


def number_with(text: str, decimal_mark: str) -> float | None:
    """Return the number that a text spells if that is its decimal mark, or else None."""
    thousands_mark = MARKS[COMMA if decimal_mark == POINT else POINT]
    if _GROUPED[decimal_mark].fullmatch(text):
        return as_number(text.replace(thousands_mark, ""))
    return None if thousands_mark in text else as_number(text)


def mark_shown_by(text: str) -> str | None:
    """Return the decimal mark with which alone a text is a number."""
    marks = [mark for mark in MARKS if number_with(text, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def marks_shown_by(texts: Iterable[str]) -> set[str]:
    return {mark for mark in map(mark_shown_by, texts) if mark}
