"""Tensor parallelism, always with sequence parallelism, in the two forms that a compiler can take.

Custom operators keep the process group out of a graph, which is then the same on every rank and in every run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loomtrain.models.parallelism import TensorParallel
from loomtrain.parallel.column_products import column_products, run_on
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.tokens import GroupOfTokens
from loomtrain.utils import torch_private

_active: GroupOfTokens  # which the operators run on


def _gathered(x: Tensor, ranks: int) -> Tensor:
    return _active.gathered(x)


def _scattered(x: Tensor, ranks: int) -> Tensor:
    return _active.scattered(x)


def _setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.ranks = inputs[1]


_all_gather = torch.library.custom_op("loomtrain::all_gather", _gathered, mutates_args=())
_reduce_scatter = torch.library.custom_op("loomtrain::reduce_scatter", _scattered, mutates_args=())
_all_gather.register_fake(lambda x, ranks: x.new_empty(x.shape[0] * ranks, *x.shape[1:]))
_reduce_scatter.register_fake(lambda x, ranks: x.new_empty(x.shape[0] // ranks, *x.shape[1:]))
_all_gather.register_autograd(lambda ctx, grad: (_reduce_scatter(grad, ctx.ranks), None), setup_context=_setup_context)
_reduce_scatter.register_autograd(lambda ctx, grad: (_all_gather(grad, ctx.ranks), None), setup_context=_setup_context)


class CustomOpSequenceParallel(GroupOfTokens, TensorParallel):
    def __init__(self, mesh: Mesh, reduce_in_fp32: bool) -> None:
        global _active
        _active = self
        super().__init__(mesh, mesh.tp, reduce_in_fp32)
        run_on(self, mesh.device.kernels.linear)

    def gather_and_multiply(self, local_tokens: Tensor, weights: list[Tensor]) -> list[Tensor]:
        return column_products(local_tokens, weights, self.size)

    def all_gather(self, local_tokens: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # Gather again in the backward pass: if saved, these would be the only activations that are not sharded.
            return checkpoint(_all_gather, local_tokens, self.size, use_reentrant=False)
        return _all_gather(local_tokens, self.size)

    def reduce_scatter(self, partial_sums: Tensor) -> Tensor:
        return _reduce_scatter(partial_sums, self.size)


class FunctionalSequenceParallel(GroupOfTokens, TensorParallel):
    """Vendors' compilers cannot see into a custom operator, so their graphs get torch's functional collectives."""

    def __init__(self, mesh: Mesh, reduce_in_fp32: bool) -> None:
        super().__init__(mesh, mesh.tp, reduce_in_fp32)

    def all_gather(self, local_tokens: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().all_gather(local_tokens)
        return checkpoint(self._traced, torch_private.traced_all_gather, local_tokens, use_reentrant=False)

    def reduce_scatter(self, partial_sums: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().reduce_scatter(partial_sums)
        return self._traced(torch_private.traced_reduce_scatter, partial_sums)

    def _traced(self, collective: Any, x: Tensor) -> Tensor:
        return collective(x.float() if self.reduce_in_fp32 else x, self.group.handle).to(x.dtype)
