"""The memory of a block, the embedding and the head, measured on the real model's fake tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loomtrain.compilation.regions import LOSS, Region, wrap_regions
from loomtrain.config import Config
from loomtrain.config.schema import Compile
from loomtrain.data import MicroBatch
from loomtrain.data.batch import StaticShape
from loomtrain.devices.cpu import Cpu
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.engine.fake_rank import fake_batch, fake_run, fake_shards, layer_kinds
from loomtrain.engine.rank import RankRun
from loomtrain.engine.spec import RunSpec
from loomtrain.kernels import Attend, Kernels
from loomtrain.kernels.cuda import cuda_kernels
from loomtrain.kernels.matmul import own_mm
from loomtrain.kernels.sdpa import sdpa, sdpa_attention
from loomtrain.planner.choice import CUTS, MICRO_BATCH, RECOMPUTE, with_settings
from loomtrain.specs.chips.rates import Hardware
from loomtrain.specs.layout import Layout
from loomtrain.utils import torch_private
from loomtrain.utils.arithmetic import ceil_div


def tracing_device(config: Config, hardware: Hardware) -> RankDevice:
    """Return a CPU to trace on, whose kernels use memory as those of the hardware do."""
    own_attention = hardware.is_cpu and config.compile.cpu_attention and not config.trainer.portable
    cpu_config = replace(
        config,
        trainer=replace(config.trainer, portable=False),
        compile=Compile(enabled=True, cpu_attention=own_attention),
    )
    cpu = Cpu(cpu_config).setup(local_rank=0, local_ranks=hardware.ranks_per_node)
    if hardware.is_cpu:
        return cpu
    # An accelerator's attention never holds the scores, and its dropout keeps a boolean mask.
    kernels = Kernels()
    if hardware.is_gpu:
        # On fake tensors our operator allocates nothing, and neither does cuBLAS.
        kernels = replace(cuda_kernels(varlen=False), mm=own_mm)
    kernels = replace(kernels, attention=_fused_attention, dropout=cpu.kernels.dropout)
    return replace(cpu, kernels=kernels, supports_bf16=True)


def _fused_attention(
    lengths: Sequence[int],
    causal: bool,
    device: torch.device,
    static: StaticShape | None = None,
    window: int | None = None,
) -> Attend:
    """Prepare attention with no mask, window or dropout, for which torch holds no scores."""

    def kernel(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        return sdpa(query, key, value, mask=None, causal=causal, rate=0.0)

    return sdpa_attention(lengths, causal, device, kernel=kernel)


@dataclass(frozen=True)
class Cost:
    """The bytes of one part of the model on one tensor-parallel rank."""

    kept: int  # from its forward pass to its backward one
    peak: int  # at the worst moment of either


class EndCosts(NamedTuple):
    embed: Cost
    head: Cost


class Tracer:
    """Measures the parts of one run's model. Tracing takes seconds, so it remembers its results."""

    def __init__(self, spec: RunSpec, device: RankDevice, hardware: Hardware) -> None:
        self.spec = spec
        self.device = device
        self.hardware = hardware
        self.blocks = cache(self._trace_blocks)
        self.ends = cache(self._trace_ends)

    @property
    def _is_fused(self) -> bool:
        """Whether what lies between two products leaves nothing in memory but its results."""
        return self.hardware.is_gpu and self.spec.config.compile.enabled

    def _trace_blocks(self, tp: int, recompute: str | None) -> list[Cost]:
        """Return the cost of every layer, for one example."""
        shards = fake_shards(self.spec, tp, tp - 1, self.device)
        # The last layer differs from the others only if few positions have a target.
        last_differs = self.spec.objective.sparse_labels
        kinds = layer_kinds(self.spec.architecture, shards, last_differs)
        costs = {kind: self._trace_block(tp, recompute, kind) for kind in dict.fromkeys(kinds)}
        return [costs[kind] for kind in kinds]

    def _trace_block(self, tp: int, recompute: str | None, layer: int) -> Cost:
        with self._rank_with_one_layer(tp, layer, self.spec.fitted_length, recompute) as run:
            batch = fake_batch(run, run.shape.max_tokens)
            if self.hardware.portable and self.spec.architecture.experts:
                # With a static shape, every expert computes every token.
                static = StaticShape(
                    rows=len(batch.lengths),
                    length=batch.lengths[0],
                    targets=0,
                    packed=False,
                    masked=False,
                )
                batch = replace(batch, static=static)
            block = run.model.blocks[str(layer)]
            if self.spec.config.compile.enabled:
                shape = replace(run.shape, fixed=True, sparse_labels=False)
                wrap_regions(run.model, shape, _as_compiled)
            return _measure(run, block, _inputs_of(block, run, batch, layer), self._is_fused)

    def _trace_ends(self, tp: int, tokens: int) -> EndCosts:
        """Return the costs of the embedding and the head, for a micro-batch of that many tokens."""
        with self._rank_with_one_layer(tp, 0, tokens) as run:
            batch = fake_batch(run, run.shape.max_tokens)
            inputs = _inputs_of(run.model.embed, run, batch, layer=None)
            embed = _measure(run, run.model.embed, inputs)

        last_layer = self.spec.architecture.layers - 1
        with self._rank_with_one_layer(tp, last_layer, tokens) as run:
            batch = fake_batch(run, run.shape.max_tokens)

            if self._is_fused:
                wrap_regions(run.model, run.shape, _with_fused_loss)

            def head_and_loss(*inputs: Any) -> Tensor:
                return run.spec.objective.loss(run.model.head(*inputs), batch).total

            inputs = _inputs_of(run.model.head, run, batch, last_layer)
            head = _measure(run, head_and_loss, inputs)
        return EndCosts(embed, head)

    def _rank_with_one_layer(
        self, tp: int, layer: int, tokens: int, recompute: str | None = None
    ) -> AbstractContextManager[RankRun]:
        """Build a rank that holds only that layer, so that building is quick for any model."""
        layout = Layout(tp=tp, pp=self.spec.architecture.layers)
        rank = layout.rank(layer, 0, tp - 1)
        examples = ceil_div(max(tokens, 1), self.spec.fitted_length)
        spec = self.spec.with_length(max(2, tokens // examples))
        settings = {RECOMPUTE: recompute, MICRO_BATCH: examples, CUTS: None}
        return fake_run(with_settings(self.spec.config, settings), spec, layout, rank, self.device)


def _as_compiled(region: Region, eager: Callable[..., Any], *inputs: Tensor) -> Any:
    """Run a region so that it keeps for its backward pass what a compiled one does.

    That is less than eager torch keeps. This back end chooses as the real one does, but quickly.
    """
    torch_private.allow_many_graphs()
    compiled = torch.compile(
        eager, backend="aot_eager_decomp_partition", fullgraph=True, dynamic=False
    )
    return compiled(*inputs)


def _with_fused_loss(region: Region, eager: Callable[..., Any], *inputs: Tensor) -> Any:
    """Allocate what a GPU's compiled loss does: its results, and no copy of the logits in fp32."""
    if region != LOSS:
        return eager(*inputs)
    return tuple(torch.empty_like(tensor) for tensor in inputs)


class _Reached(Exception):
    """Stops the model at one of its parts. Its arguments are that part's inputs."""


def _inputs_of(part: nn.Module, run: RankRun, batch: MicroBatch, layer: int | None) -> list[Any]:
    """Return a part's inputs. The model is entered at `layer`, or with None at the tokens."""

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        raise _Reached(*inputs)

    first_layer = 0 if layer is None else layer
    with part.register_forward_pre_hook(stop):
        try:
            activations = None if layer is None else run.train_step.empty_activations(batch)
            run.model(range(first_layer, first_layer + 1), activations, batch)
        except _Reached as reached:
            inputs = list(reached.args)

    if layer is not None:
        # The backward pass must compute this gradient, and stop there.
        inputs[0] = inputs[0].detach().requires_grad_()
    return inputs


def _measure(
    run: RankRun, forward: Callable[..., Tensor], inputs: list[Any], is_fused: bool = False
) -> Cost:
    # Two micro-batches run, and neither may be the step's last, which would start the reduction.
    run.buckets.start_step(micro_batches=3)
    for _ in range(2):  # the first one compiles
        with torch_private.LiveBytes() as live:
            result = forward(*inputs)
            kept = live.now
            result.requires_grad_().backward(torch.empty_like(result))
    return Cost(kept, live.peak_at_products if is_fused else live.peak)
