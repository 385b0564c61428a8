"""What the engine asks of a device, with the answers that suit most."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain import torch_private
from loomtrain.devices.attention import Attention, fused_kernel

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Device(ABC):
    name: ClassVar[str]
    backend: ClassVar[str]  # of the process group
    logits_at_once: ClassVar[int] = 1 << 27  # how many the head computes in one chunk

    compile_note: ClassVar[str]  # what compiling ahead needs of the machine

    place: torch.device

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        """Take this rank's device and set the process up for it."""
        self.local_rank = local_rank

    @staticmethod
    @abstractmethod
    def present() -> bool:
        """Whether the machine has the hardware, usable or not."""

    @staticmethod
    @abstractmethod
    def count() -> int:
        """The ranks that `trainer.devices=auto` starts. Raises UserError where the device cannot be used."""

    @staticmethod
    @abstractmethod
    def memory(local_ranks: int) -> int:
        """The bytes that one rank can have."""

    @abstractmethod
    def target(self) -> str:
        """What compiled graphs are made for."""

    @abstractmethod
    def computes_bf16(self) -> bool: ...

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed dropout."""

    @abstractmethod
    def peak_bytes(self) -> int: ...

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        return None

    def use_compile_cache(self, folder: Path) -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
        torch_private.configure_inductor()

    def compile(self, function: Callable[..., Any], instead: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """With `instead`, a call only compiles, and then calls that in place of the graph."""
        backend = torch_private.inductor_then(instead) if instead else "inductor"
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def attention(self, lengths: Sequence[int], causal: bool) -> Attention:
        """Attention within each of the sequences that lie end to end in a micro-batch."""
        return Attention(lengths, causal, fused_kernel, self.place)

    def all_gather(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        """Fill every row of `parts` from the rank of that number."""
        _all_gather(parts.view(-1), parts[group.rank()].view(-1), group=group)

    def start_reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> dist.Work:
        """Start to sum each row of `parts` on the rank of that number. The other rows are left undefined."""
        return _reduce_scatter(parts[group.rank()].view(-1), parts.view(-1), group=group, async_op=True)

    def reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        """The sum over ranks of this rank's row, leaving `parts` as it is."""
        mine = torch.empty_like(parts[0])
        _reduce_scatter(mine.view(-1), parts.view(-1), group=group)
        return mine
