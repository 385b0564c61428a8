"""ZeRO-2 and ZeRO-3: a rank keeps only its part of the gradients, and at stage 3 of the weights.

Buckets end where a unit does: the embedding, a block or the head. Hooks around the units, outside
the compiled halves, reduce the gradients of the unit that has just run and gather the weights of
the next. All ranks of a data group must therefore run the same passes.

On a device that wants few and large collectives, a unit's matrices share one bucket. Vectors, such
as norms and biases, are too small to be worth any collective in a pass, and stay as under ZeRO-1.
"""

import math
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor, nn

from loomtrain.kernels import gradient_fusion
from loomtrain.models.base import Block, Model
from loomtrain.parallel.bucket import Bucket
from loomtrain.parallel.data_parallel import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sharding import Shard, shard_model
from loomtrain.parallel.zero_buckets import Zero2Bucket, Zero3Bucket

Unit = nn.Module


def create_buckets(
    model: Model,
    mesh: Mesh,
    stages: list[range],
    dtype: torch.dtype,
    *,
    zero_stage: int,
    decay_norms: bool,
) -> Buckets:
    """Cut a meta model down to this rank's `stages` and shards, and give it real parameters.

    Their values are still to be loaded. A `zero_stage` of 0 is plain data parallelism.
    """
    shards = shard_model(model, mesh, stages)
    if zero_stage >= 2 and mesh.layout.zero_ranks() > 1:
        return ShardedBuckets(
            model, stages, shards, mesh, dtype, zero_stage=zero_stage, decay_norms=decay_norms
        )
    return Buckets(shards, mesh, dtype, zero1=zero_stage >= 1, decay_norms=decay_norms)


class ShardedBuckets(Buckets):
    """The buckets of a rank under ZeRO-2 or ZeRO-3, and the hooks that drive them."""

    in_lockstep = True

    def __init__(
        self,
        model: Model,
        stages: list[range],
        shards: list[Shard],
        mesh: Mesh,
        dtype: torch.dtype,
        *,
        zero_stage: int,
        decay_norms: bool,
    ) -> None:
        self.zero_stage = zero_stage
        self._large_buckets = mesh.device.capabilities.large_buckets
        units = model.units(layer for stage in stages for layer in stage)
        self._unit_of: dict[nn.Module, Unit] = {}
        for unit in units:
            self._unit_of |= dict.fromkeys(unit.modules(), unit)
        super().__init__(shards, mesh, dtype, zero1=True, decay_norms=decay_norms)

        self._with_sharded_gradients = [
            bucket for bucket in self.trainable if isinstance(bucket, Zero2Bucket)
        ]
        self._gradients_of: dict[Unit, list[Zero2Bucket]] = {unit: [] for unit in units}
        for sharded in self._with_sharded_gradients:
            for unit in self._users(sharded.shards[0]):
                self._gradients_of[unit].append(sharded)
        self._weights_of: dict[Unit, list[Zero3Bucket]] = {unit: [] for unit in units}
        for bucket in self.all:
            if isinstance(bucket, Zero3Bucket):
                for unit in self._users(bucket.shards[0]):
                    self._weights_of[unit].append(bucket)

        # Where a collective cannot run beside a pass, working ahead would only cost memory.
        dense = next(bucket for bucket in self.all if bucket.data is mesh.dense.zero)
        self._works_ahead = dense.collectives is not None and dense.collectives.overlaps
        self._gathered: list[Zero3Bucket] = []
        # Those that may have got gradients since the last move.
        self._filling: list[Zero2Bucket] = []
        self._reducing: list[Zero2Bucket] = []

        for sharing in self._units_that_share_a_buffer(model, units):
            self._place_in_one_buffer(sharing)
        self._claims_of = {unit: self._claims | self._sharded_claims(unit) for unit in units}
        for stage in stages:
            self._hook_units(model.units(stage), ends_with_head=model.last_layer in stage)

    def start_step(self, micro_batches: int) -> None:
        super().start_step(micro_batches)
        for bucket in self._with_sharded_gradients:
            bucket.gradients.zero_()

    def finish_grad_sync(self) -> None:
        self._filling = self._with_sharded_gradients
        self._move_on(needed=[], prefetched=[])
        super().finish_grad_sync()

    # During the passes.

    def _hook_units(self, units: list[Unit], ends_with_head: bool) -> None:
        """Have `_enter` called before each forward and backward pass of one stage's units."""
        preceding_units = [None, *units[:-1]]
        following_units = [*units[1:], None]
        for unit, preceding, following in zip(units, preceding_units, following_units, strict=True):
            if ends_with_head and following is None:
                # The head stays gathered for the task's loss and for its own backward pass, which
                # every schedule runs next. So the unit to fetch ahead is the one before it.
                unit.register_forward_pre_hook(partial(self._enter, unit, preceding))
            else:
                unit.register_forward_pre_hook(partial(self._enter, unit, following))
                unit.register_forward_hook(partial(self._hook_backward_pass, preceding))

    def _hook_backward_pass(
        self, preceding: Unit | None, unit: Unit, inputs: object, output: Tensor
    ) -> None:
        # The gradient of a unit's output arrives just before its backward pass.
        if output.requires_grad:
            output.register_hook(partial(self._enter, unit, preceding))

    def _enter(self, unit: Unit, next_unit: Unit | None, *hook_arguments: object) -> None:
        """Prepare for a unit's forward or backward pass. `next_unit` is expected after it."""
        prefetched = []
        if self._works_ahead and next_unit is not None:
            prefetched = self._weights_of[next_unit]
        self._move_on(self._weights_of[unit], prefetched)
        self._filling = self._gradients_of[unit]
        if self._is_in_step:
            # One unit's at a time, since under ZeRO-3 other units' weights take the same places.
            gradient_fusion.offer_sums(self._claims_of[unit])

    def _move_on(self, needed: list[Zero3Bucket], prefetched: list[Zero3Bucket]) -> None:
        """Reduce the gradients made so far, and hold the weights of only those buckets."""
        wanted = needed + prefetched
        for weights in self._gathered:
            if weights not in wanted:
                weights.release()
        self._gathered = wanted

        for bucket in self._reducing:
            bucket.wait_for_reduction()

        # The gathers start first, since a GPU runs a group's collectives one after another.
        for weights in wanted:
            weights.start_gather()
        self._reducing = [bucket for bucket in self._filling if bucket.has_gradients]
        for bucket in self._reducing:
            bucket.start_reduction()
            if not self._works_ahead:
                bucket.wait_for_reduction()

        for weights in needed:
            weights.finish_gather()

    # Where the gathered weights lie.

    def _units_that_share_a_buffer(self, model: Model, units: list[Unit]) -> list[list[Unit]]:
        """Group the units so that no two of a group are ever gathered at once."""
        if not self._works_ahead:
            return [units]
        # Neighbours are gathered together.
        even_blocks = [block for layer, block in model.blocks.items() if int(layer) % 2 == 0]
        odd_blocks = [block for layer, block in model.blocks.items() if int(layer) % 2 == 1]
        ends = [unit for unit in units if not isinstance(unit, Block)]
        return [even_blocks, odd_blocks, ends]

    def _place_in_one_buffer(self, units: list[Unit]) -> None:
        """Allocate a buffer that is large enough for any one of those units.

        It is kept for good: allocating and freeing memory of this size would fragment a CPU's heap.
        """
        starts: dict[Zero3Bucket, int] = {}
        size = 0
        for unit in units:
            # A tied embedding comes first, so that it has the same place in both of its units.
            tied_first = sorted(self._weights_of[unit], key=self._count_users, reverse=True)
            end = 0
            for bucket in tied_first:
                starts[bucket] = end
                end += bucket.size
            size = max(size, end)
        if not starts:
            return

        any_bucket = next(iter(starts))
        buffer = any_bucket.master.new_zeros(size, dtype=any_bucket.dtype)
        for bucket, start in starts.items():
            bucket.place(buffer[start : start + bucket.size])

    def _users(self, shard: Shard) -> frozenset[Unit]:
        """Return the units that use a shard: one, or for a tied embedding two."""
        return frozenset(self._unit_of[holder.module] for holder in shard.holders)

    def _count_users(self, bucket: Bucket) -> int:
        return len(self._users(bucket.shards[0]))

    # How the buckets differ from those of ZeRO-1.

    def _capacity(self, shard: Shard) -> float:
        return math.inf if self._large_buckets else super()._capacity(shard)

    def _stays_whole(self, shard: Shard) -> bool:
        return self._large_buckets and len(shard.shape) == 1

    def _kind(self, shard: Shard) -> Hashable:
        if self._stays_whole(shard):
            return super()._kind(shard)
        return super()._kind(shard), self._users(shard)

    def _bucket_class(self, shard: Shard) -> type[Bucket]:
        if shard.data.size == 1:  # experts may have no ranks to be sharded across
            return Bucket
        if self._stays_whole(shard):
            return Bucket
        if self.zero_stage == 3:
            return Zero3Bucket
        return Zero2Bucket if shard.trainable else Bucket

    def _register_hooks(self, bucket: Bucket) -> None:
        if not isinstance(bucket, Zero2Bucket):
            super()._register_hooks(bucket)
            return
        # Dense gradients stay on the parameters until the bucket takes them.
        for index, shard in enumerate(bucket.shards):
            for embedding in self._sparse_embeddings(shard):
                embedding.register_sparse_gradient_hook(partial(bucket.keep_rows, index))
            self._lend_to_lm_head(shard, partial(bucket.lend, index))

    def _sharded_claims(self, unit: Unit) -> dict[gradient_fusion.Place, gradient_fusion.Claim]:
        """Return how kernels find the sums of a unit's weights. Those must have been placed."""
        claims: dict[gradient_fusion.Place, gradient_fusion.Claim] = {}
        if not self.mesh.device.kernels.fuses_all_gradients:
            return claims
        for bucket in self._gradients_of[unit]:
            for index, shard in enumerate(bucket.shards):
                if len(shard.holders) == 1:
                    place = gradient_fusion.place_of(bucket.view(bucket.weights, index))
                    claims[place] = partial(bucket.lend, index)
        return claims
