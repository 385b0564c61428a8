"""A corpus as one stream of tokens, and its blocks.

It is tokenized a file at a time, by all the processes that share the cache.
"""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.memory_map import map_file
from loomtrain.data.pieces import Piece, pieces
from loomtrain.data.sources.row import Row
from loomtrain.data.sources.source import Source
from loomtrain.data.token_cache import (
    DOCUMENT_ENDS,
    Columns,
    Manifest,
    Tally,
    TokenCache,
    map_values,
    read_in_blocks,
    read_values,
)
from loomtrain.data.tokenization import SECONDS_BETWEEN_REPORTS, documents, encoded, groups
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.utils.files import cache_root, cached, digest

logger = logging.getLogger(__name__)

_SPANS = "spans.bin"
_SPAN_DTYPE = np.dtype("<i8")
_TOKENS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Stretch:
    """Consecutive tokens in one part of a stream."""

    part: Path
    start: int
    size: int


class TokenStream(TokenCache):
    """The caches of a source's parts, end to end. `folder` has the statistics of them all."""

    def __init__(self, folder: Path, parts: list[Path], starts: list[int]) -> None:
        super().__init__(folder)
        self.parts = parts
        self.starts = starts  # of each part in the stream, and last the stream's end

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.parts, self.starts)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        # They are read, not mapped: a corpus may have more files than a process can hold maps.
        arrays = [
            read_values(stretch.part, "tokens", stretch.start, stretch.size)
            for stretch in self._stretches(start, stop)
        ]
        return np.concatenate(arrays)

    def document_lengths(self, start: int, stop: int) -> np.ndarray:
        """Return how the tokens from `start` to `stop` divide into documents."""
        lengths = []
        for stretch in self._stretches(start, stop):
            end = stretch.start + stretch.size
            document_ends = map_values(stretch.part, DOCUMENT_ENDS)
            first, last = document_ends.searchsorted([stretch.start + 1, end])
            edges = np.unique([stretch.start, *document_ends[first:last], end])
            lengths.append(np.diff(edges))
        return np.concatenate(lengths)

    def _stretches(self, start: int, stop: int) -> Iterator[_Stretch]:
        """Yield where the parts hold the tokens from `start` to `stop`."""
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            size = min(stop, self.starts[number + 1]) - start
            yield _Stretch(self.parts[number], start - self.starts[number], size)
            start += size


class Excerpts(TokenStream):
    """Some spans of a stream, end to end, as `excerpts` makes them.

    A document ends where a span does. `parts` and `starts` are those of the whole stream.
    """

    @cached_property
    def _spans(self) -> np.ndarray:
        """(3, spans): where each starts in the whole stream, and starts and stops in this one."""
        return map_file(self.folder / _SPANS, _SPAN_DTYPE).reshape(3, -1)

    def _stretches(self, start: int, stop: int) -> Iterator[_Stretch]:
        whole_starts, own_starts, own_stops = self._spans
        while start < stop:
            number = own_stops.searchsorted(start, "right")
            size = min(stop, int(own_stops[number])) - start
            whole_start = int(whole_starts[number] - own_starts[number]) + start
            yield from super()._stretches(whole_start, whole_start + size)
            start += size


def excerpts(whole: TokenStream, spans: np.ndarray) -> Excerpts:
    """Return a view of some spans, given as (spans, 2) starts and stops. No token is copied."""

    def write(folder: Path) -> None:
        whole_starts, whole_stops = spans.T
        lengths = whole_stops - whole_starts
        own_stops = lengths.cumsum()
        table = np.stack([whole_starts, own_stops - lengths, own_stops])
        (folder / _SPANS).write_bytes(table.astype(_SPAN_DTYPE).tobytes())

        stats = replace(whole.stats, tokens=int(own_stops[-1]), digest=_digest_of(whole, spans))
        Manifest([], stats, whole.diagnostics, summary=None).write(folder)

    cache_key = [_SPANS, whole.folder.name, xxhash.xxh3_128_hexdigest(spans.tobytes())]
    return Excerpts(cached("excerpts", cache_key, write), whole.parts, whole.starts)


def _digest_of(stream: TokenStream, spans: np.ndarray) -> str:
    content = xxhash.xxh3_64()
    for start, stop in spans:
        for first in range(start, stop, _TOKENS_AT_ONCE):
            tokens = stream.tokens(first, min(first + _TOKENS_AT_ONCE, stop))
            content.update(tokens.tobytes())
    return content.hexdigest()


@dataclass(frozen=True)
class TokenBlocks:
    """A stream in blocks of one length. The remainder is dropped."""

    cache: TokenStream
    length: int
    apart: bool  # a row also has the `lengths` of its documents
    before: tuple[int, ...] = ()  # special tokens around each block, within its length
    after: tuple[int, ...] = ()

    @property
    def inner_length(self) -> int:
        """The number of the stream's tokens in a block."""
        return self.length - len(self.before) - len(self.after)

    def __len__(self) -> int:
        return self.cache.stats.tokens // self.inner_length

    def __getitem__(self, index: int) -> Columns:
        start = index * self.inner_length
        stop = start + self.inner_length
        inner = self.cache.tokens(start, stop)
        if not self.apart:
            return {"tokens": _framed(self.before, inner, self.after)}

        # Each document has its own special tokens, so only those that the block's edges cut off
        # are added.
        is_opened = tuple(inner[: len(self.before)]) == self.before
        is_closed = tuple(inner[len(inner) - len(self.after) :]) == self.after
        before = () if is_opened else self.before
        after = () if is_closed else self.after

        lengths = self.cache.document_lengths(start, stop)
        lengths[0] += len(before)
        lengths[-1] += len(after)
        return {"tokens": _framed(before, inner, after), "lengths": lengths}


def _framed(before: tuple[int, ...], tokens: np.ndarray, after: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([np.array(before, np.int32), tokens, np.array(after, np.int32)])


def token_stream(
    source: Source,
    column: str,
    tokenizer: Tokenizer,
    before: list[int],
    after: list[int],
    split_special_tokens: bool,
    separator: int | None = None,
) -> TokenStream:
    """Tokenize all of the text, with `before` and `after` around each document.

    A plain text file has no rows to tell its documents by, so there a document also ends at each
    `separator` token.
    """
    encoder = _TextEncoder(column, tokenizer, before, after, split_special_tokens, separator)
    encode_part = partial(encoded, cache_key=encoder.cache_key(), encode=encoder.encode)
    caches = _share_out(source, encode_part)

    parts = [cache.folder for cache in caches]
    starts = [0, *accumulate(cache.stats.tokens for cache in caches)]
    if len(parts) == 1:
        return TokenStream(parts[0], parts, starts)
    folder = cached("streams", [part.name for part in parts], partial(_write_totals, caches))
    return TokenStream(folder, parts, starts)


@dataclass(frozen=True)
class _TextEncoder:
    """Turns one part of a source into rows of the cache, each a long stretch of the stream."""

    column: str
    tokenizer: Tokenizer
    before: list[int]
    after: list[int]
    split_special_tokens: bool
    separator: int | None

    def cache_key(self) -> list[object]:
        frame = [self.before, self.after, self.separator]
        return ["stream", self.column, self.tokenizer.folder.name, frame, self.split_special_tokens]

    def encode(self, rows: Iterator[Row], tally: Tally) -> Iterator[Columns]:
        self._tokenize([""])  # this sets the tokenizer up before two threads use it
        first_row = next(rows, None)
        if first_row is None:
            return
        # The files of a part are either all plain text, or none is.
        separator = self.separator if first_row.is_line else None
        texts = pieces(documents(chain([first_row], rows), self.column), self._tokenize)

        position = 0  # in the part's stream
        starts_document = True
        for group in _read_ahead(groups(texts, lambda piece: len(piece.text))):
            row = self._encode_group(group, starts_document, separator, tally.diagnostics)
            row[DOCUMENT_ENDS] += position
            yield row
            position += len(row["tokens"])
            starts_document = group[-1].ends_document

    def _encode_group(
        self,
        group: list[Piece],
        starts_document: bool,
        separator: int | None,
        diagnostics: Diagnostics,
    ) -> Columns:
        """Return the tokens of consecutive pieces, and where among them each document ends."""
        stream: list[int] = []
        added: list[int] = []  # those of the stream's tokens that no text spelled
        document_ends: list[int] = []
        tokenized = self._tokenize([piece.text for piece in group])
        for piece, tokens in zip(group, tokenized, strict=True):
            del tokens[: piece.repeated_tokens]
            if starts_document:
                stream += self.before
                added += self.before
            if separator is not None and separator in tokens:
                numbered = enumerate(tokens, len(stream) + 1)
                document_ends += [end for end, token in numbered if token == separator]
            stream += tokens
            if piece.ends_document:
                stream += self.after
                added += self.after
                document_ends.append(len(stream))
            starts_document = piece.ends_document

        diagnostics.count_control_tokens(self.tokenizer.control_tokens, stream, added)
        return {
            "tokens": np.array(stream, np.int32),
            DOCUMENT_ENDS: np.array(document_ends, np.int64),
        }

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.encode(texts, self.split_special_tokens)


def _read_ahead(groups: Iterator[list[Piece]]) -> Iterator[list[Piece]]:
    """Yield the groups, reading the next one while the tokenizer's threads work on this one."""

    def read() -> list[Piece]:
        return next(groups, [])

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read)
        while group := coming.result():
            coming = reader.submit(read)
            yield group


def _share_out(source: Source, encode: Callable[[Source], TokenCache]) -> list[TokenCache]:
    """Encode each of the source's parts.

    A process first takes the parts that no other is working on, and only then waits for the rest.
    """
    parts = source.parts()
    if len(parts) == 1:
        return [encode(parts[0])]

    caches: dict[int, TokenCache] = {}
    last_report = time.monotonic()
    for number, part in enumerate(parts):
        claim = cache_root() / "claims" / digest([str(file.resolve()) for file in part.files])
        # An OSError means that the part is taken, or that the cache is read-only.
        with suppress(OSError), FileLock(claim, timeout=0):
            caches[number] = encode(part)
        if time.monotonic() > last_report + SECONDS_BETWEEN_REPORTS:
            logger.info(f"Tokenizing {source.location}: at part {number + 1:,} of {len(parts):,}.")
            last_report = time.monotonic()

    for number, part in enumerate(parts):
        if number not in caches:
            caches[number] = encode(part)
    return [caches[number] for number in range(len(parts))]


def _write_totals(caches: list[TokenCache], folder: Path) -> None:
    """Write the statistics that one cache of all the parts would have.

    That includes its digest, which checkpoints have stored.
    """
    content = xxhash.xxh3_64()
    diagnostics = Diagnostics()
    for cache in caches:
        for block in read_in_blocks(cache.folder, "tokens", cache.stats.tokens):
            content.update(block.data)
        diagnostics.include(cache.diagnostics)

    parts = [cache.stats for cache in caches]
    stats = replace(
        parts[0],
        rows=0,  # the folder has no columns of its own
        examples=0,
        tokens=sum(part.tokens for part in parts),
        documents=sum(part.documents for part in parts),
        has_columns=any(part.has_columns for part in parts),
        largest_token=max(part.largest_token for part in parts),
        digest=content.hexdigest(),
    )
    Manifest([], stats, diagnostics, summary=None).write(folder)
