"""Keys: hashes by which equal inputs are known, and the choice of those that are held out.

Checkpoints store keys, so the bytes that go into one must never change.
"""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from loomtrain.data.memory_map import map_file
from loomtrain.specs.held_out import HeldOut

KEY_TYPE = np.dtype("<i8")

_KEY_BITS = 63  # so that no key is negative
_KEYS_AT_ONCE = 1 << 16
_MEMBER_TYPE = np.dtype("<u4")  # the low half of a key is enough to know it again
_MOST_MEMBERS = 1 << 16  # every checkpoint stores them
_WIDENING = 1.25  # of the range of keys that is searched, from one attempt to the next


def key_of(content: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(content) >> (64 - _KEY_BITS)


def write_keys(path: Path, keys: Iterator[int]) -> None:
    with path.open("wb") as file:
        while batch := list(islice(keys, _KEYS_AT_ONCE)):
            file.write(np.array(batch, KEY_TYPE).tobytes())


def mapped(path: Path) -> np.ndarray:
    """Return a file of keys or of positions, without reading it into memory."""
    return map_file(path, KEY_TYPE)


@dataclass(frozen=True)
class Keyed:
    """The units of one source, each of which is held out or trained on whole.

    They are its rows, or the passages of its text. Each array has a value for each unit.
    """

    keys: np.ndarray
    examples: np.ndarray  # how many the unit makes; a passage may make a part of one
    # By these a run lists its held-out units. Unlike its key, a passage's changes with its length.
    marks: np.ndarray

    @classmethod
    def of_rows(cls, keys: np.ndarray) -> "Keyed":
        return cls(keys, examples=np.broadcast_to(1.0, keys.shape), marks=keys)


def choose_held_out(sources: list[Keyed], wanted: float, protected: list[int]) -> HeldOut | None:
    """Hold out the smallest keys until they make `wanted` examples, but never a `protected` one.

    Return None if no key can be held out, as when all examples have the same.
    """
    total = sum(source.examples.sum() for source in sources)
    keys, sizes = _smallest_keys(sources, wanted, total, protected)

    is_protected = np.isin(keys, protected)
    is_common = is_protected | (sizes > _largest_size(sizes[~is_protected], wanted, total))
    if is_common.all():
        return None

    usable_keys = keys[~is_common]
    examples_so_far = sizes[~is_common].cumsum()
    last = min(int(examples_so_far.searchsorted(wanted)), len(usable_keys) - 1)
    largest_key = int(usable_keys[last])
    common_keys = keys[is_common & (keys < largest_key)]
    return HeldOut("content", largest_key, tuple(common_keys.tolist()))


def _largest_size(sizes: np.ndarray, wanted: float, total: float) -> float:
    """Return the most examples that one held-out key may have.

    It must not be most of the validation if others can fill that, and never most of the data.
    """
    ascending = np.sort(sizes)
    needed = ascending.cumsum().searchsorted(wanted) + 1
    largest_needed = ascending[:needed].max(initial=wanted / 2)
    return min(largest_needed, total / 2)


def _smallest_keys(
    sources: list[Keyed], wanted: float, total: float, protected: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return enough of the distinct keys to choose from, in order, and the examples of each.

    Keys are spread evenly, so most of them need not be sorted or copied.
    """
    share = wanted / total
    while True:
        share = min(1.0, _WIDENING * share)
        keys, sizes = _keys_up_to(sources, int(share * 2**_KEY_BITS) - 1)
        is_usable = (sizes <= wanted / 2) & ~np.isin(keys, protected)
        if share == 1 or sizes[is_usable].sum() >= wanted:
            return keys, sizes


def _keys_up_to(sources: list[Keyed], bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys up to `bound`, in order, and the examples of each."""
    found = []
    examples = []
    for source in sources:
        is_within = source.keys <= bound
        found.append(source.keys[is_within])
        examples.append(source.examples[is_within])
    keys, key_numbers = np.unique(np.concatenate(found), return_inverse=True)
    return keys, np.bincount(key_numbers, weights=np.concatenate(examples))


def is_held_out(source: Keyed, rule: HeldOut) -> np.ndarray:
    """Return a bool for each of the source's units."""
    held_out = source.keys <= rule.largest_key
    for common_key in rule.common_keys:
        held_out &= source.keys != common_key
    if rule.members is not None:
        marks = source.marks[held_out].astype(_MEMBER_TYPE)
        held_out[held_out] = np.isin(marks, _decode_members(rule.members))
    return held_out


def with_members(rule: HeldOut, sources: list[Keyed]) -> HeldOut:
    """Return the rule with a list of what it holds out.

    A list that it has already stays, unless this data lacks most of that list.
    """
    if rule.members is not None:
        present = len(_held_out_marks(rule, sources))
        if 2 * present >= len(_decode_members(rule.members)):
            return rule

    unlisted = replace(rule, members=None)
    marks = _held_out_marks(unlisted, sources)
    if len(marks) > _MOST_MEMBERS:
        return unlisted
    return replace(rule, members=base64.b64encode(marks.tobytes()).decode())


def _held_out_marks(rule: HeldOut, sources: list[Keyed]) -> np.ndarray:
    marks = [source.marks[is_held_out(source, rule)] for source in sources]
    return np.unique(np.concatenate(marks).astype(_MEMBER_TYPE))


def _decode_members(stored: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(stored), _MEMBER_TYPE)


def found_among(keys: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """Return for each key whether one of the other arrays has it.

    Those may be huge, so they are not copied or sorted.
    """
    if len(keys) == 0:
        return np.zeros(0, bool)
    distinct, key_numbers = np.unique(keys, return_inverse=True)
    is_found = np.zeros(len(distinct), bool)
    for batch in _batches(others):
        places = distinct.searchsorted(batch).clip(max=len(distinct) - 1)
        is_match = distinct[places] == batch
        is_found[places[is_match]] = True
    return is_found[key_numbers]


def majority_key(sources: list[np.ndarray]) -> int | None:
    """Return the key that more than half of the rows have, if there is one."""
    rows = sum(len(keys) for keys in sources)
    batches = list(_batches(sources))

    # If there is such a key, each of its bits has the majority too.
    candidate = 0
    for bit in range(_KEY_BITS):
        mask = 1 << bit
        ones = sum(np.count_nonzero(batch & mask) for batch in batches)
        if 2 * ones > rows:
            candidate |= mask

    count = sum(np.count_nonzero(batch == candidate) for batch in batches)
    return candidate if 2 * count > rows else None


def _batches(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for keys in arrays:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            yield keys[start : start + _KEYS_AT_ONCE]
