"""Sharded tensors as one file of raw fp32 bytes for each rank, and a JSON index of the chunks in them.

torch.distributed.checkpoint would pickle its metadata, and has no checksums.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from loomtrain.collectives.group import Group
from loomtrain.parallel.sharding import Slices, TensorChunk, full_slices, shape_of_slices
from loomtrain.utils.storage import Checksum, Folder

INDEX = "tensors.json"
_READ_AT_ONCE = 1 << 22  # elements


def save_tensors(chunks: list[TensorChunk], folder: Folder, group: Group) -> dict[str, Checksum]:
    """Every rank writes its chunks, and gets the checksums of all files. One rank's error is raised on all."""
    written = group.gather_object(_result_or_error(_write_chunks, chunks, folder, f"rank-{group.rank}.bin"))
    result = group.broadcast_object(lambda: _result_or_error(_write_index, written, folder))
    if isinstance(result, Exception):
        raise result
    return result


def _result_or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # if it were raised here, the other ranks would wait for this one
        return error


def _write_chunks(chunks: list[TensorChunk], folder: Folder, file: str) -> tuple[dict[str, Checksum], list[Any]]:
    entries, at = [], 0
    for chunk in chunks:
        entry = {"offsets": [side.start for side in chunk.slices], "sizes": shape_of_slices(chunk.slices)}
        entries.append((chunk.name, chunk.shape, entry | {"file": file, "at": at}))
        at += 4 * chunk.tensor.numel()
    if not chunks:
        return {}, []
    return {file: folder.write(file, lambda: (raw_bytes(chunk.tensor.float()) for chunk in chunks))}, entries


def _write_index(written: list[Any], folder: Folder) -> dict[str, Checksum]:
    index: dict[str, Any] = {}
    checksums: dict[str, Checksum] = {}
    for of_rank in written:
        if isinstance(of_rank, Exception):
            raise of_rank
        checksums |= of_rank[0]
        for name, shape, entry in of_rank[1]:
            index.setdefault(name, {"shape": shape, "chunks": []})["chunks"].append(entry)
    for name, tensor in index.items():
        saved = sum(math.prod(entry["sizes"]) for entry in tensor["chunks"])
        assert saved == math.prod(tensor["shape"]), f"{name} is incomplete"
    return checksums | {INDEX: folder.write(INDEX, lambda: [json.dumps(index).encode()])}


def raw_bytes(tensor: Tensor) -> memoryview:
    return memoryview(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class TensorReader:
    """Reads any part of any saved tensor, whatever layout wrote it. It needs no other rank."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.index = folder, json.loads(folder.read(INDEX))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.index[name]["shape"])

    def full_tensor(self, name: str) -> Tensor:
        shape = self.shape(name)
        chunk = TensorChunk(name, shape, full_slices(shape), torch.empty(shape))
        self.read(chunk)
        return chunk.tensor

    def read(self, chunk: TensorChunk, prefix: str = "") -> None:
        for stored in self.index[prefix + chunk.name]["chunks"]:
            overlap = [
                range(max(side.start, offset), min(side.stop, offset + size))
                for side, offset, size in zip(chunk.slices, stored["offsets"], stored["sizes"], strict=True)
            ]
            if all(overlap):
                target = chunk.tensor[_relative(overlap, [side.start for side in chunk.slices])]
                rows, *columns = _relative(overlap, stored["offsets"])
                for row, values in self._rows(stored, rows):
                    target[row - rows.start : row - rows.start + len(values)] = values[:, *columns]

    def _rows(self, chunk: dict[str, Any], rows: slice) -> Iterator[tuple[int, Tensor]]:
        width = math.prod(chunk["sizes"][1:])
        height = max(1, _READ_AT_ONCE // width)
        for row in range(rows.start, rows.stop, height):
            start, stop = (chunk["at"] + 4 * width * edge for edge in (row, min(row + height, rows.stop)))
            values = torch.frombuffer(bytearray(self.folder.read(chunk["file"], start, stop)), dtype=torch.float32)
            yield row, values.view(-1, *chunk["sizes"][1:])


def _relative(ranges: list[range], origin: list[int]) -> Slices:
    return tuple(slice(each.start - start, each.stop - start) for each, start in zip(ranges, origin, strict=True))
