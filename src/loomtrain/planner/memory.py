"""Each pipeline rank's memory, from its parameters and the traced costs of the model's parts."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from loomtrain.engine.spec import RunSpec
from loomtrain.kernels import Kernels
from loomtrain.optim.optimizers import state_per_weight
from loomtrain.parallel.pipeline_schedule import passes
from loomtrain.planner.choice import Choice, layers_of_rank
from loomtrain.planner.parameters import Count, RankParameters
from loomtrain.planner.trace import Tracer
from loomtrain.specs.chips.rates import Hardware

FP32_BYTES = 4

# malloc often cannot fit a tensor into the gap that one of its size has left. These two factors are
# fitted to runs on a CPU.
_HEAP_FOR_SHORT_LIVED = 1.5
_HEAP_FOR_UNCOMPILED = 1.3
# A pipeline repeats itself long before it has had so many micro-batches for each of its ranks.
_MICRO_BATCHES_TO_FILL = 4
_GENEROUS_BYTES_PER_NUMBER = 32


@dataclass(frozen=True)
class Memory:
    """The bytes of one pipeline rank."""

    layers: int
    weights: int
    gradients: int
    optimizer: int  # with the master weights, where those are a second copy
    activations: int = 0

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class _State(NamedTuple):
    """The bytes that some parameters take up on one rank."""

    weights: int
    gradients: int
    optimizer: int


class _Unreduced(NamedTuple):
    """The bytes of whole gradients that wait to be reduced, in each part's backward pass."""

    in_the_head: int
    in_a_block: int
    in_the_embedding: int


def upper_bound(spec: RunSpec, choice: Choice) -> int:
    """Return bytes far above a rank's need. It spares small runs the seconds that tracing takes."""
    model = spec.architecture
    weights = model.layers * model.block_parameters + 2 * model.embedding_parameters
    tokens = choice.micro_batch_size * spec.sequences_in_example * spec.fitted_length
    scores = model.heads * spec.fitted_length if model.attention_dropout else 0
    mlp_width = max(model.ffn_size, model.experts * model.expert_size)
    per_token = model.layers * (model.hidden_size + mlp_width + scores)
    activations = tokens * choice.layout.pp * per_token
    logits = min(tokens * model.vocab_size, Kernels.logits_per_chunk)
    return _GENEROUS_BYTES_PER_NUMBER * (weights + activations + logits)


@dataclass(frozen=True)
class MemoryModel:
    """Estimates the memory of one choice."""

    spec: RunSpec
    choice: Choice
    itemsize: int  # the bytes of a weight or an activation
    hardware: Hardware

    def without_activations(self, parameters: RankParameters) -> Memory:
        """Return the memory of a rank's state, which takes no tracing."""
        dense = self._state(parameters.dense, self._zero_ranks(experts=False))
        experts = self._state(parameters.experts, self._zero_ranks(experts=True))
        return Memory(
            layers=parameters.layers,
            weights=dense.weights + experts.weights + self._gather_buffers(parameters),
            gradients=dense.gradients + experts.gradients,
            optimizer=dense.optimizer + experts.optimizer,
        )

    def with_activations(self, pp_rank: int, parameters: RankParameters, tracer: Tracer) -> Memory:
        kept = self._most_kept(pp_rank, tracer)
        short_lived = self._short_lived(pp_rank, parameters, tracer)
        if self.hardware.is_cpu:
            short_lived *= _HEAP_FOR_SHORT_LIVED
            if not self.spec.config.compile.enabled:
                kept *= _HEAP_FOR_UNCOMPILED
        return replace(self.without_activations(parameters), activations=round(kept + short_lived))

    def _zero_ranks(self, experts: bool) -> int:
        """Return the number of ranks that share the state of the experts, or of all else."""
        if self.choice.zero_stage == 0:
            return 1
        return self.choice.layout.zero_ranks(experts)

    def _state(self, count: Count, zero_ranks: int) -> _State:
        zero_stage = self.choice.zero_stage if zero_ranks > 1 else 0
        has_masters = self.itemsize < FP32_BYTES  # in fp32, the weights are their own masters

        if zero_stage < 3:
            weights = self.itemsize * count.held
        elif has_masters:  # the master is then the only copy of a trained weight
            weights = self.itemsize * (count.held - count.trained) // zero_ranks
        else:
            weights = self.itemsize * count.held // zero_ranks

        gradients = FP32_BYTES * count.trained
        if zero_stage >= 2:
            gradients //= zero_ranks

        numbers_per_weight = state_per_weight(self.spec.config.model.optim)
        if has_masters:
            numbers_per_weight += 1
        optimizer = FP32_BYTES * numbers_per_weight * count.trained // zero_ranks
        return _State(weights, gradients, optimizer)

    def _gather_buffers(self, parameters: RankParameters) -> int:
        """Return the bytes into which ZeRO-3 gathers whole weights."""
        if self.choice.zero_stage < 3 or self._zero_ranks(experts=False) == 1:
            return 0
        block = parameters.largest_block.held
        end = max(parameters.embed.held, parameters.head.held) + parameters.tied.held
        if self.hardware.is_cpu:
            return self.itemsize * max(block, end)
        # Transfers overlap with arithmetic, so two blocks and an end are whole at once.
        return self.itemsize * (2 * block + end)

    @property
    def _examples(self) -> float:
        """A micro-batch's examples, as one context-parallel rank's share of their tokens."""
        return self.choice.micro_batch_size / self.choice.layout.cp

    @property
    def _tokens(self) -> int:
        return round(self._examples * self.spec.fitted_length)

    def _most_kept(self, pp_rank: int, tracer: Tracer) -> float:
        """Return the most that a rank keeps at any moment for backward passes still to come."""
        layout = self.choice.layout
        blocks = tracer.blocks(layout.tp, self.choice.recompute)
        kept_by_stage = []
        for stage in self.choice.stages:
            kept_by_stage.append(self._examples * sum(blocks[layer].kept for layer in stage))
        kept_by_stage[0] += tracer.ends(layout.tp, self._tokens).embed.kept

        micro_batches = min(self.choice.micro_batches, _MICRO_BATCHES_TO_FILL * layout.pp)
        most = 0.0
        for moment in _in_flight(pp_rank, layout.pp, layout.virtual_pp, micro_batches):
            kept = sum(kept_by_stage[stage] * count for stage, count in moment)
            most = max(most, kept)
        return most

    def _short_lived(self, pp_rank: int, parameters: RankParameters, tracer: Tracer) -> float:
        """Return the most that a rank needs beyond what it keeps, while one part computes."""
        layout = self.choice.layout
        blocks = tracer.blocks(layout.tp, self.choice.recompute)
        ends = tracer.ends(layout.tp, self._tokens)

        layers = layers_of_rank(self.choice.stages, pp_rank, layout.pp)
        traced = max(0, *(blocks[layer].peak - blocks[layer].kept for layer in layers))
        # A block's gradients are as large for any micro-batch. The rest grows with it.
        gradients = self.itemsize * parameters.largest_block.trained
        block = min(traced, gradients) + max(0, traced - gradients) * self._examples
        if layout.pp == 1 and not self.hardware.is_gpu:
            # The head's gradient of a tied weight waits for the embedding's.
            block += self.itemsize * parameters.tied.trained
        head = ends.head.peak if parameters.is_last else 0
        embed = ends.embed.peak if parameters.is_first else 0

        unreduced = self._unreduced_gradients(parameters)
        return max(
            head + unreduced.in_the_head,
            block + unreduced.in_a_block,
            embed + unreduced.in_the_embedding,
        )

    def _unreduced_gradients(self, parameters: RankParameters) -> _Unreduced:
        """Return what ZeRO-2 and ZeRO-3 have yet to reduce."""
        if self.choice.zero_stage < 2 or self._zero_ranks(experts=False) == 1:
            return _Unreduced(in_the_head=0, in_a_block=0, in_the_embedding=0)
        block = parameters.largest_block.trained
        head = parameters.whole_head.trained
        embed = parameters.whole_embed.trained
        if self.hardware.is_cpu:
            return _Unreduced(
                in_the_head=0,
                in_a_block=(self.itemsize + FP32_BYTES) * block,
                in_the_embedding=FP32_BYTES * embed,
            )
        # A reduction goes on beside the next part's backward pass.
        if self.hardware.is_gpu:  # where the products write their gradients in fp32 at once
            return _Unreduced(
                in_the_head=FP32_BYTES * head,
                in_a_block=FP32_BYTES * (block + max(block, head)),
                in_the_embedding=FP32_BYTES * embed,
            )
        return _Unreduced(
            in_the_head=0,
            in_a_block=self.itemsize * block + FP32_BYTES * max(2 * block, head),
            in_the_embedding=FP32_BYTES * (embed + block),
        )


@cache
def _in_flight(
    pp_rank: int, pp: int, virtual_pp: int, micro_batches: int
) -> set[frozenset[tuple[int, int]]]:
    """Return the moments of a rank's step, each as pairs of a stage and its live micro-batches."""
    live: Counter[int] = Counter()
    moments = set()
    for stage_pass in passes(pp_rank, pp, virtual_pp, micro_batches, training=True):
        live[stage_pass.stage] += -1 if stage_pass.backward else 1
        moments.add(frozenset(live.items()))
    return moments
