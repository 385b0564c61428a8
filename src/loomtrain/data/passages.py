"""Running text as documents and passages, each with a key, so that it is held out by its content.

It works on the cached tokens, so a corpus is not tokenized again when other parts of it are held
out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from loomtrain.data.keys import KEY_TYPE, found_among, key_of, mapped, write_keys
from loomtrain.data.token_cache import DOCUMENT_ENDS, map_values
from loomtrain.data.token_stream import TokenStream
from loomtrain.specs.held_out import Passages
from loomtrain.utils.files import cached

# Stored runs find their held-out passages by these four.
_WINDOW_STEPS = (1, 2, 4)  # whether a passage begins at a token depends on the 8 from there on
_MULTIPLIER = np.uint32(0x9E3779B1)
_KEY_TOKENS = 64  # only a passage's opening is its key, so an edit further in leaves it on its side
_SHORTEST_SHARE = 8  # a passage has at least this fraction of the usual length

_TOKENS_AT_ONCE = 1 << 20
_PLACES_TO_SAMPLE = 16  # at least, where the text allows
_LONGEST_USUAL_LENGTH = 4096  # tokens, unless a block is longer
_FOR_COMPARING = Passages(longest_document=1024, usual_length=256)
_LONGEST_HEADING = 32  # tokens


@dataclass(frozen=True)
class Units:
    """The documents of a stream, end to end. A long one is there as its passages."""

    keys: np.ndarray  # (units,)
    ends: np.ndarray  # (units,): positions in the stream

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def spans(self, chosen: np.ndarray) -> np.ndarray:
        """Return where each run of chosen units starts and stops in the stream, as (runs, 2)."""
        changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        positions = np.where(changes > 0, self.ends[changes - 1], 0)
        return positions.reshape(-1, 2)


def passages_for(held_out_tokens: int, all_tokens: int, block_length: int) -> Passages:
    """Choose passages short enough for the validation to sample many places.

    They are no shorter than a block, unless the text is too short for that.
    """
    usual_length = min(held_out_tokens // _PLACES_TO_SAMPLE, _LONGEST_USUAL_LENGTH)
    usual_length = max(usual_length, block_length)
    usual_length = min(usual_length, all_tokens // _PLACES_TO_SAMPLE)
    return Passages(longest_document=held_out_tokens, usual_length=max(usual_length, 2))


def units_of(stream: TokenStream, passages: Passages) -> Units:
    keys = []
    ends = []
    for part, start in zip(stream.parts, stream.starts, strict=False):
        units = _units_of_part(part, passages)
        keys.append(np.array(units.keys))  # a copy, since a process can hold only so many maps
        ends.append(units.ends + start)
    return Units(np.concatenate(keys), np.concatenate(ends))


def untrained_spans(validation: TokenStream, trained_keys: Iterable[np.ndarray]) -> np.ndarray:
    """Return the spans of the validation text that the training text lacks, as (spans, 2).

    `trained_keys` are from `keys_for_comparing`.
    """
    units = units_of(validation, _FOR_COMPARING)
    is_shared = found_among(units.keys, trained_keys)

    # Any two samples of one corpus share headings and the like. Where all documents are as short,
    # they are no headings.
    lengths = units.lengths
    typical_length = np.average(lengths, weights=lengths)
    if not is_shared.all():
        is_shared &= lengths >= min(_LONGEST_HEADING, typical_length / 4)

    # A copied stretch seldom begins or ends where a passage does, so it reaches into the passages
    # beside it.
    document_ends = validation.document_lengths(0, validation.stats.tokens).cumsum()
    document_goes_on = ~np.isin(units.ends[:-1], document_ends)
    is_left_out = is_shared.copy()
    is_left_out[1:] |= is_shared[:-1] & document_goes_on
    is_left_out[:-1] |= is_shared[1:] & document_goes_on
    return units.spans(~is_left_out)


def keys_for_comparing(streams: list[TokenStream]) -> Iterator[np.ndarray]:
    for stream in streams:
        for part in stream.parts:
            yield _units_of_part(part, _FOR_COMPARING).keys


def _units_of_part(part: Path, passages: Passages) -> Units:
    write = partial(_write_units, part, passages)
    folder = cached("passages", [part.name, astuple(passages)], write)
    return Units(mapped(folder / "keys.bin"), mapped(folder / "ends.bin"))


def _write_units(part: Path, passages: Passages, folder: Path) -> None:
    tokens = map_values(part, "tokens")
    document_edges = np.union1d([0], map_values(part, DOCUMENT_ENDS))
    cuts = _cuts_in_long_documents(tokens, document_edges, passages)
    edges = np.union1d(document_edges, cuts)
    starts = edges[:-1]
    stops = edges[1:]

    # A unit that begins a document has all of its tokens in its key, and any other its opening.
    opening_stops = np.minimum(stops, starts + _KEY_TOKENS)
    key_stops = np.where(np.isin(starts, cuts), opening_stops, stops)
    spans = zip(starts, key_stops, strict=True)
    write_keys(folder / "keys.bin", (key_of(tokens[start:stop].data) for start, stop in spans))
    # On a full disk, the error of numpy's `tofile` would not say that it is full.
    (folder / "ends.bin").write_bytes(stops.astype(KEY_TYPE).data)


def _cuts_in_long_documents(
    tokens: np.ndarray, document_edges: np.ndarray, passages: Passages
) -> np.ndarray:
    cuts = [np.empty(0, KEY_TYPE)]
    for document in np.flatnonzero(np.diff(document_edges) > passages.longest_document):
        start = document_edges[document]
        stop = document_edges[document + 1]
        cuts.append(start + _cuts(tokens[start:stop], passages.usual_length))
    return np.concatenate(cuts)


def _cuts(document: np.ndarray, usual_length: int) -> np.ndarray:
    """Return where a document's passages begin.

    Only the tokens near a place decide, so a stretch is cut alike wherever it stands.
    """
    threshold = 2**32 // usual_length  # which one hash in `usual_length` is below
    found = []
    for start in range(0, len(document), _TOKENS_AT_ONCE):
        stop = start + _TOKENS_AT_ONCE + sum(_WINDOW_STEPS)
        hashes = _window_hashes(document[start:stop])
        found.append(start + np.flatnonzero(hashes < threshold))
    places = np.concatenate(found)

    shortest = max(1, usual_length // _SHORTEST_SHARE)
    is_far_from_previous = np.diff(places, prepend=0) >= shortest
    is_far_from_end = places <= len(document) - shortest
    return places[is_far_from_previous & is_far_from_end]


def _window_hashes(tokens: np.ndarray) -> np.ndarray:
    """Hash each window of tokens. A step joins two neighbouring windows into one twice as long."""
    hashes = (tokens.astype(np.uint32) + 1) * _MULTIPLIER
    for step in _WINDOW_STEPS:
        left = hashes[:-step]
        right = hashes[step:]
        hashes = (left ^ (left >> 15)) + right
        hashes *= _MULTIPLIER
    return hashes
