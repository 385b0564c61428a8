"""A bucket: many parameters in one flat tensor, so that one collective serves them all.

    weights     | shard | shard |   shard   | padding |     the model's parameters are views of it
    gradients   | shard | shard |   shard   | padding |     fp32 sums
    partitions  |  rank 0  |  rank 1  |  rank 2  | ... |    equal, whatever shards they cut through

Under ZeRO-1, each data-parallel rank gets the summed gradients of its own partition, and updates
only those weights. The ranks then all-gather the weights.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loomtrain.collectives.backends import Collectives
from loomtrain.collectives.group import wait_for
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sharding import Placement, ReadChunk, Shard, TensorChunk, shape_of_slices
from loomtrain.utils.arithmetic import round_up

Wait = Callable[[], object]  # returns once a collective that was started has ended

_ALIGNMENT = 256  # each shard and each partition starts at a multiple of this many elements


class ParamGroup(Enum):
    """The parameters to which the optimizer applies the same settings."""

    DECAYED = auto()
    UNDECAYED = auto()


class Bucket:
    """Shards that are treated alike, laid end to end. This class is for ZeRO-1 and for no ZeRO.

    `master` is the fp32 copy of the weights that this rank updates: under ZeRO its partition, and
    else all of them. In an fp32 run it is a view of `weights`, and frozen weights are their own
    master. It covers `span` of the bucket, and its gradient is `gradients[owned]`.
    """

    def __init__(
        self,
        shards: list[Shard],
        group: ParamGroup,
        mesh: Mesh,
        dtype: torch.dtype,
        collectives: Collectives | None,
    ) -> None:
        """`collectives` are those of the shards' data group, and None without ZeRO."""
        self.shards = shards
        self.group = group
        self.mesh = mesh
        self.collectives = collectives
        # These three are the same for all of the shards.
        self.data = shards[0].data
        self.replicas = shards[0].replicas
        self.trainable = shards[0].trainable

        self._shapes = [torch.Size(shape_of_slices(shard.slices)) for shard in shards]
        self.starts = []  # of the shards
        end = 0
        for shard in shards:
            self.starts.append(end)
            end += round_up(shard.size, _ALIGNMENT)
        self.size = round_up(end, _ALIGNMENT * self.data.size)
        self.partition_size = self.size // self.data.size
        partition_start = self.partition_size * self.data.rank
        self.partition = slice(partition_start, partition_start + self.partition_size)

        self.pending_reduction: Wait | None = None
        self._allocate(dtype)

    def _allocate(self, dtype: torch.dtype) -> None:
        if self.collectives is not None and self.trainable:
            self.span = self.partition
        else:
            self.span = slice(0, self.size)
        self.owned = self.span
        self._allocate_weights(dtype)
        gradients_size = self.size if self.trainable else 0
        self.gradients = self.weights.new_zeros(gradients_size, dtype=torch.float32)

    def _allocate_weights(self, dtype: torch.dtype) -> None:
        self.weights = torch.zeros(self.size, dtype=dtype, device=self.mesh.device.torch_device)
        self.master = self.weights[self.span].float() if self.trainable else self.weights
        self.parameters = [nn.Parameter(view, self.trainable) for view in self.views(self.weights)]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each shard's part of a tensor that is laid out as `weights` is, in its shape."""
        return [self.view(flat, index) for index in range(len(self.shards))]

    def view(self, flat: Tensor, shard_index: int) -> Tensor:
        start = self.starts[shard_index]
        shape = self._shapes[shard_index]
        return flat[start : start + shape.numel()].view(shape)

    @property
    def is_first_replica(self) -> bool:
        """Whether this rank speaks for all that hold the same shards, outside the data group."""
        return all(group.rank == 0 for group in self.replicas)

    # Summing the gradients over ranks.

    def start_reduction(self) -> None:
        """Start to sum the gradients over the data group."""
        if self.collectives is not None:
            by_rank = self.gradients.view(self.data.size, -1)
            self.pending_reduction = self.collectives.start_reduce_scatter(by_rank)
        elif self.data.size > 1:
            work = dist.all_reduce(self.gradients, group=self.data.handle, async_op=True)
            self.pending_reduction = partial(wait_for, work)

    def wait_for_reduction(self) -> None:
        if self.pending_reduction is not None:
            self.pending_reduction()
            self.pending_reduction = None

    def finish_reduction(self) -> None:
        """Wait for the data group's sum, and add the terms of the replicas."""
        self.wait_for_reduction()
        for group in self.replicas:
            group.all_reduce(self.gradients[self.owned])

    # Bringing the model's weights up to date.

    @property
    def rounded(self) -> Tensor | None:
        """The model's bf16 copy of `master`, or None where it has no separate copy."""
        if self.weights.dtype == self.master.dtype:
            return None
        return self.weights[self.span]

    def round_master(self) -> None:
        if self.rounded is not None:
            self.weights[self.span] = self.master

    def all_gather_params(self) -> None:
        """Bring the model's weights up to date with every rank's part of them."""
        wait = self.start_all_gather_params()
        if wait is not None:
            wait()

    def start_all_gather_params(self) -> Wait | None:
        if self.collectives is None or not self.trainable:
            return None
        return self.collectives.start_all_gather(self.weights.view(self.data.size, -1))

    # Norms. `owned` is a tensor that is laid out as `master` is, here and below.

    def row_norms(self, owned: Tensor) -> Tensor:
        """Return the norms of short runs of this rank's partition.

        torch's norm of one long vector would lose digits.
        """
        start = self.partition.start - self.span.start
        partition = owned[start : start + self.partition_size]
        return torch.linalg.vector_norm(partition.view(-1, _ALIGNMENT), dim=1, dtype=torch.float32)

    def squared_parameter_norm(self, of_master: float | None) -> Tensor:
        """Return this rank's term of the model's squared norm, in which no element counts twice.

        Where the optimizer has already taken the squared norm `of_master`, that saves a pass over
        memory, unless other ranks hold the same `master`.
        """
        if not self.is_first_replica:
            return self.master.new_zeros((), dtype=torch.float32)
        if of_master is None or self.span != self.partition:
            return self.row_norms(self.master).square().sum()
        return torch.tensor(of_master)

    # Saving and loading. A device that compiles every operation would make a graph for each
    # slice, so there a tensor crosses to or from the host whole.

    def chunks(self, owned: Tensor) -> Iterator[TensorChunk]:
        """Yield the chunks that this rank must save. No two ranks give the same element."""
        if not self.is_first_replica:
            return
        if self.mesh.device.capabilities.compiles_every_operation:
            owned = owned.to("cpu", copy=True)
        yield from self._chunks(owned, self.partition)

    def placements(self) -> Iterator[Placement]:
        """Say where the chunks of the whole data group are saved. Only its first rank yields."""
        if not self.is_first_replica or self.data.rank != 0:
            return
        ranks = self.data.ranks
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else self.mesh.tp.size
        run, gap = _first_gap(ranks, stride)
        for shard, start in zip(self.shards, self.starts, strict=True):
            yield Placement(
                name=shard.name,
                shape=shard.shape,
                slices=shard.slices,
                start=start,
                partition=self.partition_size,
                rank=ranks[0],
                stride=stride,
                run=run,
                gap=gap,
            )

    def load(self, owned: Tensor, read: ReadChunk) -> None:
        """Fill `owned` by calling `read` for each of its chunks."""
        if not self.mesh.device.capabilities.compiles_every_operation:
            for chunk in self._chunks(owned, self.span):
                read(chunk)
            return
        on_host = torch.zeros(len(owned), dtype=owned.dtype)
        for chunk in self._chunks(on_host, self.span):
            read(chunk)
        owned.copy_(on_host)
        self.mesh.device.mark_step()

    def _chunks(self, owned: Tensor, wanted: slice) -> Iterator[TensorChunk]:
        """Yield the chunks of `owned` that lie in the `wanted` range of the bucket."""
        for shard, shard_start in zip(self.shards, self.starts, strict=True):
            start = max(shard_start, wanted.start)
            stop = min(shard_start + shard.size, wanted.stop)
            if start < stop:
                elements = owned[start - self.span.start : stop - self.span.start]
                yield from shard.chunks(elements, start - shard_start)


def _first_gap(ranks: list[int], stride: int) -> tuple[int, int]:
    """Return after how many ranks the even stride is first broken, and by how much."""
    for index, rank in enumerate(ranks):
        gap = rank - (ranks[0] + index * stride)
        if gap != 0:
            return index, gap
    return 1, 0
