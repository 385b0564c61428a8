"""The seam of a tensor-parallel model: all-gather and reduce-scatter along the tokens, each the other's gradient.

They are operators of our own, so a compiled graph names no process group (it is the same on every rank and in every
run) and the device still chooses how to carry them out.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loomtrain import torch_private
from loomtrain.models.layers import Seam
from loomtrain.parallel.mesh import Mesh

_mesh: Mesh
_sums_in_fp32 = False


def _gathered(x: Tensor, ranks: int) -> Tensor:
    whole = x.new_empty(ranks * len(x), *x.shape[1:])
    parts = whole.view(ranks, *x.shape)
    parts[_mesh.tensor.index] = x
    _mesh.device.all_gather(parts, _mesh.tensor.handle)
    return whole


def _scattered(x: Tensor, ranks: int) -> Tensor:
    parts = (x.float() if _sums_in_fp32 else x).contiguous().unflatten(0, (ranks, -1))
    return _mesh.device.reduce_scatter(parts, _mesh.tensor.handle).to(x.dtype)


def _remember(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.ranks = inputs[1]


_gather = torch.library.custom_op("loomtrain::gather", _gathered, mutates_args=())
_scatter = torch.library.custom_op("loomtrain::scatter", _scattered, mutates_args=())
_gather.register_fake(lambda x, ranks: x.new_empty(x.shape[0] * ranks, *x.shape[1:]))
_scatter.register_fake(lambda x, ranks: x.new_empty(x.shape[0] // ranks, *x.shape[1:]))
_gather.register_autograd(lambda ctx, grad: (_scatter(grad, ctx.ranks), None), setup_context=_remember)
_scatter.register_autograd(lambda ctx, grad: (_gather(grad, ctx.ranks), None), setup_context=_remember)


class SequenceSeam(Seam):
    def __init__(self, mesh: Mesh, sums_in_fp32: bool) -> None:
        global _mesh, _sums_in_fp32
        _mesh, _sums_in_fp32 = mesh, sums_in_fp32
        self.group, self.ranks = mesh.tensor, mesh.tensor.size

    def gather(self, some_tokens: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # Gather again in the backward pass: kept, these would be the only activations that ranks do not divide.
            return checkpoint(_gather, some_tokens, self.ranks, use_reentrant=False)
        return _gather(some_tokens, self.ranks)

    def scatter(self, partial_sums: Tensor) -> Tensor:
        return _scatter(partial_sums, self.ranks)

    def own(self, all_tokens: Tensor) -> Tensor:
        return all_tokens.chunk(self.ranks)[self.group.index]

    def share(self, some_tokens: Tensor) -> Tensor:
        parts = list(self.gather(some_tokens.detach()).chunk(self.ranks))
        parts[self.group.index] = some_tokens  # only these carry a gradient here
        return torch.cat(parts)

    def total(self, partial_sums: Tensor) -> Tensor:
        return self.group.sum_(partial_sums)

    def largest(self, values: Tensor) -> Tensor:
        return self.group.max_(values)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int, there: Any, back: Any) -> Tensor:
        ctx.ranks, ctx.back = ranks, back
        return there(x, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.ranks), None, None, None


class PortableSeam(SequenceSeam):
    """Vendors' compilers cannot see into an operator of ours, so their graphs get torch's functional collectives."""

    def gather(self, some_tokens: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return _Exchange.apply(some_tokens, self.ranks, _gathered, _scattered)
        return checkpoint(self._traced, torch_private.traced_all_gather, some_tokens, use_reentrant=False)

    def scatter(self, partial_sums: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return _Exchange.apply(partial_sums, self.ranks, _scattered, _gathered)
        return self._traced(torch_private.traced_reduce_scatter, partial_sums)

    def _traced(self, collective: Any, x: Tensor) -> Tensor:
        return collective(x.float() if _sums_in_fp32 else x, self.group.handle).to(x.dtype)
