"""Megatron's `.bin` and `.idx` pairs, read in place, and weighted blends of them.

The `.bin` file has the tokens of all sequences end to end. The `.idx` file has a header, then each
sequence's length as int32, its offset in bytes as int64, and the documents' boundaries as int64.
"""

import struct
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from loomtrain.data.memory_map import map_file
from loomtrain.data.mixture import Concatenation, Weighted
from loomtrain.data.sampler import Shuffle
from loomtrain.data.token_cache import Columns, Rows, Subset
from loomtrain.errors import UserError
from loomtrain.utils.rng import derive_seed

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document boundaries
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by their code in the header
# Checkpoints store the digest that these two decide.
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class Windows:
    """A run of consecutive documents, split every `stride` tokens into windows of `length`."""

    path: Path
    dtype: str
    tokens: range  # of the file
    length: int
    stride: int
    vocab_size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, astuple(self)  # without the memory map, which pickling would copy

    @cached_property
    def _all_tokens(self) -> np.ndarray:
        return map_file(self.path, self.dtype)

    def __len__(self) -> int:
        if len(self.tokens) < self.length:
            return 0
        return (len(self.tokens) - self.length) // self.stride + 1

    def __getitem__(self, index: int) -> Columns:
        start = self.tokens[index * self.stride]
        tokens = np.array(self._all_tokens[start : start + self.length], np.int64)
        # Each window is checked as it is read, since a scan at start-up would read the whole file.
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            wrong_token = tokens.min() if tokens.min() < 0 else tokens.max()
            raise UserError(
                f"{self.path} has the token {wrong_token}, but the model's vocabulary ends at "
                f"{self.vocab_size - 1}. Use the tokenizer that the file was made with."
            )
        return {"tokens": tokens}


class DocumentSpan(NamedTuple):
    path: Path  # of the `.bin` file
    dtype: str
    tokens: range


@dataclass(frozen=True)
class _Index:
    dtype: str
    lengths: np.ndarray  # (sequences,): in tokens
    offsets: np.ndarray  # (sequences,): in bytes


def document_span(prefix: str, first: float, last: float) -> DocumentSpan:
    """Find the tokens of the documents between those two shares of all of them."""
    index = _read_index(Path(f"{prefix}.idx"))
    path = Path(f"{prefix}.bin")
    token_bytes = np.dtype(index.dtype).itemsize
    total_tokens = int(index.lengths.sum(dtype=np.int64))

    size = path.stat().st_size
    described_size = total_tokens * token_bytes
    end_of_last_sequence = int(index.offsets[-1]) + int(index.lengths[-1]) * token_bytes
    if size != described_size or size != end_of_last_sequence:
        raise UserError(
            f"{path} has {size:,} bytes, but its index describes {described_size:,}. "
            "Copy both again."
        )

    def token_at(share: float) -> int:
        document = round(share * len(index.offsets))
        if document >= len(index.offsets):
            return total_tokens
        return int(index.offsets[document]) // token_bytes

    return DocumentSpan(path, index.dtype, range(token_at(first), token_at(last)))


def _read_index(path: Path) -> _Index:
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"?")  # a short one fails below
    magic, version, dtype_code, sequences, boundaries = _HEADER.unpack(header)
    if magic != _MAGIC or version != 1 or dtype_code not in _DTYPES:
        raise UserError(
            f"{path} is not a Megatron index of tokens. Make it with preprocess_data.py, in mmap "
            "format."
        )

    offsets_start = _HEADER.size + 4 * sequences
    full_size = offsets_start + 8 * sequences + 8 * boundaries
    if sequences == 0 or path.stat().st_size < full_size:
        raise UserError(f"{path} is truncated or empty. Copy it again.")
    lengths = np.memmap(path, "<i4", "r", offset=_HEADER.size, shape=sequences)
    offsets = np.memmap(path, "<i8", "r", offset=offsets_start, shape=sequences)
    return _Index(_DTYPES[dtype_code], lengths, offsets)


def sample_digest(prefix: str) -> str:
    """Hash evenly spaced parts of the tokens. All of them could be terabytes."""
    data = np.memmap(f"{prefix}.bin", "u1", "r")
    spacing = max(_SAMPLE_BYTES, len(data) // _SAMPLES)
    content = xxhash.xxh3_64()
    for start in range(0, len(data), spacing):
        content.update(data[start : start + _SAMPLE_BYTES].tobytes())
    return content.hexdigest()


class Blend:
    """Given numbers of examples from each source, shuffled together.

    Stored runs on Megatron data depend on the order, which must never change.
    """

    def __init__(self, sources: list[Weighted], counts: list[int]) -> None:
        self.sources = sources
        parts: list[Rows] = []
        for number, (source, count) in enumerate(zip(sources, counts, strict=True)):
            order = Shuffle(len(source.rows), derive_seed("part", number))
            parts.append(Subset(source.rows, order, range(count)))
        self._rows = Concatenation(parts)
        self._order = Shuffle(len(self._rows), derive_seed("blend"))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Columns:
        return self._rows[self._order[index]]
