"""The products of column-parallel layers with their all-gather, as one operator.

Its backward pass can then hide both of its collectives: the input is gathered again while the input's gradient is
computed, and that is reduce-scattered while the weights' gradients are. A compiler would not keep such an order.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from loomtrain.parallel.tokens import GroupOfTokens

_ranks: GroupOfTokens
_linear: Callable[..., Tensor]


def run_on(ranks: GroupOfTokens, linear: Callable[..., Tensor]) -> None:
    global _ranks, _linear
    _ranks, _linear = ranks, linear


@torch.library.custom_op("loomtrain::column_products", mutates_args=())
def column_products(x: Tensor, weights: list[Tensor], ranks: int) -> list[Tensor]:
    whole = _ranks.gathered(x)
    return [_linear(whole, weight) for weight in weights]


@torch.library.custom_op("loomtrain::column_gradients", mutates_args=())
def _gradients(d_products: list[Tensor], x: Tensor | None, weights: list[Tensor], ranks: int) -> list[Tensor]:
    """The input's, and then the weights'. Frozen weights need no `x`."""
    gathered = None if x is None else _ranks.start_gather(x)
    terms = (_linear(d_product, weight.T) for d_product, weight in zip(d_products, weights, strict=True))
    d_whole = reduce(Tensor.add_, terms)
    if gathered is None:
        return [_ranks.scattered(d_whole)]
    whole, scattered = gathered(), _ranks.start_scatter(d_whole)
    d_weights = [_linear(d_product.T, whole.T) for d_product in d_products]
    return [scattered(), *d_weights]


def _empty_products(x: Tensor, weights: list[Tensor], ranks: int) -> list[Tensor]:
    return [x.new_empty(x.shape[0] * ranks, weight.shape[0]) for weight in weights]


def _empty_gradients(d_products: list[Tensor], x: Tensor | None, weights: list[Tensor], ranks: int) -> list[Tensor]:
    d_x = weights[0].new_empty(d_products[0].shape[0] // ranks, weights[0].shape[1])
    return [d_x] if x is None else [d_x, *(weight.new_empty(weight.shape) for weight in weights)]


def _setup_context(ctx: Any, inputs: tuple[Tensor, list[Tensor], int], output: list[Tensor]) -> None:
    x, weights, ctx.ranks = inputs
    ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)


def _backward(ctx: Any, d_products: list[Tensor]) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    d_x, *d_weights = _gradients(d_products, x, weights, ctx.ranks)
    return d_x, d_weights or [None] * len(weights), None


column_products.register_fake(_empty_products)
column_products.register_autograd(_backward, setup_context=_setup_context)
_gradients.register_fake(_empty_gradients)
