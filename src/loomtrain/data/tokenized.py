"""Rows that come tokenized: their lists of numbers, checked, and without their padding."""

from dataclasses import dataclass, replace

import numpy as np
import xxhash

from loomtrain.data.batch import IGNORE
from loomtrain.data.diagnostics import Finding
from loomtrain.data.sources.row import Row, decoded
from loomtrain.data.token_cache import Columns, Tally, dtype_of
from loomtrain.errors import UserError

TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")

NO_TOKENS = Finding("row-without-tokens", "{row} has no tokens, and is skipped.")

_LIMIT = 2**31  # the cache holds int32


@dataclass(frozen=True)
class Cut:
    """Where a row that is too long loses tokens."""

    at_start: bool = False
    keeps_frame: bool = False  # whether the outermost token on that side stays, such as [SEP]

    def apply(self, places: np.ndarray, longest: int) -> np.ndarray:
        """Return which of a row's places are left."""
        if self.at_start:
            return replace(self, at_start=False).apply(places[::-1], longest)[::-1]
        last = places[-1] if self.keeps_frame else places[longest - 1]
        return np.append(places[: longest - 1], last)


_AT_END = Cut()


def read_numbers(row: Row, column: str, count: int | None = None, least: int = 0) -> np.ndarray:
    """Return a column's list of whole numbers. A table may hold the list as JSON in a string.

    `count` is the number of the row's tokens, where the column must have a number for each.
    """
    numbers = _as_whole_numbers(decoded(row.get(column, "data.train_dir")))
    if numbers is None:
        raise UserError(
            f"{row.location}: {column} is not a list of whole numbers, one for each token."
        )
    if count is not None and len(numbers) != count:
        raise UserError(
            f"{row.location}: {column} has {len(numbers)} numbers for {count} tokens. "
            "Give one for each."
        )
    if ((numbers < least) | (numbers >= _LIMIT)).any():
        raise _out_of_range(row, column)
    return numbers.astype(np.int64, copy=False)


def read_tokenized(
    row: Row, tally: Tally, longest: int | None, labels: bool = False, cut: Cut = _AT_END
) -> Columns:
    """Return the `tokens` of a row that has `input_ids`, and its `types` if it has them.

    With `labels`, those are read too. Padding is left out, and a row that has nothing else gives
    no columns. With no `longest` the row stays whole.
    """
    tokens = read_numbers(row, "input_ids")
    columns = {"tokens": tokens}
    kept = np.arange(len(tokens))
    if row.column("attention_mask"):
        kept = np.flatnonzero(read_numbers(row, "attention_mask", len(tokens)))
    if row.column("token_type_ids"):
        columns["types"] = read_numbers(row, "token_type_ids", len(tokens))
    if labels and row.column("labels"):
        columns["labels"] = _read_labels(row, len(tokens))

    if len(kept) == 0:
        tally.diagnostics.report(NO_TOKENS, row.location)
        return {}
    if longest is not None and len(kept) > longest:
        tally.truncated += 1
        kept = cut.apply(kept, longest)

    columns = {name: values[kept] for name, values in columns.items()}
    _add_to_types_digest(tally, columns)
    return columns


def _as_whole_numbers(value: object) -> np.ndarray | None:
    if isinstance(value, list) and not value:  # numpy would make it an array of floats
        return np.empty(0, np.int64)
    try:
        array = np.array(value)
    except ValueError:  # lists of different lengths
        return None
    if array.ndim != 1 or array.dtype.kind not in "iub":
        return None
    return array


def _read_labels(row: Row, count: int) -> np.ndarray:
    labels = read_numbers(row, "labels", count, least=IGNORE)
    if ((labels < 0) & (labels != IGNORE)).any():
        raise _out_of_range(row, "labels")
    return labels


def _out_of_range(row: Row, column: str) -> UserError:
    return UserError(f"{row.location}: {column} holds a number out of range. Tokenize it again.")


def _add_to_types_digest(tally: Tally, columns: Columns) -> None:
    """Hash the row's token types, which the cache's own digest leaves out.

    Checkpoints store this digest too, so the bytes that go into it must never change.
    """
    types = columns["types"] if "types" in columns else np.zeros(len(columns["tokens"]))
    so_far = (tally.types_digest or "").encode()
    stored = types.astype(dtype_of("types")).tobytes()
    tally.types_digest = xxhash.xxh3_64_hexdigest(so_far + stored)
