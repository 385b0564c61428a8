"""Which reader a file gets."""

from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources import csv, readers
from loomtrain.data.sources.row import Row
from loomtrain.errors import UserError


class Format(Enum):
    TEXT = auto()
    TABLE = auto()  # CSV and its kin
    JSON = auto()
    PARQUET = auto()
    ARROW = auto()


_STRUCTURED = {
    ".json": Format.JSON,
    ".jsonl": Format.JSON,
    ".ndjson": Format.JSON,
    ".parquet": Format.PARQUET,
    ".arrow": Format.ARROW,
}
_PROSE_SUFFIXES = (".txt", ".text", ".raw", ".md", ".rst", ".tokens", ".dev")
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes", ".testa", ".testb")
_SILENT_SUFFIXES = ("", ".train", ".valid", ".test")


def is_table(file: Path, dialect: csv.Dialect) -> bool:
    """Return whether the file's name says that it is a table, or the user has described one."""
    suffix = readers.suffix_of(file)
    if suffix in csv.SUFFIXES:
        return True
    is_described = bool(dialect.columns or dialect.delimiter)
    return is_described and suffix not in _STRUCTURED


def is_supported(file: Path, dialect: csv.Dialect) -> bool:
    suffix = readers.suffix_of(file)
    if suffix in (*_STRUCTURED, *_PROSE_SUFFIXES, *CONLL_SUFFIXES):
        return True
    return _is_silent(suffix) or is_table(file, dialect)


def format_of(file: Path, dialect: csv.Dialect) -> Format:
    """Tell a file's format by its name. Only where that says nothing does the content decide."""
    if not is_supported(file, dialect):
        raise UserError(
            f"{file} has an unsupported file type. Save it as .txt, .csv, .jsonl or .parquet."
        )
    if is_table(file, dialect):
        return Format.TABLE

    suffix = readers.suffix_of(file)
    if not _is_silent(suffix):
        return _STRUCTURED.get(suffix, Format.TEXT)
    if readers.holds_json(file):
        return Format.JSON
    if readers.start_of(file).startswith(b"PAR1"):
        return Format.PARQUET
    return Format.TEXT


def read_file(
    file: Path, dialect: csv.Dialect, diagnostics: Diagnostics, keeps_empty_rows: bool
) -> Iterator[Row]:
    file_format = format_of(file, dialect)
    if file_format is Format.TEXT:
        return readers.read_text(file, diagnostics)
    if file_format is Format.TABLE:
        return csv.read_delimited(file, dialect, diagnostics, keeps_empty_rows)
    if file_format is Format.JSON:
        return readers.read_json(file)

    from loomtrain.data.sources import arrow  # pyarrow is slow to load

    if file_format is Format.PARQUET:
        return arrow.read_parquet(file)
    return arrow.read_arrow(file)


def _is_silent(suffix: str) -> bool:
    """Return whether a suffix says nothing of the format, as in `part-00000` or `wiki.001`."""
    return suffix in _SILENT_SUFFIXES or suffix.removeprefix(".").isdigit()
