"""A rank's parameters in a few flat buffers: data parallelism and ZeRO-1 act on these, not on single tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loomtrain.layout import round_up
from loomtrain.models.vocabulary import Lookup
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.shards import Piece, Shard, extent

_ALIGNMENT = 256  # elements
_BUCKET_SIZE = 1 << 24


class Bucket:
    """Shards that are treated alike. The model's parameters are views of `weights`.

    `master` is the fp32 part that this rank updates: under ZeRO-1 its share, else all. In fp32 it is a view too,
    and frozen weights are their own master.
    """

    def __init__(self, shards: list[Shard], decays: bool, mesh: Mesh, dtype: torch.dtype, zero1: bool) -> None:
        self.shards, self.decays, self.mesh = shards, decays, mesh
        self.copies, self.trainable = shards[0].copies, shards[0].trainable
        self.starts = [0]
        for shard in shards:
            self.starts.append(self.starts[-1] + round_up(shard.size, _ALIGNMENT))
        size = round_up(self.starts.pop(), _ALIGNMENT * mesh.data.size)
        self.divided = zero1 and mesh.data.size > 1 and self.trainable
        self.share = slice(size // mesh.data.size * mesh.data.index, size // mesh.data.size * (mesh.data.index + 1))
        self.owned = self.share if self.divided else slice(0, size)

        self.weights = torch.zeros(size, dtype=dtype, device=mesh.device.place)
        self.master = self.weights[self.owned].float() if self.trainable else self.weights
        self.gradients = self.weights.new_zeros(size if self.trainable else 0, dtype=torch.float32)
        self.finish: Callable[[], Any] | None = None  # the reduction under way

    def views(self, flat: Tensor) -> list[Tensor]:
        places = zip(self.shards, self.starts, strict=True)
        return [flat[start : start + shard.size].view(extent(shard.box)) for shard, start in places]

    # Both of these take a tensor that is laid out as `master` is. A portable device would compile a graph for each
    # slice of it, so there the tensor crosses whole.

    def pieces(self, owned: Tensor) -> Iterator[Piece]:
        """Its boxes, to be read. No two ranks give the same element."""
        if self.is_first_copy:
            yield from self._boxes(owned.to("cpu", copy=True) if self.mesh.device.portable else owned, self.share)

    def fill(self, owned: Tensor, read: Callable[[Piece], Any]) -> None:
        target = torch.zeros(len(owned), dtype=owned.dtype) if self.mesh.device.portable else owned
        for piece in self._boxes(target, self.owned):
            read(piece)
        if target is not owned:
            owned.copy_(target)

    def _boxes(self, owned: Tensor, span: slice) -> Iterator[Piece]:
        for shard, start in zip(self.shards, self.starts, strict=True):
            first, stop = max(start, span.start), min(start + shard.size, span.stop)
            if first < stop:
                yield from shard.pieces(owned[first - self.owned.start : stop - self.owned.start], first - start)

    @property
    def is_first_copy(self) -> bool:
        return all(group.index == 0 for group in self.copies)

    def squares(self, owned: Tensor) -> Tensor:
        """This rank's term of a squared norm to which every element of the model adds once."""
        share = owned[self.share.start - self.owned.start : self.share.stop - self.owned.start]
        # By rows, because torch's norm of one long vector loses digits.
        return (
            torch.linalg.vector_norm(share.view(-1, _ALIGNMENT), dim=1, dtype=torch.float32).square().sum()
            * self.is_first_copy
        )

    def start_reduction(self) -> None:
        data = self.mesh.data
        if self.divided:
            self.finish = self.mesh.device.start_reduce_scatter(self.gradients.view(data.size, -1), data.handle)
        elif data.size > 1:
            self.finish = dist.all_reduce(self.gradients, group=data.handle, async_op=True).wait

    def finish_reduction(self) -> None:
        if self.finish is not None:
            self.finish()
            self.finish = None
        for group in self.copies:
            group.sum_(self.gradients[self.owned])

    def publish(self) -> None:
        """Bring the model's weights up to date with every rank's master."""
        if self.weights.dtype != self.master.dtype:
            self.weights[self.owned] = self.master
        if self.divided:
            self.mesh.device.all_gather(self.weights.view(self.mesh.data.size, -1), self.mesh.data.handle)


class Buckets:
    """Gives a cut model real parameters, and sums their gradients: over micro-batches in fp32, then over ranks."""

    def __init__(
        self, shards: list[Shard], decays: Callable[[str], bool], mesh: Mesh, dtype: torch.dtype, zero1: bool
    ) -> None:
        self.all = [Bucket(alike, decays(alike[0].name), mesh, dtype, zero1) for alike in _sorted(shards, decays)]
        self.trainable = [bucket for bucket in self.all if bucket.trainable]
        self._sums: dict[str, Tensor] = {}
        self._untouched: set[str] = set()
        self._in_a_pass = dict.fromkeys(self.trainable, 0)  # gradients that a micro-batch brings
        self._awaited: dict[Bucket, int] = {}  # gradients still to come, for buckets not yet being reduced
        for bucket in self.all:
            for shard, view in zip(bucket.shards, bucket.views(bucket.weights), strict=True):
                parameter = nn.Parameter(view, shard.trainable)
                for module, attribute in shard.holders:
                    setattr(module, attribute, parameter)
                if shard.trainable:
                    self._listen(bucket, shard, parameter)
        for bucket in self.trainable:
            self._sums |= zip((shard.name for shard in bucket.shards), bucket.views(bucket.gradients), strict=True)

    def expect(self, micro_batches: int) -> None:
        self._untouched = set(self._sums)
        self._awaited = {bucket: micro_batches * count for bucket, count in self._in_a_pass.items()}

    def reduce(self) -> None:
        for name in self._untouched:  # a short batch left this rank no example
            self._sums[name].zero_()
        for bucket in self._awaited:
            bucket.start_reduction()
        for bucket in self.trainable:
            bucket.finish_reduction()

    def fill(self, read: Callable[[Piece], Any]) -> None:
        """Set the weights. Each rank reads only what it owns."""
        for bucket in self.all:
            bucket.fill(bucket.master, read)
            bucket.publish()
            bucket.mesh.device.cut()

    def _listen(self, bucket: Bucket, shard: Shard, parameter: Tensor) -> None:
        sparse = bucket.mesh.device.sparse_gradients
        lookups = [module for module, _ in shard.holders if sparse and isinstance(module, Lookup)]
        for lookup in lookups:
            lookup.take_rows = partial(self._take_rows, bucket, shard.name)
        parameter.register_post_accumulate_grad_hook(partial(self._take, bucket, shard.name))
        self._in_a_pass[bucket] += len(lookups) + (len(lookups) < len(shard.holders))

    def _take(self, bucket: Bucket, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        if name in self._untouched:
            self._sums[name].copy_(parameter.grad)
        else:
            self._sums[name] += parameter.grad
        parameter.grad = None
        self._arrived(bucket, name)

    def _take_rows(self, bucket: Bucket, name: str, rows: Tensor, gradients: Tensor) -> None:
        if name in self._untouched:
            self._sums[name].zero_()
        self._sums[name].index_add_(0, rows, gradients.float())
        self._arrived(bucket, name)

    def _arrived(self, bucket: Bucket, name: str) -> None:
        self._untouched.discard(name)
        self._awaited[bucket] -= 1
        # Reduce during the last backward pass, always in the same order, so that the ranks' collectives match.
        while self._awaited and self._awaited[first := next(iter(self._awaited))] == 0:
            del self._awaited[first]
            first.start_reduction()


def _sorted(shards: list[Shard], decays: Callable[[str], bool]) -> list[list[Shard]]:
    """Lists of like shards, in the order in which a backward pass completes them."""
    lists: list[list[Shard]] = []
    filling: dict[Any, list[Shard]] = {}
    for shard in reversed(shards):
        kind = (shard.trainable, decays(shard.name), *(tuple(group.ranks) for group in shard.copies))
        if kind not in filling or sum(each.size for each in filling[kind]) + shard.size > _BUCKET_SIZE:
            filling[kind] = []
            lists.append(filling[kind])
        filling[kind].append(shard)
    place = {shard.name: index for index, shard in enumerate(shards)}
    return sorted(lists, key=lambda alike: -place[alike[-1].name])
