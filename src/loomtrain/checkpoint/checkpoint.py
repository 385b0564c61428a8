"""A checkpoint that was written earlier, in any layout, opened for reading."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Protocol

import torch
from torch import Tensor

from loomtrain.checkpoint.manifest import read_manifest
from loomtrain.checkpoint.meta import CheckpointMeta, read_meta
from loomtrain.checkpoint.snapshot import MODEL_FILE_PREFIX, WEIGHTS
from loomtrain.checkpoint.tensors import TensorReader
from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.models.lora import Lora
from loomtrain.optim.sharded import ShardedOptimizer
from loomtrain.parallel.bucket import Bucket
from loomtrain.parallel.data_parallel import Buckets
from loomtrain.parallel.sharding import TensorChunk, full_slices
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.utils.storage import Folder


class FrozenWeights(Protocol):
    """The base model of a LoRA run. Its checkpoints refer to it, rather than copy its weights."""

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return a parameter's shape, or None if the base lacks it."""

    def read(self, chunk: TensorChunk) -> None:
        """Fill the chunk's tensor."""


# Finds the base that a checkpoint's metadata names. interop/base_model.py makes one.
OpenBase = Callable[[Folder, CheckpointMeta], FrozenWeights]


class Checkpoint:
    """Reading a tensor verifies it, and may raise CorruptCheckpoint."""

    def __init__(self, folder: Folder, open_base: OpenBase) -> None:
        self.folder = folder
        self.meta = read_meta(folder)
        self._open_base = open_base

    @classmethod
    def checked(
        cls, folder: Folder, group: Group, open_base: OpenBase, deep: bool = True
    ) -> "Checkpoint":
        """Open a checkpoint once each rank has verified its share of the files.

        Without `deep`, the tensors must not be read.
        """
        group.all_succeed(
            lambda: read_manifest(folder).check_share(group.rank, group.size, with_tensors=deep)
        )
        checkpoint = cls(folder, open_base)
        group.all_succeed(lambda: checkpoint.tensors.check_sizes(group))
        return checkpoint

    @property
    def architecture(self) -> Architecture:
        return self.meta.model.architecture

    @property
    def head(self) -> Head:
        return self.meta.model.head

    @property
    def lora(self) -> Lora | None:
        return Lora(**self.meta.model.lora) if self.meta.model.lora else None

    @cached_property
    def tensors(self) -> TensorReader:
        return TensorReader(self.folder)

    @cached_property
    def base(self) -> FrozenWeights | None:
        """Open the base model, if the frozen weights are to be read from there."""
        base = self.meta.model.base
        if base is None or not base.holds_frozen_weights:
            return None
        return self._open_base(self.folder, self.meta)

    def model_files(self) -> dict[str, bytes]:
        """Return the files that an export copies, by relative path.

        A stranger's checkpoint may name a path outside the export's folder. That is left out.
        """
        files = {}
        for name in read_manifest(self.folder).files:
            if not name.startswith(MODEL_FILE_PREFIX) or "/" in name:
                continue
            path = PurePosixPath(name.removeprefix(MODEL_FILE_PREFIX).replace("%2F", "/"))
            if not path.is_absolute() and ".." not in path.parts:
                files[str(path)] = self.folder.read(name)
        return files

    def check_weights(self, group: Group) -> None:
        """Read every stored weight, to raise now what a later read would. All ranks call this."""
        names = [name for name in self.tensors.index if name.startswith(WEIGHTS)]

        def read_share() -> None:
            for name in names[group.rank :: group.size]:
                self.tensors.full_tensor(name)

        group.all_succeed(read_share)

    def has_weight(self, name: str) -> bool:
        return self._shape_of(name) is not None

    def weight(self, name: str) -> Tensor:
        """Read a full parameter in fp32. A tied one goes by its first name."""
        if self._stores(name):
            return self.tensors.full_tensor(WEIGHTS + name)
        # The run trained with the base's weights rounded to its own precision.
        shape = self._shape_of(name) or ()
        tensor = torch.empty(shape, dtype=getattr(torch, self.meta.model.dtype))
        self.read_weights(TensorChunk(name, shape, full_slices(shape), tensor))
        return tensor.float()

    def read_weights(self, chunk: TensorChunk) -> None:
        """Fill the chunk's tensor, from this checkpoint or from its base."""
        chunk = self._as_stored(chunk)
        shape = self._shape_of(chunk.name)
        if shape != chunk.shape:
            found = list(shape) if shape else "missing"
            raise UserError(
                f"{self.folder} holds a different model: its {chunk.name} is {found}, and this "
                f"one's is {list(chunk.shape)}. Use the model settings of its config.yaml."
            )
        if self._stores(chunk.name):
            self.tensors.read(chunk, WEIGHTS)
        elif self.base:
            self.base.read(chunk)

    def restore_optimizer(self, buckets: Buckets, optimizer: ShardedOptimizer) -> None:
        """Give the optimizer this rank's part of the stored state. Every rank must call this."""

        def read_all() -> list[dict[str, Tensor]]:
            return [self._read_optimizer_state(bucket) for bucket in buckets.trainable]

        states = buckets.mesh.object_group.all_succeed(read_all)
        for bucket, state in zip(buckets.trainable, states, strict=True):
            optimizer.state[bucket.master].update(state)

    def _read_optimizer_state(self, bucket: Bucket) -> dict[str, Tensor]:
        state = {}
        for kind, count in self.meta.optimizer_counters.items():
            state[kind] = bucket.master.new_tensor(count)
        for kind in self._kinds_of_optimizer_state:
            state[kind] = torch.zeros_like(bucket.master)
            bucket.load(state[kind], partial(self._read_optimizer_chunk, kind))
        return state

    @cached_property
    def _kinds_of_optimizer_state(self) -> list[str]:
        names = [name for name in self.tensors.index if not name.startswith(WEIGHTS)]
        return sorted({name.partition("/")[0] for name in names})

    def _read_optimizer_chunk(self, kind: str, chunk: TensorChunk) -> None:
        self.tensors.read(self._as_stored(chunk), f"{kind}/")

    def _stores(self, name: str) -> bool:
        return WEIGHTS + name in self.tensors.index

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        if self._stores(name):
            return self.tensors.shape(WEIGHTS + name)
        return self.base.shape_of(name) if self.base else None

    def _as_stored(self, chunk: TensorChunk) -> TensorChunk:
        """Let an LM head that is no longer tied go on from a copy of the embedding."""
        was_tied = self.architecture.tied and self.head is Head.LM
        if was_tied and chunk.name == "head.output.weight":
            return replace(chunk, name="embed.tokens.weight")
        return chunk
