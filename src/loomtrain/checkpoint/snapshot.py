"""What a checkpoint holds, from a rank's buckets and optimizer and back. docs/checkpoints.md has the format."""

import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from loomtrain.checkpoint.manifest import MANIFEST, write_manifest
from loomtrain.checkpoint.tensors import TensorReader, save_tensors
from loomtrain.errors import UserError
from loomtrain.parallel.buckets import Buckets
from loomtrain.parallel.mesh import Group
from loomtrain.parallel.shards import Piece
from loomtrain.storage import Folder

STATE = "state.json"
WEIGHTS = "weights/"
TOKENIZER = "tokenizer."  # before the name of each of its files


@dataclass(frozen=True)
class Snapshot:
    pieces: list[Piece]  # this rank's share
    state: dict[str, Any]
    files: dict[str, bytes]

    def detached(self, room: dict[Any, torch.Tensor]) -> "Snapshot":
        """A copy that training can no longer change. `room` is kept between saves: new memory is ten times slower."""
        copies = []
        for piece in self.pieces:
            if (key := (piece.name, str(piece.box))) not in room:
                room[key] = torch.empty_like(piece.tensor, device="cpu")
            copies.append(replace(piece, tensor=room[key].copy_(piece.tensor)))
        return replace(self, pieces=copies)

    def write(self, folder: Folder, group: Group) -> None:
        seals = save_tensors(self.pieces, folder, group)
        if group.index == 0:
            for name, content in (self.files | {STATE: json.dumps(self.state, indent=1).encode()}).items():
                seals[name] = folder.write(name, lambda content=content: [content])  # type: ignore[misc]
            write_manifest(folder, seals)


def named(prefix: str, pieces: Any) -> list[Piece]:
    return [replace(piece, name=prefix + piece.name) for piece in pieces]


def weight_pieces(buckets: Buckets) -> list[Piece]:
    """The masters. The model's bf16 weights are these, rounded, so they are not stored again."""
    return [piece for bucket in buckets.all for piece in named(WEIGHTS, bucket.pieces(bucket.master))]


def optimizer_state(buckets: Buckets, optimizer: torch.optim.Optimizer) -> tuple[list[Piece], dict[str, float]]:
    """Its moments, and its counters, which are the same for every bucket."""
    pieces, counters = [], {}
    for bucket in buckets.trainable:
        for kind, value in optimizer.state.get(bucket.master, {}).items():
            if value is not None and value.ndim:
                pieces += named(f"{kind}/", bucket.pieces(value))
            elif value is not None:
                counters[kind] = value.cpu().item()
    return pieces, counters


class Checkpoint:
    """One that was written earlier, in any layout."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.state: dict[str, Any] = json.loads(folder.read(STATE))

    @cached_property
    def tensors(self) -> TensorReader:
        return TensorReader(self.folder)

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in json.loads(self.folder.read(MANIFEST))["files"] if name.startswith(TOKENIZER)]
        return {name.removeprefix(TOKENIZER): self.folder.read(name) for name in names if "/" not in name}

    def has(self, piece: Piece) -> bool:
        return WEIGHTS + piece.name in self.tensors.index

    def read_weights(self, piece: Piece) -> None:
        shape = self.tensors.shape(WEIGHTS + piece.name) if self.has(piece) else None
        if shape != piece.shape:
            raise UserError(
                f"{self.folder} is of another model: its {piece.name} is {list(shape) if shape else 'missing'}, and "
                f"this one's is {list(piece.shape)}. Use the model settings of its config.yaml."
            )
        self.tensors.read(piece, WEIGHTS)

    def restore_optimizer(self, buckets: Buckets, optimizer: torch.optim.Optimizer) -> None:
        moments = sorted({name.partition("/")[0] for name in self.tensors.index} - {WEIGHTS[:-1]})
        for bucket in buckets.trainable:
            state = optimizer.state[bucket.master]
            for kind, value in self.state["optimizer"]["counters"].items():
                state[kind] = bucket.master.new_tensor(value)
            for kind in moments:
                state[kind] = torch.zeros_like(bucket.master)
                bucket.fill(state[kind], partial(self.tensors.read, prefix=f"{kind}/"))
            bucket.mesh.device.cut()
