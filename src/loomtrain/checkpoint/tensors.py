"""Sharded tensors through torch.distributed.checkpoint, which plans who writes what and which chunks a box overlaps.

The storage under it is ours: raw bytes and a JSON index. Torch's own pickles both, and has no checksums.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from loomtrain.parallel.mesh import Group
from loomtrain.parallel.shards import Box, Piece, extent, whole
from loomtrain.storage import Folder, Seal

INDEX = "tensors.json"
_READ_AT_ONCE = 1 << 22  # elements


def save_tensors(pieces: list[Piece], folder: Folder, group: Group) -> dict[str, Seal]:
    """Every rank writes its pieces, as fp32. The first gets the seals of all files; any rank's error reaches all."""
    writer = _Writer(folder, group.index)
    try:
        dcp.save(
            {}, storage_writer=writer, planner=_Planner(pieces), process_group=group.handle, no_dist=group.size == 1
        )
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
    return writer.seals


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(side.start for side in box), torch.Size(extent(box)))


class _Planner(dcp.SavePlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = {MetadataIndex(piece.name, _chunk(piece.box).offsets): piece for piece in pieces}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, piece: Piece) -> dcp.WriteItem:
            data = TensorWriteData(_chunk(piece.box), TensorProperties(torch.float32), torch.Size(piece.shape))
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(index, piece) for index, piece in self.pieces.items()])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return create_default_global_save_plan(all_plans)

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self.pieces[write_item.index].tensor


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: Folder, rank: int) -> None:
        self.folder, self.file = folder, f"rank-{rank}.bin"
        self.seals: dict[str, Seal] = {}

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        tensors = [planner.resolve_data(item) for item in plan.items]
        seal = (
            self.folder.write(self.file, lambda: (raw_bytes(tensor.float()) for tensor in tensors)) if tensors else None
        )
        results, start = [], 0
        for item, tensor in zip(plan.items, tensors, strict=True):
            results.append(WriteResult(item.index, 4 * tensor.numel(), (self.file, start, seal)))
            start += 4 * tensor.numel()
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        places = {result.index: result.storage_data for of_rank in results for result in of_rank}
        index = {}
        for name, tensor in metadata.state_dict_metadata.items():
            assert sum(chunk.sizes.numel() for chunk in tensor.chunks) == tensor.size.numel(), f"{name} is not whole"
            index[name] = {"shape": tensor.size, "chunks": []}
            for chunk in tensor.chunks:
                file, start, self.seals[file] = places[MetadataIndex(name, chunk.offsets)]
                index[name]["chunks"].append(
                    {"offsets": chunk.offsets, "sizes": chunk.sizes, "file": file, "at": start}
                )
        self.seals[INDEX] = self.folder.write(INDEX, lambda: [json.dumps(index).encode()])


def raw_bytes(tensor: Tensor) -> memoryview:
    return memoryview(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class TensorReader:
    """Any box of any saved tensor, whatever layout wrote it. It needs no other rank."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.index = folder, json.loads(folder.read(INDEX))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.index[name]["shape"])

    def whole(self, name: str) -> Tensor:
        shape = self.shape(name)
        piece = Piece(name, shape, whole(shape), torch.empty(shape))
        self.read(piece)
        return piece.tensor

    def read(self, piece: Piece, prefix: str = "") -> None:
        piece = replace(piece, name=prefix + piece.name)
        chunks = self.index[piece.name]["chunks"]
        stored = [dcp.ChunkStorageMetadata(torch.Size(each["offsets"]), torch.Size(each["sizes"])) for each in chunks]
        metadata = dcp.TensorStorageMetadata(TensorProperties(), torch.Size(piece.shape), stored)
        for item in create_read_items_for_chunk_list(piece.name, metadata, [_chunk(piece.box)]):
            target = piece.tensor[_box(item.dest_offsets, item.lengths)]
            rows, *columns = _box(item.storage_offsets, item.lengths)
            for row, values in self._rows(chunks[item.storage_index.index], rows):
                target[row - rows.start : row - rows.start + len(values)] = values[:, *columns]

    def _rows(self, chunk: dict[str, Any], rows: slice) -> Iterator[tuple[int, Tensor]]:
        width = math.prod(chunk["sizes"][1:])
        height = max(1, _READ_AT_ONCE // width)
        for row in range(rows.start, rows.stop, height):
            start, stop = (chunk["at"] + 4 * width * edge for edge in (row, min(row + height, rows.stop)))
            values = torch.frombuffer(bytearray(self.folder.read(chunk["file"], start, stop)), dtype=torch.float32)
            yield row, values.view(-1, *chunk["sizes"][1:])


def _box(offsets: torch.Size, sizes: torch.Size) -> Box:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
