"""CSV, TSV and their kin, as spreadsheets and scripts write them."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, dropwhile, islice
from pathlib import Path

from loomtrain.data.diagnostics import Diagnostics, Finding
from loomtrain.data.location import Location
from loomtrain.data.sources.readers import lines, suffix_of
from loomtrain.data.sources.row import LONGEST_ROW, UNNAMED, Row, same_name, too_long
from loomtrain.errors import UserError

SUFFIXES = (".csv", ".tsv")

REPEATED_HEADER = Finding(
    "repeated-header", "{row} repeats the header, and is read as data. Remove it."
)

_DELIMITERS = (",", ";", "\t", "|")
_ROWS_TO_JUDGE = 50  # of a file without a header
_MOST_TITLE_LINES = 5
_QUOTE_FIX = "Close or double the quote, or set data.quoting=false if quotes are part of the texts."


@dataclass(frozen=True)
class Dialect:
    """What the user said of the file. The rest is found from its first rows."""

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: bool | None = None


@dataclass(frozen=True)
class _Syntax:
    """One way to split a file into fields."""

    delimiter: str
    quoting: bool
    skips_spaces: bool  # at the start of a field


@dataclass(frozen=True)
class _Record:
    location: Location  # of its first line
    fields: list[str]


@dataclass(frozen=True)
class _Header:
    titles: tuple[str, ...]  # as the file or the user gives them. Some may be empty.
    line: int  # that it stands on, or 0 if the file has none
    width: int  # with the empty fields that a spreadsheet adds at the right


def read_delimited(
    path: Path, dialect: Dialect, diagnostics: Diagnostics, keeps_empty_rows: bool = False
) -> Iterator[Row]:
    syntax = _find_syntax(path, dialect)
    header = _find_header(path, syntax, dialect.columns)
    if header is None:
        return
    columns = _column_names(header.titles)
    records = dropwhile(lambda record: record.location.line <= header.line, _records(path, syntax))

    filled_rows = 0
    for record in _rows_among(records, len(columns)):
        if _is_blank(record.fields):
            if keeps_empty_rows:
                yield Row(record.location, dict.fromkeys(columns, ""))
            continue

        filled_rows += 1
        header_may_be_title = not dialect.columns and _may_follow_title(filled_rows, columns)
        _check_width(record, header, syntax, header_may_be_title)
        if _is_header(record, header.titles):
            diagnostics.report(REPEATED_HEADER, record.location)
        yield Row(record.location, dict(zip(columns, record.fields, strict=False)))


def _find_header(path: Path, syntax: _Syntax, named: tuple[str, ...] | None) -> _Header | None:
    first = next(_filled_records(path, syntax), None)
    if first is None:
        return None
    if named:
        # The user named the columns, but the file may have a header after all.
        line = first.location.line if _is_header(first, named) else 0
        return _Header(named, line, len(named))

    titles = [field.strip() for field in first.fields]
    while not titles[-1]:
        titles.pop()
    for title, times in Counter(titles).items():
        if title and times > 1:
            raise UserError(
                f"{first.location} names the column {title!r} twice. Rename one of them."
            )
    return _Header(tuple(titles), first.location.line, len(first.fields))


def _column_names(titles: tuple[str, ...]) -> tuple[str, ...]:
    """Give each column without a title a name that no other has."""
    taken = set(titles)
    free_names = (f"{UNNAMED}{number}" for number in count(len(titles)))
    names = []
    for place, title in enumerate(titles):
        name = title or f"{UNNAMED}{place}"
        while not title and name in taken:  # pandas has read and written the file before
            name = next(free_names)
        names.append(name)
    return tuple(names)


def _rows_among(records: Iterable[_Record], width: int) -> Iterator[_Record]:
    """Leave out the blank lines that are no rows.

    In a table of one column, a blank line is how a spreadsheet saves an empty cell. After the last
    row, or among several columns, it is only a gap.
    """
    gap: _Record | None = None  # the first of the blank lines since the last row
    for record in records:
        if not record.fields:
            gap = gap or record
            continue
        if gap and width == 1:
            for line in range(gap.location.line, record.location.line):
                yield _Record(replace(gap.location, line=line), [""])
        gap = None
        if len(record.fields) >= width or not _is_blank(record.fields):
            yield record


def _is_header(record: _Record, titles: tuple[str, ...]) -> bool:
    return len(record.fields) >= len(titles) and all(map(same_name, record.fields, titles))


def _may_follow_title(index: int, columns: tuple[str, ...]) -> bool:
    """Return whether a record may be the real header, and `columns` only a title above it."""
    if len(columns) == 1:  # a title may have further lines, such as a date
        return index <= _MOST_TITLE_LINES
    return index == 1


def _check_width(
    record: _Record, header: _Header, syntax: _Syntax, header_may_be_title: bool
) -> None:
    columns = header.titles
    width = len(record.fields)
    if width < len(columns):
        raise UserError(
            f"{record.location} has {width} of the {len(columns)} fields. "
            "Complete or remove the row."
        )
    if _is_blank(record.fields[len(columns) :]):  # spreadsheets add empty fields at the right
        return

    fix = f"Quote a text that holds {syntax.delimiter!r}"
    fix += "." if syntax.quoting else ", and set data.quoting=true."
    if width <= header.width and len(columns) > 1:
        fix += f" If the last fields are columns of their own, name them in line {header.line}."
    if header_may_be_title:
        title = columns[0][:40]
        fix += f" If {title!r} is a title and not the header, remove all above the header."
    raise UserError(f"{record.location} has {width} fields for {len(columns)} columns. {fix}")


def _is_blank(fields: list[str]) -> bool:
    return not any(field.strip() for field in fields)


def _filled_records(path: Path, syntax: _Syntax) -> Iterator[_Record]:
    return (record for record in _records(path, syntax) if not _is_blank(record.fields))


def _records(path: Path, syntax: _Syntax) -> Iterator[_Record]:
    """Yield the file's records. That of an empty line has no fields."""
    raw_lines: list[str] = []  # of the record being read

    def remembered_lines() -> Iterator[str]:
        for line in lines(path, newline=""):
            raw_lines.append(line)
            yield line

    csv.field_size_limit(LONGEST_ROW)
    reader = csv.reader(
        remembered_lines(),
        delimiter=syntax.delimiter,
        quoting=csv.QUOTE_MINIMAL if syntax.quoting else csv.QUOTE_NONE,
        skipinitialspace=syntax.skips_spaces,
        strict=True,
    )
    excel_hint = f"sep={syntax.delimiter}"
    location = Location(str(path), 1)
    try:
        for fields in reader:
            if syntax.delimiter == "\t" and _swallows_rows(fields, raw_lines):
                raise UserError(
                    f"{location} opens a quote that swallows the {len(raw_lines) - 1} rows after "
                    f"it. {_QUOTE_FIX}"
                )
            is_excel_hint = reader.line_num == 1 and raw_lines[0].strip("\r\n") == excel_hint
            if not is_excel_hint:
                yield _Record(location, fields)
            location = Location(location.path, reader.line_num + 1)
            raw_lines.clear()
    except csv.Error as error:
        if "limit" in str(error):  # the module has one class for all of its errors
            raise too_long(location) from error
        raise UserError(f"{location} has a stray quote. {_QUOTE_FIX}") from error


def _swallows_rows(fields: list[str], raw_lines: list[str]) -> bool:
    """Return whether a record spans several lines of which each would be a whole row of a TSV."""
    tabs = len(fields) - 1
    if len(raw_lines) == 1 or tabs <= 0:
        return False
    return all(line.count("\t") == tabs for line in raw_lines)


def _find_syntax(path: Path, dialect: Dialect) -> _Syntax:
    quoting = dialect.quoting
    if quoting is None:
        quoting = suffix_of(path) in SUFFIXES
    delimiter = dialect.delimiter or _find_delimiter(path, dialect.columns, quoting)
    delimiter = delimiter.replace("\\t", "\t")
    return _Syntax(delimiter, quoting, _is_spaced_out(path, delimiter, dialect.columns))


def _first_records(
    path: Path, syntax: _Syntax, columns: tuple[str, ...] | None
) -> Iterator[_Record]:
    """Yield what a file's syntax is judged by: its header, or without one its first rows."""
    return islice(_filled_records(path, syntax), _ROWS_TO_JUDGE if columns else 1)


def _is_spaced_out(path: Path, delimiter: str, columns: tuple[str, ...] | None) -> bool:
    """Return whether the file is typed as `text, label`.

    Otherwise a space at the start of a field is part of its value.
    """
    as_typed = _Syntax(delimiter, quoting=False, skips_spaces=False)
    later_fields = []
    for record in _first_records(path, as_typed, columns):
        later_fields += [field for field in record.fields[1:] if field]
    if delimiter in (" ", "\t") or not later_fields:
        return False
    return all(field.startswith(" ") for field in later_fields)


def _find_delimiter(path: Path, columns: tuple[str, ...] | None, quoting: bool) -> str:
    scores = {delimiter: _score(path, delimiter, columns, quoting) for delimiter in _DELIMITERS}
    best_score = max(scores.values())
    best = [delimiter for delimiter, score in scores.items() if score == best_score]
    if len(best) == 1:
        return best[0]

    has_one_column = columns is not None and len(columns) == 1
    if best_score <= 0 or has_one_column:
        return "\t" if suffix_of(path) == ".tsv" else ","
    choices = " or at ".join(repr(delimiter) for delimiter in best)
    raise UserError(f"The columns of {path} could be split at {choices}. Set data.delimiter.")


def _score(path: Path, delimiter: str, columns: tuple[str, ...] | None, quoting: bool) -> int:
    """Count how often a delimiter splits the header, or the rows that it gives the right width."""
    syntax = _Syntax(delimiter, quoting, skips_spaces=True)
    widths = []
    with suppress(UserError):  # the wrong delimiter; or a broken row, which reading will report
        for record in _first_records(path, syntax, columns):
            widths.append(len(record.fields))
    if columns:
        return widths.count(len(columns))
    header_width = widths[0] if widths else 0
    return header_width - 1
