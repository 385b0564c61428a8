"""Tensor parallelism, always with sequence parallelism: all-gather and reduce-scatter along the tokens.

Each is the other's gradient. They are custom operators, so that a compiled graph names no process group (it is the
same on every rank and in every run) and the device still chooses the implementation.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loomtrain.models.linear import TensorParallel
from loomtrain.parallel.mesh import Mesh
from loomtrain.utils import torch_private

_active: "SequenceParallel"  # which the operators run on


def _gathered(x: Tensor, ranks: int) -> Tensor:
    whole = x.new_empty(ranks * len(x), *x.shape[1:])
    parts = whole.view(ranks, *x.shape)
    parts[_active.group.rank] = x
    _active.collectives.all_gather(parts)
    return whole


def _scattered(x: Tensor, ranks: int) -> Tensor:
    parts = (x.float() if _active.reduce_in_fp32 else x).contiguous().unflatten(0, (ranks, -1))
    return _active.collectives.reduce_scatter(parts).to(x.dtype)


def _setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.ranks = inputs[1]


_all_gather = torch.library.custom_op("loomtrain::all_gather", _gathered, mutates_args=())
_reduce_scatter = torch.library.custom_op("loomtrain::reduce_scatter", _scattered, mutates_args=())
_all_gather.register_fake(lambda x, ranks: x.new_empty(x.shape[0] * ranks, *x.shape[1:]))
_reduce_scatter.register_fake(lambda x, ranks: x.new_empty(x.shape[0] // ranks, *x.shape[1:]))
_all_gather.register_autograd(lambda ctx, grad: (_reduce_scatter(grad, ctx.ranks), None), setup_context=_setup_context)
_reduce_scatter.register_autograd(lambda ctx, grad: (_all_gather(grad, ctx.ranks), None), setup_context=_setup_context)


class SequenceParallel(TensorParallel):
    """All but the two collectives that a compiler sees, which each subclass has in its own form."""

    def __init__(self, mesh: Mesh, reduce_in_fp32: bool) -> None:
        global _active
        _active = self
        self.group, self.size, self.reduce_in_fp32 = mesh.tp, mesh.tp.size, reduce_in_fp32
        self.collectives = mesh.device.collectives(mesh.tp)

    def all_gather_for_loss(self, local_tokens: Tensor) -> Tensor:
        parts = list(self.all_gather(local_tokens.detach()).chunk(self.size))
        parts[self.group.rank] = local_tokens
        return torch.cat(parts)

    def local_tokens(self, all_tokens: Tensor) -> Tensor:
        return all_tokens.chunk(self.size)[self.group.rank]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        return self.group.all_reduce(values)

    def all_reduce_max(self, values: Tensor) -> Tensor:
        return self.group.all_reduce(values, dist.ReduceOp.MAX)


class CustomOpSequenceParallel(SequenceParallel):
    def all_gather(self, local_tokens: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # Gather again in the backward pass: if saved, these would be the only activations that are not sharded.
            return checkpoint(_all_gather, local_tokens, self.size, use_reentrant=False)
        return _all_gather(local_tokens, self.size)

    def reduce_scatter(self, partial_sums: Tensor) -> Tensor:
        return _reduce_scatter(partial_sums, self.size)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int, forward: Any, backward: Any) -> Tensor:
        ctx.ranks, ctx.collective = ranks, backward
        return forward(x, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(grad, ctx.ranks), None, None, None


class FunctionalSequenceParallel(SequenceParallel):
    """Vendors' compilers cannot see into a custom operator, so their graphs get torch's functional collectives."""

    def all_gather(self, local_tokens: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return _WithGradient.apply(local_tokens, self.size, _gathered, _scattered)
        return checkpoint(self._traced, torch_private.traced_all_gather, local_tokens, use_reentrant=False)

    def reduce_scatter(self, partial_sums: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return _WithGradient.apply(partial_sums, self.size, _scattered, _gathered)
        return self._traced(torch_private.traced_reduce_scatter, partial_sums)

    def _traced(self, collective: Any, x: Tensor) -> Tensor:
        return collective(x.float() if self.reduce_in_fp32 else x, self.group.handle).to(x.dtype)
