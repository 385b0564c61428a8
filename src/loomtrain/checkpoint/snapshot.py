"""One rank's part of a checkpoint, on its way to the disk. docs/architecture.md has its format."""

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from loomtrain.checkpoint.manifest import INDEX, MANIFEST, RANK_FILE, STATE, write_manifest
from loomtrain.checkpoint.tensors import save_tensors
from loomtrain.collectives.group import Group
from loomtrain.optim.sharded import ShardedOptimizer
from loomtrain.parallel.bucket import Bucket
from loomtrain.parallel.data_parallel import Buckets
from loomtrain.parallel.sharding import Placement, TensorChunk
from loomtrain.utils.storage import Checksum, Folder

# A tensor is stored as KIND/NAME. The other kinds are the optimizer's, such as `exp_avg/`.
WEIGHTS = "weights/"
MODEL_FILE_PREFIX = "tokenizer."  # of each file that an export copies

Named = TypeVar("Named", TensorChunk, Placement)


@dataclass(frozen=True)
class RankTensors:
    """The weights and the optimizer state that one rank saves."""

    chunks: list[TensorChunk]
    placements: list[Placement]
    counters: dict[str, float]  # the optimizer's, which are the same for every bucket


@dataclass(frozen=True)
class Snapshot:
    tensors: RankTensors
    # Only the first rank has these.
    state: dict[str, Any] = field(default_factory=dict)  # for state.json
    files: dict[str, bytes] = field(default_factory=dict)

    def would_write(self, name: str) -> bool:
        """Tell whether a save of this run, in any layout, has such a file. Ask the first rank."""
        is_of_every_save = name in (MANIFEST, INDEX, STATE) or bool(RANK_FILE.fullmatch(name))
        return is_of_every_save or name in self.files

    def staged(self, staging: dict[Any, Tensor]) -> "Snapshot":
        """Return a copy in the host's memory, which training cannot change.

        `staging` holds that memory between saves, since new memory is ten times slower.
        """
        copies = []
        for chunk in self.tensors.chunks:
            key = (chunk.name, str(chunk.slices))
            if key not in staging:
                staging[key] = torch.empty_like(chunk.tensor, device="cpu")
            staging[key].copy_(chunk.tensor)
            copies.append(replace(chunk, tensor=staging[key]))
        return replace(self, tensors=replace(self.tensors, chunks=copies))

    def write(self, folder: Folder, group: Group) -> None:
        """Write the checkpoint. Every rank must call this."""
        checksums = save_tensors(self.tensors.chunks, folder, group, self.tensors.placements)
        group.on_first_rank(lambda: self._complete(folder, checksums))

    def _complete(self, folder: Folder, index_checksums: dict[str, Checksum]) -> None:
        """Write the small files, and last the manifest, which makes the folder a checkpoint."""
        files = self.files | {STATE: json.dumps(self.state, indent=1).encode()}
        checksums = dict(index_checksums)
        for name, content in files.items():
            checksums[name] = folder.write_bytes(name, content)
        write_manifest(folder, checksums)


def stored_name(model_file: str) -> str:
    """Return the name under which a checkpoint, which has no subfolders, keeps a model's file."""
    return MODEL_FILE_PREFIX + model_file.replace("/", "%2F")


def with_prefix(prefix: str, parts: Iterable[Named]) -> list[Named]:
    return [replace(part, name=prefix + part.name) for part in parts]


def weight_chunks(buckets: Buckets) -> list[TensorChunk]:
    """Return this rank's master weights. The model's bf16 weights are these, rounded."""
    chunks = []
    for bucket in buckets.all:
        chunks += with_prefix(WEIGHTS, bucket.chunks(bucket.master))
    return chunks


def tensors_to_save(
    buckets: Buckets, optimizer: ShardedOptimizer | None, in_base: Container[str]
) -> RankTensors:
    """Collect this rank's tensors, without copying them.

    The parameters that are named by `in_base` are left out if they are frozen.
    """
    chunks: list[TensorChunk] = []
    placements: list[Placement] = []
    counters: dict[str, float] = {}
    for bucket in buckets.all:
        saved_names = {shard.name for shard in bucket.shards}
        if not bucket.trainable:
            saved_names = {name for name in saved_names if name not in in_base}
        if not saved_names:
            continue

        flat_tensors = {WEIGHTS: bucket.master}
        for kind, value in _optimizer_state(bucket, optimizer).items():
            if value.ndim > 0:
                flat_tensors[f"{kind}/"] = value
            elif kind not in counters:
                counters[kind] = value.cpu().item()

        saved_placements = [part for part in bucket.placements() if part.name in saved_names]
        for prefix, flat in flat_tensors.items():
            saved_chunks = [part for part in bucket.chunks(flat) if part.name in saved_names]
            chunks += with_prefix(prefix, saved_chunks)
            placements += with_prefix(prefix, saved_placements)
    return RankTensors(chunks, placements, counters)


def _optimizer_state(bucket: Bucket, optimizer: ShardedOptimizer | None) -> dict[str, Tensor]:
    if optimizer is None or not bucket.trainable:
        return {}
    state = optimizer.state.get(bucket.master, {})
    return {kind: value for kind, value in state.items() if value is not None}
