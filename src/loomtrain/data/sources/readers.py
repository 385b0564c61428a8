"""Opening users' files, and the rows of plain text and of JSON."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from loomtrain.data.diagnostics import Diagnostics, Finding
from loomtrain.data.location import Location
from loomtrain.data.sources.row import LONGEST_ROW, Row, too_long
from loomtrain.errors import UserError

JSON_AS_TEXT = Finding(
    "json-read-as-text",
    "{row} is JSON, but is read as plain text. To read its columns, rename it to .jsonl.",
)

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_BYTE_ORDER_MARK_AND_SPACES = b"\xef\xbb\xbf \t\r\n"
_CHARACTERS_SHOWN = 20  # of what is not JSON


def suffix_of(path: Path) -> str:
    """Return the suffix of the content: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        return Path(path.stem).suffix.lower()
    return path.suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open the file's bytes, decompressed. An error in reading them becomes a message."""
    try:
        with path.open("rb") as file:
            yield _decompressed(file, path.suffix.lower())
    except UnicodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from error
    except OSError as error:
        raise _unreadable(path, error.strerror or str(error)) from error
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise _unreadable(path, str(error)) from error


def _decompressed(file: BinaryIO, suffix: str) -> Any:
    if suffix == ".gz":
        return gzip.GzipFile(fileobj=file, mode="rb")
    if suffix == ".bz2":
        return bz2.BZ2File(file)
    if suffix == ".xz":
        return lzma.LZMAFile(file)
    if suffix in (".zst", ".zstd"):
        import pyarrow  # unlike fsspec's reader, it notices that a file is truncated

        return io.BufferedReader(pyarrow.input_stream(file, "zstd"))
    return file


def _unreadable(path: Path, reason: str) -> UserError:
    return UserError(f"{path} cannot be read: {reason}. Check that it is whole, and readable.")


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yield a file's lines. Each ends in \\n, unless `newline` says otherwise, as for `open`."""
    with opened(path) as raw:
        file = io.TextIOWrapper(raw, "utf-8-sig", newline=newline)
        number = 1
        while line := file.readline(LONGEST_ROW + 1):
            if len(line) > LONGEST_ROW:
                raise too_long(Location(str(path), number))
            if number == 1 and "\0" in line[:4]:  # UTF-16 of plain letters also decodes as UTF-8
                raise UnicodeError
            yield line
            number += 1


def filled_lines(path: Path) -> Iterator[str]:
    return (line for line in lines(path) if line.strip())


def start_of(path: Path) -> bytes:
    """Return the first bytes that say something."""
    with opened(path) as file:
        return file.read(4096).lstrip(_BYTE_ORDER_MARK_AND_SPACES)


def holds_json(path: Path) -> bool:
    """Return whether the file's first line is a JSON object with something in it."""
    if not start_of(path).startswith(b"{"):
        return False
    try:
        return bool(json.loads(next(filled_lines(path))))
    except (ValueError, RecursionError):
        return False


def read_text(path: Path, diagnostics: Diagnostics) -> Iterator[Row]:
    """Yield each line as a row with the one column `text`."""
    name = str(path)
    if holds_json(path):
        diagnostics.report(JSON_AS_TEXT, Location(name, 1))
    for number, line in enumerate(lines(path), 1):
        yield Row(Location(name, number), {"text": line}, is_line=True)


def read_json(path: Path) -> Iterator[Row]:
    """Read a list of objects, or an object on each line. Users give either form either suffix."""
    name = str(path)
    if start_of(path).startswith(b"["):
        with opened(path) as file:
            records = _parse(file.read().decode("utf-8-sig"), Location(name, 1))
        for number, record in enumerate(records, 1):
            yield _row_of(record, Location(name, number, "row"))
        return

    for number, line in enumerate(lines(path), 1):
        if line.strip():
            location = Location(name, number)
            yield _row_of(_parse(line.rstrip(), location), location)


def _parse(text: str, start: Location) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        location = Location(start.path, start.line + error.lineno - 1)
        raise _not_json(location, _reason_for(error)) from error
    except (ValueError, RecursionError) as error:  # a huge number, or too deep a nesting
        raise _not_json(start, str(error)) from error


def _reason_for(error: json.JSONDecodeError) -> str:
    """Name what people add to JSON by hand. The parser says only what it expected there."""
    rest = error.doc[error.pos : error.pos + _CHARACTERS_SHOWN]
    if rest.startswith(("//", "/*", "#")):
        return "it has a comment"
    if rest.startswith("```"):
        return "it has Markdown's ``` around the data"
    if rest.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"it has a comma before {rest[0]}"
    if rest.startswith("'"):
        return "it has single quotes, as Python prints them"
    shown, _, _ = rest.partition("\n")
    return f"{error.msg.removesuffix(' at')} at {shown!r}" if shown else error.msg


def _not_json(location: Location, reason: str) -> UserError:
    return UserError(
        f"{location} is not JSON ({reason}). Write one object on each line, or one list of objects."
    )


def _row_of(record: object, location: Location) -> Row:
    if not isinstance(record, dict):
        raise UserError(f'{location} is not a JSON object. Write each row as {{"text": ...}}.')
    return Row(location, record, columns_known=True)
