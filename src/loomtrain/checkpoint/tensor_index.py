"""The two indexes of a checkpoint's tensors. docs/architecture.md has their JSON.

tensors.json says which ranks to ask for which part of a tensor. It says so as arithmetic, so that
no file and no message grows with the number of data-parallel ranks. Each rank's own index then
says where its chunks lie in its file.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loomtrain.parallel.sharding import Placement, Slices, shape_of_slices

_MOST_ELEMENTS_IN_A_CHUNK = 2**22  # a stored chunk is read and verified whole


@dataclass(frozen=True)
class StoredChunk:
    """A rectangle of a tensor, which one rank has written as raw fp32."""

    slices: Slices  # of the full tensor
    position: int  # in the rank's file, in bytes
    checksum: str | None  # None if the manifest has one for the whole file

    def to_json(self) -> dict[str, Any]:
        return _rectangle_to_json(self.slices) | {"at": self.position, "xxh3_64": self.checksum}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "StoredChunk":
        return cls(_rectangle_from_json(stored), stored["at"], stored["xxh3_64"])


def rows_in_a_chunk(shape: Sequence[int]) -> int:
    row_size = math.prod(shape[1:])
    return max(1, _MOST_ELEMENTS_IN_A_CHUNK // row_size)


def index_of(placements: list[Placement]) -> dict[str, Any]:
    """Return the `tensors` of tensors.json, from the placements of all ranks."""
    tensors: dict[str, Any] = {}
    for placement in placements:
        tensor = tensors.setdefault(placement.name, {"shape": placement.shape, "shards": []})
        tensor["shards"].append(_placement_to_json(placement))

    for name, tensor in tensors.items():
        saved_elements = sum(math.prod(shard["sizes"]) for shard in tensor["shards"])
        assert saved_elements == math.prod(tensor["shape"]), f"{name} is incomplete"
    return tensors


def _placement_to_json(placement: Placement) -> dict[str, Any]:
    shard = {
        **_rectangle_to_json(placement.slices),
        "start": placement.start,
        "partition": placement.partition,
        "rank": placement.rank,
        "stride": placement.stride,
    }
    if placement.gap:
        shard["run"] = placement.run
        shard["gap"] = placement.gap
    return shard


def ranks_holding(shard: dict[str, Any], wanted: Slices) -> list[int]:
    """Return the ranks that hold a wanted element of one shard in tensors.json.

    The arithmetic is that of `Placement`.
    """
    shard_slices = _rectangle_from_json(shard)
    overlap = intersection(wanted, shard_slices)
    if overlap is None:
        return []

    def partition_of(element: list[int]) -> int:
        position_in_shard = int(np.ravel_multi_index(element, shard["sizes"]))
        return (shard["start"] + position_in_shard) // shard["partition"]

    inside = relative_to(overlap, shard_slices)
    first = partition_of([side.start for side in inside])
    last = partition_of([side.stop - 1 for side in inside])

    ranks = []
    for partition in range(first, last + 1):
        gaps = partition // shard.get("run", 1)
        ranks.append(shard["rank"] + partition * shard["stride"] + gaps * shard.get("gap", 0))
    return ranks


def intersection(one: Slices, other: Slices) -> Slices | None:
    """Return the rectangle that two share, or None if they share no element."""
    sides = []
    for side, other_side in zip(one, other, strict=True):
        start = max(side.start, other_side.start)
        stop = min(side.stop, other_side.stop)
        if start >= stop:
            return None
        sides.append(slice(start, stop))
    return tuple(sides)


def relative_to(part: Slices, whole: Slices) -> Slices:
    """Return the slices that pick `part` out of a tensor which holds only `whole`."""
    sides = []
    for side, whole_side in zip(part, whole, strict=True):
        sides.append(slice(side.start - whole_side.start, side.stop - whole_side.start))
    return tuple(sides)


def _rectangle_to_json(slices: Slices) -> dict[str, Any]:
    return {"offsets": [side.start for side in slices], "sizes": shape_of_slices(slices)}


def _rectangle_from_json(stored: dict[str, Any]) -> Slices:
    sides = zip(stored["offsets"], stored["sizes"], strict=True)
    return tuple(slice(offset, offset + size) for offset, size in sides)
