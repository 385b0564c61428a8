"""What a checkpoint holds, from a rank's buckets and optimizer and back. docs/checkpoints.md has the format."""

import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import torch

from loomtrain.checkpoint.manifest import MANIFEST, write_manifest
from loomtrain.checkpoint.tensors import TensorReader, save_tensors
from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.families.family import Head
from loomtrain.parallel.data_parallel import Buckets
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils.storage import Folder

STATE = "state.json"
WEIGHTS = "weights/"
_MODEL_FILE = "tokenizer."  # before the name of each file that an export copies


@dataclass(frozen=True)
class Snapshot:
    chunks: list[TensorChunk]  # of this rank
    state: dict[str, Any]
    files: dict[str, bytes]

    def staged(self, staging: dict[Any, torch.Tensor]) -> "Snapshot":
        """A copy that training cannot change. `staging` is kept between saves: new memory is ten times slower."""
        copies = []
        for chunk in self.chunks:
            if (key := (chunk.name, str(chunk.slices))) not in staging:
                staging[key] = torch.empty_like(chunk.tensor, device="cpu")
            copies.append(replace(chunk, tensor=staging[key].copy_(chunk.tensor)))
        return replace(self, chunks=copies)

    def write(self, folder: Folder, group: Group) -> None:
        checksums = save_tensors(self.chunks, folder, group)
        if group.rank == 0:
            for name, content in (self.files | {STATE: json.dumps(self.state, indent=1).encode()}).items():
                checksums[name] = folder.write(name, lambda content=content: [content])  # type: ignore[misc]
            write_manifest(folder, checksums)


def stored_name(model_file: str) -> str:
    """A checkpoint has no subfolders."""
    return _MODEL_FILE + model_file.replace("/", "%2F")


def with_prefix(prefix: str, chunks: Any) -> list[TensorChunk]:
    return [replace(chunk, name=prefix + chunk.name) for chunk in chunks]


def weight_chunks(buckets: Buckets) -> list[TensorChunk]:
    """The master weights. The model's bf16 weights are these, rounded, so they are not stored again."""
    return [chunk for bucket in buckets.all for chunk in with_prefix(WEIGHTS, bucket.chunks(bucket.master))]


def optimizer_state(buckets: Buckets, optimizer: torch.optim.Optimizer) -> tuple[list[TensorChunk], dict[str, float]]:
    """Its state tensors, and its step counters, which are the same for every bucket."""
    chunks, counters = [], {}
    for bucket in buckets.trainable:
        for kind, value in optimizer.state.get(bucket.master, {}).items():
            if value is not None and value.ndim:
                chunks += with_prefix(f"{kind}/", bucket.chunks(value))
            elif value is not None:
                counters[kind] = value.cpu().item()
    return chunks, counters


class Checkpoint:
    """One that was written earlier, in any layout."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.state: dict[str, Any] = json.loads(folder.read(STATE))

    @cached_property
    def tensors(self) -> TensorReader:
        return TensorReader(self.folder)

    @property
    def head(self) -> Head:
        return Head.CLASSIFICATION if self.state["model"]["classifies"] else Head.LM

    def model_files(self) -> dict[str, bytes]:
        """By relative path, which never leaves the folder that they are written to."""
        names = [name for name in json.loads(self.folder.read(MANIFEST))["files"] if name.startswith(_MODEL_FILE)]
        paths = {
            name: PurePosixPath(name.removeprefix(_MODEL_FILE).replace("%2F", "/")) for name in names if "/" not in name
        }
        safe = {name: path for name, path in paths.items() if not path.is_absolute() and ".." not in path.parts}
        return {str(path): self.folder.read(name) for name, path in safe.items()}

    def weight(self, name: str) -> torch.Tensor:
        """A full parameter, in fp32, by its first name."""
        return self.tensors.full_tensor(WEIGHTS + name)

    def has_weight(self, name: str) -> bool:
        return WEIGHTS + name in self.tensors.index

    def has(self, chunk: TensorChunk) -> bool:
        return WEIGHTS + chunk.name in self.tensors.index

    def read_weights(self, chunk: TensorChunk) -> None:
        shape = self.tensors.shape(WEIGHTS + chunk.name) if self.has(chunk) else None
        if shape != chunk.shape:
            raise UserError(
                f"{self.folder} holds a different model: its {chunk.name} is {list(shape) if shape else 'missing'}, "
                f"and this one's is {list(chunk.shape)}. Use the model settings of its config.yaml."
            )
        self.tensors.read(chunk, WEIGHTS)

    def restore_optimizer(self, buckets: Buckets, optimizer: torch.optim.Optimizer) -> None:
        kinds = sorted({name.partition("/")[0] for name in self.tensors.index} - {WEIGHTS[:-1]})
        for bucket in buckets.trainable:
            state = optimizer.state[bucket.master]
            for kind, value in self.state["optimizer"]["counters"].items():
                state[kind] = bucket.master.new_tensor(value)
            for kind in kinds:
                state[kind] = torch.zeros_like(bucket.master)
                bucket.load(state[kind], partial(self.tensors.read, prefix=f"{kind}/"))
            bucket.mesh.device.mark_step()
