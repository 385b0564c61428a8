"""The file of predictions. It appears whole or not at all, and replaces nothing."""

import csv
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from loomtrain.errors import RunError, UserError
from loomtrain.run.records import finite

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
_FORMULA = re.compile(r"[\t\r]|\s*+[-+=@\uff0d\uff0b\uff1d\uff20]")  # also in full width
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?")


def require_new_file(out: Path) -> None:
    if out.suffix.lower() not in _DELIMITERS:
        raise UserError(f"--out {out} has no known format. End it in {', '.join(_DELIMITERS)}.")
    if os.path.lexists(out):
        raise UserError(f"{out} exists. Name a new file, or remove that one.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Name another file.") from error


def is_table(out: Path) -> bool:
    return _DELIMITERS.get(out.suffix.lower()) is not None


def write_rows(out: Path, rows: Iterable[dict[str, Any]]) -> Path:
    """Write the rows, and return the file: `out`, or one beside it if that has been taken since."""
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        with draft.open("w", **_TEXT) as file:
            delimiter = _DELIMITERS[out.suffix.lower()]
            if delimiter:
                _write_table(file, delimiter, rows, scratch=out.parent)
            else:
                file.writelines(map(_json_line, rows))
        return draft.replace(_reserve_name(out))
    except OSError as error:
        raise RunError(f"{out} could not be written: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def _json_line(row: dict[str, Any]) -> str:
    return json.dumps(finite(row), ensure_ascii=False, default=str) + "\n"


def _reserve_name(out: Path) -> Path:
    """Create an empty file with the first free name of OUT, OUT-2, OUT-3 and so on."""
    path = out
    number = 1
    while True:
        try:
            path.open("x").close()
            return path
        except FileExistsError:
            number += 1
            path = out.with_stem(f"{out.stem}-{number}")


def _write_table(
    file: TextIO, delimiter: str, rows: Iterable[dict[str, Any]], scratch: Path
) -> None:
    # The header must wait for the last row, which may have a column of its own.
    with tempfile.TemporaryFile("w+", dir=scratch, **_TEXT) as waiting:
        columns: dict[str, None] = {}  # a set that keeps its order
        for row in rows:
            columns.update(dict.fromkeys(row))
            waiting.write(_json_line(row))
        waiting.seek(0)

        # Every text is quoted, or a spreadsheet that splits at semicolons could find formulas.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([_cell(column) for column in columns])
        for line in waiting:
            row = json.loads(line)
            writer.writerow([_cell(row.get(column)) for column in columns])


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"  # the apostrophe keeps a spreadsheet from running it as a formula
    return value
