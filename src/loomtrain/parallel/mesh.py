"""The process groups of one rank."""

from datetime import timedelta

import torch.distributed as dist

from loomtrain.collectives.group import Group
from loomtrain.config.layout import Layout
from loomtrain.devices.base import Device


class Mesh:
    """All ranks must create it at the same point, since they create their groups together."""

    def __init__(self, layout: Layout, rank: int, device: Device, kv_heads: int, timeout: float) -> None:
        self.layout, self.rank, self.device, self.timeout = layout, rank, device, timedelta(seconds=timeout)
        everyone = list(range(layout.world_size))
        self.alone = Group([rank], 0)
        self.world = Group(everyone, rank)
        self.tp = self._new_group(layout.tensor_groups())
        self.dp = self._new_group(layout.data_groups())
        self.kv_replicas = self._new_group(layout.tensor_groups(max(1, layout.tp // kv_heads)))
        # The first and the last pipeline stage, which both hold a tied embedding.
        self.embedding = self._new_group([sorted({ranks[0], ranks[-1]}) for ranks in layout.pipeline_groups()])
        self.cpu = self._new_group([everyone], "gloo")
        self.checkpoint = self._new_group([everyone], "gloo")  # an async save must not cross the step's collectives
        line = next(ranks for ranks in layout.pipeline_groups() if rank in ranks)
        self.pp = Group(line, line.index(rank))  # it only sends and receives, which the default group does
        # A device that cannot send has a group for each two neighbours. Interleaving joins the last to the first.
        self.neighbours: dict[int, Group] = {}
        for first in range((layout.pp - (layout.virtual_pp == 1 or layout.pp == 2)) * device.portable):
            pairs = [sorted([ranks[first], ranks[(first + 1) % layout.pp]]) for ranks in layout.pipeline_groups()]
            pair = self._new_group(pairs)
            self.neighbours |= {other: pair for other in pair.ranks if other != rank}

    def _new_group(self, partition: list[list[int]], backend: str | None = None) -> Group:
        if len(partition[0]) == 1:
            return self.alone
        mine, options = self.alone, None if backend else self.device.group_options(partition, self.layout.world_size)
        for ranks in partition:
            handle = dist.new_group(ranks, self.timeout, backend, options)
            if self.rank in ranks:
                mine = Group(ranks, ranks.index(self.rank), handle)
        return mine
