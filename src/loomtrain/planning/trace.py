"""The memory of a block, of the embedding and of the head, measured by running the real model on fake tensors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from loomtrain import torch_private
from loomtrain.compilation.blocks import Half, wrap_halves
from loomtrain.config import Config
from loomtrain.devices.attention import fused_kernel
from loomtrain.devices.base import Device
from loomtrain.devices.cpu import Cpu
from loomtrain.layout import Layout
from loomtrain.rehearsal import rehearsed, stand_in_batch
from loomtrain.run import Run
from loomtrain.tasks import Task


class Accelerator(Cpu):
    """Stands for any: it computes in bf16, and its attention never holds the scores, with or without dropout."""

    logits_at_once = Device.logits_at_once
    recomputes_elementwise, sparse_gradients = Device.recomputes_elementwise, Device.sparse_gradients

    def computes_bf16(self) -> bool:
        return True

    @staticmethod
    def kernel(query: Tensor, key: Tensor, value: Tensor, real: Tensor | None, causal: bool, rate: float) -> Tensor:
        return fused_kernel(query, key, value, real, causal, 0.0)


def stand_in(kind: type[Device], local_ranks: int) -> Device:
    """What to trace on for that kind of device."""
    return (Accelerator if kind.name != "cpu" else Cpu if kind.portable else kind)(0, local_ranks, False)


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
        self.task.architecture = replace(task.architecture, layers=2)  # one like any other, and the last
        self.block, self.ends = cache(self._block), cache(self._ends)
        with self._rehearsed(1, 1) as run:
            self.dtype = run.stepper.dtype

    def _rehearsed(self, tp: int, examples: int, recompute: Any = None) -> Any:
        model = replace(self.config.model, activations_checkpoint_granularity=recompute)
        config = replace(self.config, model=model, data=replace(self.config.data, micro_batch_size=examples))
        return rehearsed(config, self.task, Layout(tp=tp), 0, self.device)

    def _block(self, tp: int, recompute: str | None) -> Cost:
        """For one example."""
        with self._rehearsed(tp, 1, recompute) as run:
            model, batch = run.stepper.model, stand_in_batch(run, run.shape.most)
            if self.config.compile.enabled:
                wrap_halves(model, replace(run.shape, fixed=True), _as_compiled)
            attend, positional = (
                self.device.attention(batch.lengths, model.architecture.causal),
                model.positional(batch),
            )
            x = run.stepper.blank(batch).requires_grad_()
            return _measure(run, model.blocks["0"], lambda: model.blocks["0"](x, attend, positional, None))

    def _ends(self, tp: int, examples: int) -> tuple[Cost, Cost]:
        with self._rehearsed(tp, examples) as run:
            model, batch = run.stepper.model, stand_in_batch(run, run.shape.most)
            x = run.stepper.blank(batch)[: len(batch.labels) // tp].requires_grad_()
            head = _measure(run, model.head, lambda: self.task.loss(model.head(x), batch)[0])
            return _measure(run, model.embed, lambda: model.embed(batch)), head


def _as_compiled(half: Half, plain: Callable[..., Any], *inputs: Tensor) -> Any:
    """The compiler keeps less for the backward pass than plain torch does. This backend chooses alike, and quickly."""
    torch_private.allow_many_graphs()
    return torch.compile(plain, backend="aot_eager_decomp_partition", fullgraph=True, dynamic=False)(*inputs)


def _measure(run: Run, module: torch.nn.Module, forward: Callable[[], Tensor]) -> Cost:
    run.stepper.buckets.expect(micro_batches=2)
    for _ in range(2):  # the first compiles
        with torch_private.LiveBytes() as live:
            result = forward()
            kept = live.now
            result.requires_grad_().backward(torch.empty_like(result))
    sizes = [(parameter.numel(), parameter.numel() * parameter.requires_grad) for parameter in module.parameters()]
    return Cost(sum(size for size, _ in sizes), sum(trained for _, trained in sizes), kept, live.peak)
