"""A node's CPU."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.specs.chips.datasheets import host_memory
from loomtrain.specs.devices import DEVICES, PORTABLE, Capabilities
from loomtrain.specs.layout import Layout

if TYPE_CHECKING:
    from loomtrain.devices.ranks.cpu import CpuRank

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class Cpu(Device):
    """With `trainer.portable=true` it runs the code that Trainium, Gaudi and TPU run, on gloo."""

    spec = DEVICES["cpu"]
    backend = "gloo"
    shared = True
    compile_note = (
        "The graphs can be used on nodes with this kind of CPU and the same number of cores."
    )

    def __init__(self, config: Config, compile_only: bool = False) -> None:
        super().__init__(config, compile_only)
        # Whether to use the C++ kernels. `build_kernels` gives that up if they cannot be built.
        self.own_attention = config.compile.cpu_attention and not config.trainer.portable

    @property
    def capabilities(self) -> Capabilities:
        if self.config.trainer.portable:
            return PORTABLE
        return self.spec.capabilities

    def environment(self) -> dict[str, str]:
        """Make torch ask for huge pages, where the kernel gives them only on request.

        torch then also aligns its blocks to pages, and the many short-lived blocks of an
        uncompiled run would fragment the heap. So only a compiled run asks.
        """
        if not self.config.compile.enabled or not _huge_pages_need_a_request():
            return {}
        return {"THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "1")}

    def count(self) -> int:
        return 1

    def memory(self, local_ranks: int) -> int:
        return host_memory() // local_ranks

    def prepare_node(self, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        from loomtrain.utils.torch_private import import_compiler

        if self.config.compile.enabled:
            import_compiler()  # once, for all the processes that are forked from this one
        self.build_kernels()

    def build_kernels(self) -> None:
        from loomtrain.kernels import native

        if self.own_attention:
            self.own_attention = native.build()

    def setup(self, local_rank: int, local_ranks: int) -> "CpuRank":
        from loomtrain.devices.ranks.cpu import take_cpu

        return take_cpu(self.config, self.capabilities, local_rank, local_ranks, self.own_attention)


def _huge_pages_need_a_request() -> bool:
    return _HUGE_PAGES.exists() and "[madvise]" in _HUGE_PAGES.read_text()
