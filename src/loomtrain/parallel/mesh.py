"""One rank's place in the layout, and the groups that it belongs to."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from loomtrain.devices.base import Device
from loomtrain.layout import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    ranks: list[int]
    index: int
    handle: Any = None  # the process group

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)
        return tensor

    def collect(self, value: T) -> list[T]:
        """Every rank's Python value. For groups of hosts only."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def from_first(self, decide: Callable[[], T]) -> T:
        """What the first rank decides, on all of them. For groups of hosts only."""
        value: list[Any] = [decide() if self.index == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(value, self.ranks[0], group=self.handle)
        return value[0]


class Mesh:
    """Every rank must make it at the same point, since groups are made together."""

    def __init__(self, layout: Layout, rank: int, device: Device, kv_heads: int, timeout: float) -> None:
        self.layout, self.rank, self.device, self.timeout = layout, rank, device, timedelta(seconds=timeout)
        everyone = list(range(layout.world))
        self.alone = Group([rank], 0)
        self.world = Group(everyone, rank)  # no handle: the default group
        self.tensor = self._among(layout.tensor_groups())
        self.data = self._among(layout.data_groups())
        for group in (self.tensor, self.data):
            if group.handle is not None:
                device.join(group.handle, timeout)
        self.kv_copies = self._among(layout.tensor_groups(max(1, layout.tp // kv_heads)))
        self.ends = self._among([sorted({ranks[0], ranks[-1]}) for ranks in layout.pipeline_groups()])
        self.hosts = self._among([everyone], "gloo")
        self.savers = self._among([everyone], "gloo")  # a background save must not cross the step's collectives
        line = next(ranks for ranks in layout.pipeline_groups() if rank in ranks)
        self.pipeline = Group(line, line.index(rank))  # it only sends and receives, which the world's group does
        # A device that cannot send has a group for each two neighbours. Interleaving joins the last to the first.
        self.neighbours: dict[int, Group] = {}
        for first in range((layout.pp - (layout.chunks == 1 or layout.pp == 2)) * device.portable):
            pairs = [sorted([ranks[first], ranks[(first + 1) % layout.pp]]) for ranks in layout.pipeline_groups()]
            pair = self._among(pairs)
            self.neighbours |= {other: pair for other in pair.ranks if other != rank}

    def _among(self, partition: list[list[int]], backend: str | None = None) -> Group:
        if len(partition[0]) == 1:
            return self.alone
        mine, options = self.alone, None if backend else self.device.group_options(partition, self.layout.world)
        for ranks in partition:
            handle = dist.new_group(ranks, self.timeout, backend, options)
            if self.rank in ranks:
                mine = Group(ranks, ranks.index(self.rank), handle)
        return mine
