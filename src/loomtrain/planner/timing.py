"""The seconds of a training step, from its FLOPs and bytes, and the hardware's rates.

A product with a matrix of n parameters takes 2n FLOPs for each token. The backward pass takes as
many for the input's gradient, and as many again for the matrix's if it is trained.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from loomtrain.engine.fake_rank import target_share
from loomtrain.engine.spec import RunSpec
from loomtrain.planner.choice import Choice
from loomtrain.planner.memory import FP32_BYTES
from loomtrain.planner.network import Network
from loomtrain.planner.parameters import Count, RankParameters
from loomtrain.specs.chips.rates import Hardware
from loomtrain.specs.families.family import Head
from loomtrain.utils.arithmetic import ceil_div

Seconds = dict[str, float]  # by what they are spent on

# The host's seconds in Python.
_COMPILED_BLOCK = 1.2e-3  # for its forward and its backward pass
_EAGER_BLOCK = 2.2e-3
_RECOMPUTED_BLOCK_FACTOR = 1.3
_REST_OF_MICRO_BATCH = 2.5e-3
_REST_OF_STEP = 3e-3
# On a GPU the host also launches kernels and collectives. These are what each adds to a block.
_GPU_BLOCK = 0.3e-3
_GPU_ZERO = {2: 0.3e-3, 3: 0.6e-3}  # by its stage
_GPU_COLLECTIVE = 0.2e-3  # of tensor, context or expert parallelism
_GPU_EXPERTS = 2.5e-3
_GPU_RECOMPUTED_BLOCK_FACTOR = 2.0
# How many collectives a block's two passes have.
_TP_COLLECTIVES = 10
_CP_COLLECTIVES = 4
_EP_COLLECTIVES = 7

# On a CPU, experts exchange their tokens through gloo's sockets, whose threads wait for a core.
_GLOO_LATENCY = 2e-3
_GLOO_EXCHANGES_IN_A_BLOCK = 7
# Whenever CPU ranks meet in a layer, one is late. They lose this share of their arithmetic's time.
_STRAGGLING = 0.1

# What passes through memory outside the products and attention.
_BYTES_PER_UPDATED_WEIGHT = 45  # for the norms, clipping, AdamW and rounding
_BYTES_PER_LOGIT = 50
_PASSES_OVER_HIDDEN_STATE = 20  # in a block, by its norms and residuals
_PASSES_OVER_PRODUCT_RESULT = 3  # by whatever follows a product

_AFTER_ATTENTION = 0.8  # the share of a block's work that comes after attention
_MOST_HIDDEN = 0.8  # the share of a transfer that can run beside arithmetic


class _Heads(NamedTuple):
    query: int
    key_value: int


class _Work(NamedTuple):
    flops: float  # in matrix products
    moved_bytes: float  # in other kernels


class _DataParallel(NamedTuple):
    """The seconds of a step's transfers among data-parallel ranks, by when they happen."""

    in_each_micro_batch: float
    in_last_backward: float
    after_last_backward: float


@dataclass(frozen=True)
class TimeModel:
    """Estimates the time of one choice."""

    spec: RunSpec
    choice: Choice
    itemsize: int  # the bytes of a weight or an activation
    hardware: Hardware

    def step(self, pipeline: list[RankParameters]) -> Seconds:
        """Return a step's seconds, as the slowest pipeline rank spends them."""
        # Most ranks of a long pipeline are alike, and are estimated once.
        micro_batch_of = {rank: self._micro_batch(rank) for rank in dict.fromkeys(pipeline)}
        micro_batches = [micro_batch_of[rank] for rank in pipeline]
        slowest = max(micro_batches, key=total)

        seconds: Seconds = defaultdict(float)
        for name, part in slowest.items():
            seconds[name] = part * self.choice.micro_batches
        on_other_ranks = sum(map(total, micro_batches)) - total(slowest)
        seconds["pipeline bubble"] = on_other_ranks / self.choice.layout.virtual_pp

        updates = [self._update(rank, total(parts)) for rank, parts in micro_batch_of.items()]
        for name, part in max(updates, key=total).items():
            seconds[name] += part
        return {name: part for name, part in seconds.items() if part > 0}

    def _micro_batch(self, parameters: RankParameters) -> Seconds:
        """Return the seconds of one micro-batch's two passes on one pipeline rank."""
        layout = self.choice.layout
        arithmetic = self._arithmetic(parameters)
        seconds = arithmetic | self._exchanges(parameters)
        python = self._python(parameters)

        if self.hardware.is_cpu:
            if layout.ep > 1:
                exchanges = parameters.layers * _GLOO_EXCHANGES_IN_A_BLOCK
                seconds["expert parallel"] += exchanges * _GLOO_LATENCY
            if layout.tp * layout.cp * layout.ep > 1:
                seconds["waiting for a rank"] = _STRAGGLING * total(arithmetic)
            seconds["Python"] = python
        else:  # the host runs ahead, and counts only where the device would wait for it
            seconds["Python"] = max(0, python - total(seconds))

        transfers = self._data_parallel(parameters).in_each_micro_batch
        seconds["data parallel"] = self._exposed(transfers, beside=total(arithmetic))
        return seconds

    def _python(self, parameters: RankParameters) -> float:
        if self.hardware.is_gpu:
            in_blocks = parameters.layers * self._python_in_gpu_block(parameters)
            return (in_blocks + _REST_OF_MICRO_BATCH) * self._host_slowdown
        is_compiled = self.spec.config.compile.enabled and parameters.experts.held == 0
        seconds = parameters.layers * (_COMPILED_BLOCK if is_compiled else _EAGER_BLOCK)
        if self._recomputes_blocks:
            seconds *= _RECOMPUTED_BLOCK_FACTOR
        return seconds + _REST_OF_MICRO_BATCH

    @property
    def _host_slowdown(self) -> float:
        """How many times longer than assumed a GPU's host takes, by doctor's uncompiled block."""
        measured = self.hardware.host_seconds_per_block
        if measured is None:
            return 1.0
        return measured / (_EAGER_BLOCK + _GPU_BLOCK)

    def _python_in_gpu_block(self, parameters: RankParameters) -> float:
        layout = self.choice.layout
        seconds = _COMPILED_BLOCK if self.spec.config.compile.enabled else _EAGER_BLOCK
        seconds += _GPU_BLOCK
        if parameters.experts.held > 0:
            seconds += _GPU_EXPERTS
        if layout.tp > 1:
            seconds += _TP_COLLECTIVES * _GPU_COLLECTIVE
        if layout.cp > 1:
            seconds += _CP_COLLECTIVES * _GPU_COLLECTIVE
        if layout.ep > 1:
            seconds += _EP_COLLECTIVES * _GPU_COLLECTIVE
        if self._recomputes_blocks:
            seconds *= _GPU_RECOMPUTED_BLOCK_FACTOR
        if layout.zero_ranks() > 1:
            seconds += _GPU_ZERO.get(self.choice.zero_stage, 0)
        return seconds

    # Arithmetic.

    def _arithmetic(self, parameters: RankParameters) -> Seconds:
        rates = self.hardware.rates
        tokens = self._tokens_in_blocks(parameters)
        experts_share = self._experts_share
        used = parameters.blocks.held + experts_share * parameters.experts.held
        trained = parameters.blocks.trained + experts_share * parameters.experts.trained
        forward_flops = 2 * tokens * used
        block_flops = 2 * forward_flops + 2 * tokens * trained

        attention_flops = self._attention_flops(parameters)
        activation_bytes = self._activation_bytes(parameters, tokens, forward_flops)
        block_bytes = activation_bytes + self._weight_bytes(parameters)
        logits = self._logits(parameters)

        recomputation = 0.0  # a forward pass is a third of both
        if self.choice.recompute:
            recomputation += attention_flops / 3 / rates.attention
        if self._recomputes_blocks:
            recomputation += forward_flops / rates.matmul + activation_bytes / 3 / rates.memory
        return {
            "matrix products": (block_flops + logits.flops) / rates.matmul,
            "attention": attention_flops / rates.attention,
            "other kernels": (block_bytes + logits.moved_bytes) / rates.memory,
            "recomputation": recomputation,
        }

    def _tokens_in_blocks(self, parameters: RankParameters) -> float:
        """Return the tokens that a block of this rank computes, on average."""
        if not parameters.is_last:
            return self._tokens
        # The last block goes on after attention only where there is a target.
        skipped = _AFTER_ATTENTION * (1 - target_share(self.spec))
        return self._tokens * (1 - skipped / parameters.layers)

    @property
    def _experts_share(self) -> float:
        """The tokens that one of a rank's experts computes, for each token of that rank."""
        model = self.spec.architecture
        if self.hardware.portable:  # every expert computes every token of its group
            return self.choice.layout.ep
        return self.choice.layout.ep * (model.experts_per_token / max(model.experts, 1))

    def _attention_flops(self, parameters: RankParameters) -> float:
        """Count two products forward and four backward, of two FLOPs for each element."""
        model = self.spec.architecture
        cp = self.choice.layout.cp
        # Around attention, a context-parallel rank has all of the tokens and some of the heads.
        heads = ceil_div(self._heads.query, cp)
        keys = model.attended_keys(self.spec.fitted_length) * parameters.layers / model.layers
        return 12 * self._tokens * cp * keys * heads * model.head_size

    def _activation_bytes(
        self, parameters: RankParameters, tokens: float, forward_flops: float
    ) -> float:
        hidden_size = self.spec.architecture.hidden_size
        hidden_states = tokens * parameters.layers * hidden_size / self.choice.layout.tp
        # One side of a product is the hidden size, so its FLOPs tell the other.
        product_results = forward_flops / (2 * hidden_size)
        elements = (
            _PASSES_OVER_HIDDEN_STATE * hidden_states
            + _PASSES_OVER_PRODUCT_RESULT * product_results
        )
        if not self.spec.config.compile.enabled:
            elements *= 2  # no operations are fused
        return elements * self.itemsize

    def _weight_bytes(self, parameters: RankParameters) -> float:
        """Return the bytes of reading the weights, and of adding their gradients to the sums."""
        weights = parameters.blocks + parameters.experts + parameters.whole_head
        reading = 4 * self.itemsize * weights.held
        accumulating = 2 * (self.itemsize + FP32_BYTES) * weights.trained
        if self.hardware.is_gpu:  # its products add to the sums themselves, but for the experts'
            accumulating -= 2 * self.itemsize * (weights.trained - parameters.experts.trained)
        return reading + accumulating

    def _logits(self, parameters: RankParameters) -> _Work:
        """Return the work of a language model's head. Other heads do too little to count."""
        if not parameters.is_last or self.spec.head is not Head.LM:
            return _Work(flops=0, moved_bytes=0)
        head = parameters.whole_head
        targets = self._tokens * target_share(self.spec)
        # A pair's logits are computed again in the backward pass.
        forward_passes = 2 if self.spec.sequences_in_example > 1 else 1
        flops_per_target = 2 * (forward_passes + 1) * head.held + 2 * head.trained
        logits = targets * self.spec.architecture.vocab_size / self.choice.layout.tp
        return _Work(targets * flops_per_target, logits * _BYTES_PER_LOGIT * forward_passes)

    # Transfers.

    def _exchanges(self, parameters: RankParameters) -> Seconds:
        """Return the seconds in which one micro-batch's activations travel between ranks.

        None count as hidden, though a GPU may hide a part of TP's in the backward pass.
        """
        model = self.spec.architecture
        layout = self.choice.layout
        network = self._network
        hidden_bytes = self._tokens * model.hidden_size * self.itemsize
        passes = 3 if self._recomputes_blocks else 2

        # A block has two gathers and two scatters in each pass, and its backward pass gathers the
        # two inputs again. The embedding and the head each have one in both passes.
        tp_collectives = parameters.layers * (4 * passes + 2)
        if parameters.is_first:
            tp_collectives += 2
        if parameters.is_last:
            tp_collectives += 2

        # In each pass, CP exchanges on both sides of attention, and EP of the experts.
        all_to_alls = parameters.layers * 2 * passes
        heads = self._heads.query + max(self._heads.key_value, layout.cp)
        heads_bytes = self._tokens * heads * model.head_size * self.itemsize
        around_attention = network.all_to_all(heads_bytes, layout.cp, stride=layout.tp)
        copies = 1 if self.hardware.portable else model.experts_per_token
        around_experts = network.all_to_all(
            hidden_bytes * copies, layout.ep, stride=layout.tp * layout.cp
        )
        return {
            "tensor parallel": tp_collectives * network.ring(hidden_bytes, layout.tp, stride=1),
            "context parallel": all_to_alls * around_attention,
            "expert parallel": all_to_alls * around_experts,
            "pipeline sends": self._pipeline_sends(hidden_bytes),
        }

    def _pipeline_sends(self, hidden_bytes: float) -> float:
        layout = self.choice.layout
        if layout.pp == 1:
            return 0
        sends = 2 * layout.virtual_pp  # each stage's activations, and its gradients
        # A send takes as long as a ring of two ranks and twice the bytes, across the slowest link.
        size = 2 * hidden_bytes / layout.tp
        return sends * self._network.ring(size, ranks=2, stride=layout.world_size // 2)

    def _data_parallel(self, parameters: RankParameters) -> _DataParallel:
        dense = self._data_parallel_of(parameters.dense, parameters.layers, experts=False)
        experts = self._data_parallel_of(parameters.experts, parameters.layers, experts=True)
        return _DataParallel(
            dense.in_each_micro_batch + experts.in_each_micro_batch,
            dense.in_last_backward + experts.in_last_backward,
            dense.after_last_backward + experts.after_last_backward,
        )

    def _data_parallel_of(self, count: Count, layers: int, experts: bool) -> _DataParallel:
        if count.held == 0:
            return _DataParallel(0, 0, 0)
        layout = self.choice.layout
        network = self._network
        zero_stage = self.choice.zero_stage
        ep = layout.ep if experts else 1
        ranks = layout.zero_ranks(experts)
        stride = layout.tp * ep

        gradient_bytes = FP32_BYTES * count.trained
        reduce = network.ring(gradient_bytes, ranks, stride, calls=layers)
        gathered = count.held if zero_stage == 3 else count.trained
        gather = network.ring(self.itemsize * gathered, ranks, stride, calls=layers)
        # If ZeRO shards within groups, the ranks that hold the same shard then all-reduce it.
        replicas = layout.dp * layout.cp // ep // ranks
        across_groups = 2 * network.ring(gradient_bytes / ranks, replicas, stride * ranks)

        if zero_stage == 0:  # an all-reduce takes as long as two reduce-scatters
            return _DataParallel(0, 2 * reduce, across_groups)
        if zero_stage == 1:
            return _DataParallel(0, reduce, gather + across_groups)
        if zero_stage == 2:
            return _DataParallel(reduce, 0, gather + across_groups)
        return _DataParallel(reduce + 2 * gather, 0, across_groups)

    def _exposed(self, transfer: float, beside: float) -> float:
        """Return what remains of a transfer's seconds beside that many of arithmetic."""
        # A CPU has no core to spare for a transfer, and portable mode waits for each.
        if self.hardware.is_cpu or self.hardware.portable:
            return transfer
        return transfer - min(_MOST_HIDDEN * transfer, beside)

    # Once in a step.

    def _update(self, parameters: RankParameters, micro_batch_seconds: float) -> Seconds:
        layout = self.choice.layout
        dense = parameters.dense.trained
        experts = parameters.experts.trained
        if self.choice.zero_stage > 0:
            dense //= layout.zero_ranks()
            experts //= layout.zero_ranks(experts=True)

        transfers = self._data_parallel(parameters)
        backward_seconds = micro_batch_seconds * 2 / 3
        exposed = self._exposed(transfers.in_last_backward, beside=backward_seconds)
        return {
            "optimizer": (dense + experts) * _BYTES_PER_UPDATED_WEIGHT / self.hardware.rates.memory,
            "data parallel": exposed + transfers.after_last_backward,
            "pipeline sends": self._tied_all_reduce(parameters),
            "Python": _REST_OF_STEP if self.hardware.is_cpu else 0,
        }

    def _tied_all_reduce(self, parameters: RankParameters) -> float:
        """Return the seconds in which the first and the last stage sum a tied weight's gradient."""
        layout = self.choice.layout
        if layout.pp == 1 or parameters.tied.trained == 0:
            return 0
        size = 2 * FP32_BYTES * parameters.tied.trained / layout.zero_ranks()
        return self._network.ring(size, ranks=2, stride=layout.world_size // 2)

    # What several parts need.

    @property
    def _network(self) -> Network:
        return Network(self.hardware, self.choice.layout.world_size)

    @property
    def _recomputes_blocks(self) -> bool:
        return self.choice.recompute == "full"

    @property
    def _tokens(self) -> float:
        """The tokens of an average micro-batch, on one context-parallel rank."""
        examples = self.choice.examples / self.choice.micro_batches
        if self.hardware.portable:  # a short micro-batch is padded
            examples = self.choice.micro_batch_size
        tokens = examples * self.spec.sequences_in_example * self.spec.fitted_length
        return tokens / self.choice.layout.cp

    @property
    def _heads(self) -> _Heads:
        """The heads of the tensor-parallel rank that has the most."""
        model = self.spec.architecture
        tp = self.choice.layout.tp
        kv_heads = ceil_div(model.kv_heads, tp)
        ranks_sharing_kv_head = max(1, tp // model.kv_heads)
        query_heads = kv_heads * model.heads // model.kv_heads // ranks_sharing_kv_head
        return _Heads(query_heads, kv_heads)


def total(seconds: Seconds) -> float:
    return sum(seconds.values())
