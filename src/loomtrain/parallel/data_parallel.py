"""Data parallelism and ZeRO-1. They act on a few flat buckets, and not on single tensors."""

from collections import Counter
from collections.abc import Hashable
from functools import partial

import torch

from loomtrain.collectives.backends import Collectives
from loomtrain.kernels import gradient_fusion
from loomtrain.models.embedding import VocabParallelEmbedding
from loomtrain.models.lm_head import VocabParallelLinear
from loomtrain.parallel.bucket import Bucket, ParamGroup
from loomtrain.parallel.gradient_accumulator import GradientAccumulator
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sharding import ReadChunk, Shard

_BUCKET_SIZE = 1 << 24  # in elements; a larger shard gets a bucket to itself
_LONE_BUCKET_FACTOR = 4  # how much larger a GPU's buckets are if no other rank shares them


class Buckets:
    """Gives a sharded meta model real parameters, and sums their gradients.

    The gradients are summed over the micro-batches in fp32, and then over the ranks. A step calls
    `start_step`, runs its passes, and calls `finish_grad_sync`.
    """

    in_lockstep = False  # whether a pass has collectives among the data-parallel ranks

    def __init__(
        self, shards: list[Shard], mesh: Mesh, dtype: torch.dtype, *, zero1: bool, decay_norms: bool
    ) -> None:
        self.mesh = mesh
        self.specs = {shard.name: shard.spec for shard in shards}
        self._decay_norms = decay_norms
        self.all = self._create_buckets(shards, dtype, zero1)
        self.trainable = [bucket for bucket in self.all if bucket.trainable]

        self._is_in_step = False
        self._accumulators: list[GradientAccumulator] = []
        self._claims: dict[gradient_fusion.Place, gradient_fusion.Claim] = {}
        self._gradients_per_micro_batch: Counter[Bucket] = Counter()
        # For each bucket that is not yet being reduced, how many gradients are still to come.
        self._awaited: dict[Bucket, int] = {}
        for bucket in self.all:
            self._give_to_model(bucket)
            if bucket.trainable:
                self._register_hooks(bucket)

    def start_step(self, micro_batches: int) -> None:
        self._is_in_step = True
        for accumulator in self._accumulators:
            accumulator.start_step()
        gradient_fusion.offer_sums(self._claims)
        self._awaited = {
            bucket: micro_batches * count
            for bucket, count in self._gradients_per_micro_batch.items()
        }

    def finish_grad_sync(self) -> None:
        """Leave in each bucket's `gradients[owned]` the sum over all micro-batches and ranks."""
        self._is_in_step = False
        gradient_fusion.withdraw_sums()
        for accumulator in self._accumulators:
            accumulator.finish_step()
        for bucket in self._awaited:
            bucket.start_reduction()
        for bucket in self.trainable:
            bucket.finish_reduction()

    def load_params(self, read: ReadChunk) -> None:
        """Set the weights. Every rank must call this, and reads only what it owns."""

        def load_masters() -> None:
            for bucket in self.all:
                bucket.load(bucket.master, read)

        self.mesh.object_group.all_succeed(load_masters)
        for bucket in self.all:
            bucket.round_master()
            bucket.all_gather_params()
            self.mesh.device.mark_step()

    def _create_buckets(self, shards: list[Shard], dtype: torch.dtype, zero1: bool) -> list[Bucket]:
        # Dense parameters have one data group, and experts may have another.
        collectives: dict[int, Collectives] = {}  # by the group's id
        for shard in shards:
            if zero1 and shard.data.size > 1 and id(shard.data) not in collectives:
                collectives[id(shard.data)] = self.mesh.device.collectives(shard.data)

        buckets = []
        for contents in self._assign_to_buckets(shards):
            first = contents[0]
            bucket_class = self._bucket_class(first)
            group = self._param_group(first)
            of_data = collectives.get(id(first.data))
            buckets.append(bucket_class(contents, group, self.mesh, dtype, of_data))
        return buckets

    def _assign_to_buckets(self, shards: list[Shard]) -> list[list[Shard]]:
        """Return the contents of the buckets, in the order in which a backward pass fills them."""
        all_contents = []
        filling: dict[Hashable, list[Shard]] = {}  # by kind
        filled_size: Counter[Hashable] = Counter()
        for shard in reversed(shards):
            kind = self._kind(shard)
            if kind not in filling or filled_size[kind] + shard.size > self._capacity(shard):
                filling[kind] = []
                filled_size[kind] = 0
                all_contents.append(filling[kind])
            filling[kind].append(shard)
            filled_size[kind] += shard.size

        # A bucket's gradients are complete with that of its last shard, the model's earliest.
        place_in_model = {shard.name: index for index, shard in enumerate(shards)}
        all_contents.sort(key=lambda contents: place_in_model[contents[-1].name], reverse=True)
        return all_contents

    def _capacity(self, shard: Shard) -> float:
        """Return how many elements fill a bucket of such shards."""
        # Small buckets let a reduction start early. Where there is none, they only cost launches.
        if shard.data.size == 1 and self.mesh.device.capabilities.large_buckets:
            return _LONE_BUCKET_FACTOR * _BUCKET_SIZE
        return _BUCKET_SIZE

    def _kind(self, shard: Shard) -> Hashable:
        """Return what shards must have in common to share a bucket."""
        ranks = tuple(tuple(group.ranks) for group in (shard.data, *shard.replicas))
        return shard.trainable, self._param_group(shard), ranks

    def _param_group(self, shard: Shard) -> ParamGroup:
        if shard.spec.decays(self._decay_norms):
            return ParamGroup.DECAYED
        return ParamGroup.UNDECAYED

    def _bucket_class(self, shard: Shard) -> type[Bucket]:
        return Bucket

    def _give_to_model(self, bucket: Bucket) -> None:
        """Replace the model's meta parameters with the bucket's."""
        static_shapes = self.mesh.device.capabilities.static_shapes
        for shard, parameter in zip(bucket.shards, bucket.parameters, strict=True):
            for holder in shard.holders:
                setattr(holder.module, holder.attribute, parameter)
                if isinstance(holder.module, VocabParallelLinear) and not static_shapes:
                    # The loss sums this gradient in fp32, so it need not pass through bf16.
                    parameter.grad_dtype = None

    def _register_hooks(self, bucket: Bucket) -> None:
        """Have each gradient of the bucket's parameters added to its sum as it arrives."""
        totals = bucket.views(bucket.gradients)
        for shard, parameter, total in zip(bucket.shards, bucket.parameters, totals, strict=True):
            accumulator = GradientAccumulator(total, partial(self._on_gradient, bucket))
            self._accumulators.append(accumulator)

            sparse_embeddings = self._sparse_embeddings(shard)
            for embedding in sparse_embeddings:
                embedding.register_sparse_gradient_hook(accumulator.add_rows)
                self._gradients_per_micro_batch[bucket] += 1

            # Autograd adds up the gradients of all other holders, such as a tied LM head, into one.
            parameter.register_post_accumulate_grad_hook(accumulator.add)
            if len(shard.holders) > len(sparse_embeddings):
                self._gradients_per_micro_batch[bucket] += 1

            lend = partial(accumulator.lend, parameter)
            if self.mesh.device.kernels.fuses_gradients and len(shard.holders) == 1:
                self._claims[gradient_fusion.place_of(parameter)] = lend
            self._lend_to_lm_head(shard, lend)

    def _lend_to_lm_head(self, shard: Shard, lend: gradient_fusion.Claim) -> None:
        """If the shard is the LM head's weight, let the head add to its sum."""
        if not self.mesh.device.kernels.fuses_all_gradients:
            return
        for module, attribute in shard.holders:
            if isinstance(module, VocabParallelLinear) and attribute == "weight":
                module.borrow_gradient_sum = partial(self._only_in_a_step, lend)

    def _only_in_a_step(self, lend: gradient_fusion.Claim) -> gradient_fusion.GradientSum | None:
        # The head adds in its forward pass, and a callback may run one between steps.
        return lend() if self._is_in_step else None

    def _sparse_embeddings(self, shard: Shard) -> list[VocabParallelEmbedding]:
        """Return the holders of a shard that give the gradients of single rows."""
        if not self.mesh.device.kernels.sparse_embedding_grad:
            return []
        modules = [holder.module for holder in shard.holders]
        return [module for module in modules if isinstance(module, VocabParallelEmbedding)]

    def _on_gradient(self, bucket: Bucket) -> None:
        """Start to reduce the buckets that are complete, while the last backward pass goes on.

        They start in a fixed order, so that the ranks' collectives match.
        """
        self._awaited[bucket] -= 1
        if self._awaited[bucket] > 0:
            return
        while self._awaited:
            first = next(iter(self._awaited))
            if self._awaited[first] != 0:
                return
            del self._awaited[first]
            first.start_reduction()
