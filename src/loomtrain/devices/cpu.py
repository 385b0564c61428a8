"""The CPU, with the collectives, the attention and the dropout that are quickest there."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain.devices import dropout
from loomtrain.devices.attention import fused_kernel, with_all_heads
from loomtrain.devices.base import Device
from loomtrain.devices.board import Board
from loomtrain.devices.portable import Portable
from loomtrain.hardware import host_memory, host_peak_bytes
from loomtrain.layout import Layout
from loomtrain.torch_private import cpu_computes_bf16

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _kernel(query: Tensor, key: Tensor, value: Tensor, real: Tensor | None, causal: bool, rate: float) -> Tensor:
    """With dropout torch has no fused kernel here, and its plain one spends most of its time drawing the mask."""
    if rate == 0:
        return fused_kernel(query, key, value, real, causal, rate)
    key, value = with_all_heads(query, key, value)
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if causal:
        real = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if real is not None:
        scores += torch.where(real, 0.0, -torch.inf)
    return (scores.softmax(-1) * dropout.kept(scores, rate).view(torch.uint8)) @ value / (1 - rate)


class Cpu(Device):
    name = "cpu"
    backend = "gloo"
    compile_note = "The graphs serve nodes with this kind of CPU and as many cores."
    logits_at_once = 1 << 25  # with fewer than some 500 rows, the products are a seventh slower
    recomputes_elementwise = sparse_gradients = True
    kernel = staticmethod(_kernel)

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        self.place, self.local_ranks = torch.device("cpu"), local_ranks
        self.boards: dict[dist.ProcessGroup, Board] = {}
        if not self.portable:
            self.drop = dropout.drop
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, min(cores // local_ranks, torch.get_num_threads())))
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            # glibc gives large blocks back at once, and each step would fault the same pages in again.
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)

    @classmethod
    def prepare_node(cls, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        """Any number of ranks can share the cores."""

    @staticmethod
    def count() -> int:
        return 1

    @staticmethod
    def memory(local_ranks: int) -> int:
        return host_memory() // local_ranks

    def target(self) -> str:
        return f"cpu ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads a rank)"

    def computes_bf16(self) -> bool:
        return cpu_computes_bf16()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def peak_bytes(self) -> int:
        return host_peak_bytes()

    def join(self, group: dist.ProcessGroup, timeout: float) -> None:
        hosts = {rank // self.local_ranks for rank in dist.get_process_group_ranks(group)}
        if len(hosts) == 1 and not self.portable and (board := Board.of(group, timeout)):
            self.boards[group] = board

    # Between hosts, gloo's own all-gather and reduce-scatter take several times as long as these.

    def all_gather(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        if board := self.boards.get(group):
            return board.all_gather(parts)
        for work in [dist.broadcast(part, group=group, group_src=i, async_op=True) for i, part in enumerate(parts)]:
            work.wait()

    def start_reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> Callable[[], Any] | None:
        if board := self.boards.get(group):  # no core is free to begin it
            return partial(board.reduce_scatter, parts, parts[board.index])
        return dist.all_reduce(parts, group=group, async_op=True).wait

    def reduce_scatter(self, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        if board := self.boards.get(group):
            board.reduce_scatter(parts, mine := torch.empty_like(parts[0]))
            return mine
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received.sum(0)


class PortableCpu(Portable, Cpu):
    """`trainer.portable=true`: the code that Trainium, Gaudi and TPU run, on gloo."""

    reduce_scatter = Device.reduce_scatter
    sparse_gradients = Device.sparse_gradients
