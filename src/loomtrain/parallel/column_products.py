"""The all-gather before column-parallel layers, and their products, as one operator.

Its backward pass can then hide both of its collectives behind products. The input is gathered again
while the input's gradient is computed, and that is reduce-scattered while the weights' gradients
are. A compiler would not keep such an order.

`x` is (tokens / tp, inputs), a weight is (outputs / tp, inputs), and its product is
(tokens, outputs / tp).
"""

from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels import Kernels
from loomtrain.kernels.operators import differentiable, operator
from loomtrain.parallel.named_groups import group_named


def _products(x: Tensor, weights: list[Tensor], group: str) -> list[Tensor]:
    named = group_named(group)
    all_tokens = named.tp.gathered(x)
    return [named.kernels.linear(all_tokens, weight) for weight in weights]


def _gradients(
    d_products: list[Tensor], x: Tensor | None, weights: list[Tensor], group: str
) -> list[Tensor | None]:
    """Return the gradient of the input, and then those of the weights.

    A weight's is None if it went into the step's sum. Where the weights are frozen, `x` is None,
    and only the input's is returned.
    """
    named = group_named(group)
    tp = named.tp
    kernels = named.kernels
    if x is None:
        return [tp.scattered(_partial_input_gradient(d_products, weights, kernels))]

    finish_gather = tp.start_gather(x)
    d_all_tokens = _partial_input_gradient(d_products, weights, kernels)
    all_tokens = finish_gather()

    finish_scatter = tp.start_scatter(d_all_tokens)
    d_weights = [
        kernels.weight_gradient(d_product, all_tokens, weight)
        for d_product, weight in zip(d_products, weights, strict=True)
    ]
    d_x = finish_scatter()
    return [d_x, *d_weights]


def _partial_input_gradient(
    d_products: list[Tensor], weights: list[Tensor], kernels: Kernels
) -> Tensor:
    """Return this rank's term of the gradient of all tokens, as (tokens, inputs)."""
    total = kernels.linear(d_products[0], weights[0].T)
    for d_product, weight in zip(d_products[1:], weights[1:], strict=True):
        total.add_(kernels.linear(d_product, weight.T))
    return total


# The compiler traces with these two in the place of the functions above.


def _empty_products(x: Tensor, weights: list[Tensor], group: str) -> list[Tensor]:
    tokens = x.shape[0] * group_named(group).tp.size
    return [x.new_empty(tokens, weight.shape[0]) for weight in weights]


def _empty_gradients(
    d_products: list[Tensor], x: Tensor | None, weights: list[Tensor], group: str
) -> list[Tensor]:
    local_tokens = d_products[0].shape[0] // group_named(group).tp.size
    d_x = weights[0].new_empty(local_tokens, weights[0].shape[1])
    if x is None:
        return [d_x]
    d_weights = [weight.new_empty(weight.shape) for weight in weights]
    return [d_x, *d_weights]


class _ColumnProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: str, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        _, _, *weights_need_gradients = ctx.needs_input_grad
        ctx.save_for_backward(x if any(weights_need_gradients) else None, *weights)
        ctx.group = group
        return tuple(_forward(x, weights, group))

    @staticmethod
    def backward(ctx: Any, *d_products: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        d_x, *d_weights = _backward(d_products, x, weights, ctx.group)
        if x is None:
            d_weights = [None for _ in weights]
        return None, d_x, *d_weights


def _apply(x: Tensor, weights: list[Tensor], group: str) -> list[Tensor]:
    return list(_ColumnProducts.apply(group, x, *weights))


_forward = operator("column_products", _products, _empty_products)
_backward = operator(
    "column_gradients",
    _gradients,
    _empty_gradients,
    schema="(Tensor[] d_products, Tensor? x, Tensor[] weights, str group) -> Tensor?[]",
)
column_products = differentiable("gather_and_multiply", _apply)
