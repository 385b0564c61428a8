"""What Trainium, Gaudi and TPU all demand: fixed shapes, four collectives, and no sending or receiving."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain import torch_private
from loomtrain.devices.base import Device, all_gather_single


class Portable(Device):
    portable = True
    compile_note = "It is a trial of a few steps, so it takes the ranks and the data of the real run."

    # No collective here has an input that lies within its output.

    def all_gather(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        all_gather_single(parts.view(-1), parts[group.rank()].flatten().clone(), group=group)

    def start_reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        parts[group.rank()] = self.reduce_scatter(parts, group)


class Vendor(Portable):
    """A plug-in with a compiler and a cache of its own, which environment.py has told where to lie."""

    forks = False
    own_cache = True
    compiler: ClassVar[str]  # torch.compile's backend
    whole_graphs: ClassVar[bool] = True

    def computes_bf16(self) -> bool:
        return True

    def target(self) -> str:
        return self.name

    def compile(self, function: Callable[..., Any], instead: Callable[..., Any] | None = None) -> Callable[..., Any]:
        torch_private.allow_many_graphs()
        return torch.compile(function, backend=self.compiler, fullgraph=self.whole_graphs, dynamic=False)

    def graph_counts(self) -> tuple[int, int]:
        return torch_private.graphs_traced(), 0  # which of them the vendor's cache had is not told
