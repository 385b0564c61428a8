"""What the engine asks of a rank's device, with the answers that suit most."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from loomtrain.collectives.backends import Collectives
from loomtrain.collectives.group import Group
from loomtrain.config import Config
from loomtrain.kernels import Kernels
from loomtrain.resolve.device import trains_in_bf16
from loomtrain.specs.devices import Capabilities
from loomtrain.utils import torch_private


class GraphCounts(NamedTuple):
    compiled: int  # by this process
    cached: int  # taken from a cache


@dataclass(frozen=True)
class RankDevice(ABC):
    """The device that one rank has taken, with the kernels and collectives that suit it."""

    # The back end of torch.compile, or None where the device compiles by itself.
    compile_backend: ClassVar[str | None] = "inductor"
    fullgraph: ClassVar[bool] = True  # whether a compiled region must be a single graph

    name: str
    capabilities: Capabilities
    local_rank: int
    torch_device: torch.device
    supports_bf16: bool  # natively, not by emulation
    kernels: Kernels
    collectives: Callable[[Group], Collectives]  # all of the group's ranks must call it together

    def dtype_for(self, config: Config) -> torch.dtype:
        """Return the dtype in which a run of that config computes on this device."""
        if trains_in_bf16(config, self.supports_bf16):
            return torch.bfloat16
        return torch.float32

    # While a run is built:

    def group_options(self, partition: list[list[int]], ranks: int) -> dict[str, Any] | None:
        """Return torch's `pg_options` for the groups of a partition of that many ranks."""
        return None

    def expect_lengths(self, fixed: bool) -> None:
        """Tell the device whether all sequences will have one length."""
        return

    def expect_attention_dropout(self, rate: float) -> None:
        """Tell the device what share of its weights attention will drop in training."""
        return

    def compile_target(self) -> str:
        """Describe the hardware for which compiled graphs are made."""
        return self.name

    # While it trains:

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the generator from which dropout draws."""

    def mark_step(self) -> None:
        """End a graph of lazy tensors here and launch it, without waiting for it."""
        return

    def after_first_step(self) -> None:
        return

    def after_warmup(self) -> None:
        """Finish what the warm-up run of `loomtrain compile` began, before the process ends."""
        return

    # For the run's summary:

    @abstractmethod
    def peak_bytes(self) -> int:
        """Return the most memory that this rank has held."""

    def peak_reserved_bytes(self) -> int:
        """Return the most that its allocator has taken from the device, gaps included."""
        return self.peak_bytes()

    def peak_bf16_flops(self) -> float | None:
        """Return the vendor's figure for one rank, if it is known."""
        return None

    def graph_counts(self) -> GraphCounts:
        if self.compile_backend == "inductor":
            return GraphCounts(*torch_private.graph_counts())
        # A vendor's cache does not report its hits.
        return GraphCounts(compiled=torch_private.graphs_traced(), cached=0)
