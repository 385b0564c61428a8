"""What the engine asks of a device, with the answers that suit most."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from loomtrain import torch_private
from loomtrain.config import Config
from loomtrain.devices.attention import Attention, GridAttention, fused_kernel
from loomtrain.errors import UserError
from loomtrain.layout import Grid, Layout
from loomtrain.operations import Attend, Drop

# torch 2.13 renamed both.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Device(ABC):
    name: ClassVar[str]
    backend: ClassVar[str]  # of the process group
    logits_at_once: ClassVar[int] = 1 << 27  # how many the head computes in one chunk
    compile_note: ClassVar[str]  # what compiling ahead needs of the machine
    portable: ClassVar[bool] = False  # see portable.py
    forks: ClassVar[bool] = True  # whether a rank may be forked from a process that has imported torch
    compiles_blocks: ClassVar[bool] = True  # with torch.compile
    recomputes_elementwise: ClassVar[bool] = False  # in compiled blocks, which then keep about a quarter less
    sparse_gradients: ClassVar[bool] = False  # the embedding's are summed row by row
    own_cache: ClassVar[bool] = False  # of compiled graphs

    kernel = staticmethod(fused_kernel)
    place: torch.device

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        """Take this rank's device. The process group comes first: Neuron's fails if the runtime has been started."""
        self.local_rank = local_rank
        self.recompute: Callable[..., Any] = partial(checkpoint, use_reentrant=False)
        self.drop: Drop = functional.dropout
        torch_private.recompute_elementwise(self.recomputes_elementwise)

    @classmethod
    def require(cls, config: Config) -> None:
        """Refuse what this kind of device cannot do."""
        if config.model.optim.name == "fused_adam":
            raise UserError(f"model.optim.name=fused_adam is for CUDA, and this is {cls.name}. Use adamw, its equal.")

    @classmethod
    def prepare_node(cls, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        """Before the ranks connect: in the process that starts them, or in each if a launcher did."""
        if local_ranks > (here := cls.count()):
            raise UserError(
                f"This node has {here} {cls.name} devices for {local_ranks} ranks. Lower trainer.devices or the "
                "launcher's count, or let every rank see all of the node's devices."
            )

    @staticmethod
    def rendezvous(usual: str) -> str:
        """The process group's `init_method`."""
        return usual

    @staticmethod
    def group_options(partition: list[list[int]], ranks: int) -> Any:
        """The `pg_options` for each group of a partition."""
        return None

    @staticmethod
    def trial_command() -> list[str]:
        """A program under which a trial that compiles must be started again."""
        return []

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

    def cut(self) -> None:
        """Where operations are only recorded: end the graph here and start it, without waiting for it."""
        return

    def after_first_step(self) -> None:
        return

    def after_trial(self) -> None:
        return

    def graph_counts(self) -> tuple[int, int]:
        """The graphs that this process compiled, and those that it took from a cache."""
        return torch_private.graph_counts()

    def use_compile_cache(self, folder: Path) -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
        torch_private.configure_inductor()

    def compile(self, function: Callable[..., Any], instead: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """With `instead`, a call only compiles, and then calls that in place of the graph."""
        backend = torch_private.inductor_then(instead) if instead else "inductor"
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def attention(self, lengths: Sequence[int], causal: bool, grid: Grid | None = None) -> Attend:
        """Attention within each of the sequences that lie end to end in a micro-batch."""
        if grid:
            return GridAttention(lengths, causal, self.kernel, self.place, grid)
        return Attention(lengths, causal, self.kernel, self.place)

    def join(self, group: dist.ProcessGroup, timeout: float) -> None:
        """Called by all of a group that will gather and scatter, before it does."""
        return

    def all_gather(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        """Fill every row of `parts` from the rank of that number."""
        all_gather_single(parts.view(-1), parts[group.rank()].view(-1), group=group)

    def start_reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> Callable[[], Any] | None:
        """Start to sum each row of `parts` on the rank of that number, and return what finishes it.

        The other rows are left undefined.
        """
        return _reduce_scatter(parts[group.rank()].view(-1), parts.view(-1), group=group, async_op=True).wait

    def reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        """The sum over ranks of this rank's row, leaving `parts` as it is."""
        mine = torch.empty_like(parts[0])
        _reduce_scatter(mine.view(-1), parts.view(-1), group=group)
        return mine
