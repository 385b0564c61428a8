"""The token cache: a source's encoded rows on disk, memory-mapped.

Each column is two files. NAME.bin has the values of all rows end to end, and NAME.idx has where
each row ends among them, as int64, after a leading 0. manifest.json has everything else.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.memory_map import map_file
from loomtrain.data.records import Record, from_json, read_record, write_record
from loomtrain.data.sampler import Shuffle

Columns = dict[str, np.ndarray]  # one row, by the names of its columns

DOCUMENT_ENDS = "document_ends"  # a column of positions in a stream of tokens

_USUAL_DTYPE: np.dtype = np.dtype("<i4")
_DTYPES: dict[str, np.dtype] = {"values": np.dtype("<f4"), DOCUMENT_ENDS: np.dtype("<i8")}
_INDEX_DTYPE = np.dtype("<i8")
# Checkpoints store the digest, so what goes into it must never change. Types are left out
# because a file may or may not spell them out as zeros.
_NOT_IN_DIGEST = ("types", DOCUMENT_ENDS)
_MANIFEST = "manifest.json"
_VALUES_AT_ONCE = 1 << 22


class Rows(Protocol):
    """Examples that can be looked up by number: a token cache, or a view of one."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Columns: ...


@dataclass
class Tally:
    """What an encoder counts while it reads a source. It is stored once the last row is written."""

    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    examples: int = 0  # need be counted only where a stored row is not one example
    truncated: int = 0
    divided: int = 0  # examples that became several rows
    skipped: int = 0  # examples that were left out
    has_columns: bool = False  # some row is not a line of plain text
    types_digest: str | None = None  # of the token types of rows that came tokenized
    summary: object = None  # a dataclass with whatever else the task must know of the rows


@dataclass(frozen=True)
class TokenStats:
    """What is known of a cache without reading it. `Tally` explains the fields that it shares."""

    rows: int
    tokens: int
    documents: int  # of running text
    examples: int
    truncated: int
    divided: int
    skipped: int
    has_columns: bool
    largest_token: int
    largest_label: int
    largest_type: int
    digest: str  # by which a resumed run knows its data
    types_digest: str | None


@dataclass(frozen=True)
class Manifest:
    column_names: list[str]
    stats: TokenStats
    diagnostics: Diagnostics
    summary: Any

    def write(self, folder: Path) -> None:
        write_record(folder / _MANIFEST, self)


@dataclass(frozen=True)
class Column:
    values: np.ndarray  # of all rows, end to end
    ends: np.ndarray  # (rows + 1,), beginning with 0

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.ends[index] : self.ends[index + 1]]


class TokenCache:
    """The rows in one folder of the cache. A row that lacks a column has no values in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_record(folder / _MANIFEST, Manifest)
        self.column_names = manifest.column_names
        self.stats = manifest.stats
        self.diagnostics = manifest.diagnostics
        self._summary = manifest.summary

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, (self.folder,)  # a pickled memory map would be a copy

    def __len__(self) -> int:
        return self.stats.rows

    def __getitem__(self, index: int) -> Columns:
        return {name: column[index] for name, column in self._columns.items()}

    def column(self, name: str) -> Column:
        return self._columns[name]

    def summary(self, kind: type[Record]) -> Record:
        """Return the dataclass that the encoder left in `Tally.summary`."""
        return from_json(self._summary, kind)

    @cached_property
    def _columns(self) -> dict[str, Column]:
        columns = {}
        for name in self.column_names:
            ends = map_file(self.folder / f"{name}.idx", _INDEX_DTYPE)
            columns[name] = Column(map_values(self.folder, name), ends)
        return columns


@dataclass(frozen=True)
class Subset:
    """Some positions of a shuffled order of the rows. Past its end, the order repeats."""

    rows: Rows
    shuffle: Shuffle | range
    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Columns:
        position = self.positions[index] % len(self.rows)
        return self.rows[self.shuffle[position]]


def dtype_of(column_name: str) -> np.dtype:
    return _DTYPES.get(column_name, _USUAL_DTYPE)


def map_values(folder: Path, column_name: str) -> np.ndarray:
    """Return all of a column's values, mapped. They are none if no row has that column."""
    path = _values_file(folder, column_name)
    if not path.exists():
        return np.empty(0, dtype_of(column_name))
    return map_file(path, dtype_of(column_name))


def read_values(folder: Path, column_name: str, start: int, count: int) -> np.ndarray:
    """Read up to `count` of a column's values. A process can hold only so many maps."""
    dtype = dtype_of(column_name)
    path = _values_file(folder, column_name)
    return np.fromfile(path, dtype, count, offset=start * dtype.itemsize)


def read_in_blocks(folder: Path, column_name: str, count: int) -> Iterator[np.ndarray]:
    """Yield a column's first `count` values, so few at a time that memory stays small."""
    for start in range(0, count, _VALUES_AT_ONCE):
        yield read_values(folder, column_name, start, min(_VALUES_AT_ONCE, count - start))


def _values_file(folder: Path, column_name: str) -> Path:
    return folder / f"{column_name}.bin"


class _ColumnWriter:
    def __init__(self, folder: Path, name: str, earlier_rows: int, files: ExitStack) -> None:
        """Start a column, in which the `earlier_rows` have no values."""
        self.size = 0
        self._dtype = dtype_of(name)
        self._values = files.enter_context(_values_file(folder, name).open("wb"))
        self._ends = files.enter_context((folder / f"{name}.idx").open("wb"))
        self._ends.write(np.zeros(earlier_rows + 1, _INDEX_DTYPE).tobytes())

    def write(self, values: ArrayLike) -> bytes:
        """Append values to the current row, and return them as they are stored."""
        array = np.asarray(values, self._dtype)
        stored = array.tobytes()
        self._values.write(stored)
        self.size += array.size
        return stored

    def end_row(self) -> None:
        self._ends.write(self.size.to_bytes(_INDEX_DTYPE.itemsize, "little"))


def write_token_cache(folder: Path, rows: Iterable[Mapping[str, ArrayLike]], tally: Tally) -> None:
    """Write the rows, and then the `tally`, which whatever makes the rows fills meanwhile."""
    writers: dict[str, _ColumnWriter] = {}
    digest = xxhash.xxh3_64()
    row_count = 0
    with ExitStack() as files:
        for row in rows:
            for name, values in row.items():
                if name not in writers:
                    writers[name] = _ColumnWriter(folder, name, row_count, files)
                stored = writers[name].write(values)
                if name not in _NOT_IN_DIGEST:
                    digest.update(stored)
            for writer in writers.values():
                writer.end_row()
            row_count += 1

    sizes = {name: writer.size for name, writer in writers.items()}

    def largest(column_name: str) -> int:
        blocks = read_in_blocks(folder, column_name, sizes.get(column_name, 0))
        return max((int(block.max(initial=0)) for block in blocks), default=0)

    stats = TokenStats(
        rows=row_count,
        tokens=sizes.get("tokens", 0),
        documents=sizes.get(DOCUMENT_ENDS, 0),
        examples=tally.examples or row_count,
        truncated=tally.truncated,
        divided=tally.divided,
        skipped=tally.skipped,
        has_columns=tally.has_columns,
        largest_token=largest("tokens"),
        largest_label=largest("labels"),
        largest_type=largest("types"),
        digest=digest.hexdigest(),
        types_digest=tally.types_digest,
    )
    Manifest(list(writers), stats, tally.diagnostics, tally.summary).write(folder)
