"""The memory of a block, of the embedding and of the head, measured by running the real model on fake tensors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from loomtrain.compilation.blocks import BlockHalf, wrap_block_halves
from loomtrain.config import Config
from loomtrain.config.layout import Layout
from loomtrain.config.schema import Compile
from loomtrain.devices.base import Device
from loomtrain.devices.cpu import Cpu
from loomtrain.engine.run import Run
from loomtrain.kernels import Kernels
from loomtrain.kernels.sdpa import sdpa, sdpa_attention
from loomtrain.preflight.fake_run import fake_batch, fake_run
from loomtrain.tasks.base import Task
from loomtrain.utils import torch_private


def tracing_device(config: Config, on_cpu: bool, local_ranks: int) -> Device:
    """A CPU to trace on, with kernels that use memory as those of the real device do."""
    own_attention = config.compile.cpu_attention and on_cpu and not config.trainer.portable
    device = Cpu(replace(config, trainer=replace(config.trainer, portable=False), compile=Compile(True, own_attention)))
    device.setup(0, local_ranks)
    if not on_cpu:  # an accelerator's attention never holds the scores, and its dropout keeps a boolean mask
        fused = partial(sdpa_attention, kernel=lambda q, k, v, mask, causal, _: sdpa(q, k, v, mask, causal, 0.0))
        device.kernels, device.supports_bf16 = Kernels(fused, device.kernels.dropout), True
    return device


@dataclass(frozen=True)
class Cost:
    """Of one part of the model on one tensor-parallel rank, for one micro-batch."""

    parameters: int
    trained: int  # of those
    kept: int  # bytes, from its forward pass to its backward one
    peak: int  # bytes, at the worst moment of either


class Tracer:
    def __init__(self, config: Config, task: Task, device: Device) -> None:
        self.config, self.task, self.device = config, copy.copy(task), device
        self.task.architecture = task.architecture.replace(num_hidden_layers=2)  # one like any other, and the last
        self.block, self.ends = cache(self._block), cache(self._ends)
        with self._fake_run(1, 1) as run:
            self.dtype = run.dtype

    def _fake_run(self, tp: int, examples: int, recompute: Any = None) -> Any:
        model = replace(self.config.model, activations_checkpoint_granularity=recompute)
        config = replace(self.config, model=model, data=replace(self.config.data, micro_batch_size=examples))
        return fake_run(config, self.task, Layout(tp=tp), 0, self.device)

    def _block(self, tp: int, recompute: str | None) -> Cost:
        """For one example."""
        with self._fake_run(tp, 1, recompute) as run:
            model, batch = run.model, fake_batch(run, run.shape.max_tokens)
            if self.config.compile.enabled:
                wrap_block_halves(model, replace(run.shape, fixed=True), _as_compiled)
            attend, positional = model.attention(batch), model.positional(batch)
            x = run.train_step.empty_activations(batch).requires_grad_()
            return _measure(run, model.blocks["0"], lambda: model.blocks["0"](x, attend, positional, None))

    def _ends(self, tp: int, examples: int) -> tuple[Cost, Cost]:
        with self._fake_run(tp, examples) as run:
            model, batch = run.model, fake_batch(run, run.shape.max_tokens)
            x = run.train_step.empty_activations(batch)[: len(batch.labels) // tp].requires_grad_()
            head = _measure(run, model.head, lambda: self.task.loss(model.head(x), batch).total)
            return _measure(run, model.embed, lambda: model.embed(batch)), head


def _as_compiled(half: BlockHalf, eager: Callable[..., Any], *inputs: Tensor) -> Any:
    """The compiler keeps less for the backward pass than eager torch does. This backend chooses alike, and quickly."""
    torch_private.allow_many_graphs()
    return torch.compile(eager, backend="aot_eager_decomp_partition", fullgraph=True, dynamic=False)(*inputs)


def _measure(run: Run, module: torch.nn.Module, forward: Callable[[], Tensor]) -> Cost:
    run.buckets.start_step(micro_batches=2)
    for _ in range(2):  # the first compiles
        with torch_private.LiveBytes() as live:
            result = forward()
            kept = live.now
            result.requires_grad_().backward(torch.empty_like(result))
    sizes = [(parameter.numel(), parameter.numel() * parameter.requires_grad) for parameter in module.parameters()]
    return Cost(sum(size for size, _ in sizes), sum(trained for _, trained in sizes), kept, live.peak)
