"""Rows from text, JSON and Arrow files, each with its location for error messages.

Values are taken as written: `datasets` would turn the texts NA and 007 into a missing value and a number.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loomtrain.errors import UserError, short_list
from loomtrain.utils.lazy import LazyModule

pyarrow, parquet = LazyModule("pyarrow"), LazyModule("pyarrow.parquet")

LONGEST_ROW = 1 << 24  # characters
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]
    is_line: bool = False  # of a plain text file, which continues in the next row

    def column(self, *names: str) -> str | None:
        """The first of these columns that the row has, in whatever letter case."""
        for name in names:
            alike = [name] if name in self.values else [key for key in self.values if same_name(key, name)]
            if len(alike) > 1:
                raise UserError(f"{self.where} has the columns {short_list(alike)}. Name one of them exactly.")
            if alike:
                return alike[0]
        return None

    def get(self, name: str, key: str) -> Any:
        """The value in a column; `key` is the setting that names the column."""
        if column := self.column(name):
            return self.values[column]
        if self.is_line:
            raise UserError(f"{self.where} is plain text with no column {name!r}. Name its columns: data.column_names.")
        raise UserError(
            f"{self.where} has no column {name!r}, only {short_list(repr(name[:40]) for name in self.values)}. "
            f"Set {key}, or data.column_names if the file has no header."
        )

    def text(self, name: str, key: str) -> str:
        value = self.get(name, key)
        if type(value) not in (str, int, float):
            raise UserError(
                f"{self.where} has {json.dumps(value, default=str)[:40]} as its {name!r}. Give it a string."
            )
        text = str(value)
        if len(text) > LONGEST_ROW:
            raise too_long(self.where)
        if not text.isascii() and text.encode(errors="replace").decode() != text:
            raise UserError(f"{self.where} has half of a surrogate pair in its {name!r}. Remove that \\u escape.")
        return text


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {LONGEST_ROW:,} characters a row. Split it.")


def lines(path: Path, limit: int = LONGEST_ROW) -> Iterator[str]:
    """Whatever ended a line, it ends in \\n here."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(f"{path}, line {number}")
                yield line
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def read_text(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines(path), 1):
        yield Row(f"{path}, line {number}", {"text": line}, is_line=True)


def read_json(path: Path) -> Iterator[Row]:
    """A list of objects, or an object a line. Users give either form either suffix."""
    with path.open("rb") as file:
        is_list = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    if is_list:
        for number, record in enumerate(_parse("".join(lines(path, path.stat().st_size)), path, 1), 1):
            yield _record(f"{path}, row {number}", record)
    else:
        for number, line in enumerate(lines(path), 1):
            if line.strip():
                yield _record(f"{path}, line {number}", _parse(line.rstrip(), path, number))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        fix = "Write one object on each line, or one list of objects."
        raise UserError(f"{path}, line {line} is not JSON ({reason}). {fix}") from error


def _record(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise UserError(f'{where} is not a JSON object. Write each row as {{"text": ...}}.')
    return Row(where, record)


def read_tables(name: str, tables: Iterable[Any]) -> Iterator[Row]:
    records = (record for table in tables for record in table.to_pylist())
    for number, record in enumerate(records, 1):
        yield Row(f"{name}, row {number}", record)


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        yield from read_tables(str(path), parquet.ParquetFile(path).iter_batches(ROWS_AT_ONCE))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Write it again.") from error


def parquet_class_names(path: Path, column: str) -> list[str] | None:
    """`datasets` keeps a ClassLabel's names in the file's metadata."""
    metadata = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
