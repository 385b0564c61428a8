"""The experts' matrix product: consecutive groups of rows, each with its own weight.

It is an operator of ours because torch has its own only in bf16, and only on some GPUs.

`x` is (rows, in), and `weight` is (groups, out, in). `ends` holds where each group's rows end, and
every row is in a group. If `ends` is on a GPU, all groups take one launch. If it is on the host,
each takes a product of its own. With `own`, those go through the CPU's operator in matmul.py.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels.matmul import own_mm, torch_mm
from loomtrain.kernels.operators import differentiable, operator
from loomtrain.utils import torch_private

_ALIGNMENT = 8  # elements of bf16: CUDA's grouped kernel needs rows that are aligned to 16 bytes

# Major compute capabilities. On any other GPU, each of torch's grouped products waits for `ends`.
_HOPPER = 9
_BLACKWELL = 10


def has_grouped_kernel(gpu: torch.device) -> bool:
    return _major_capability(gpu) in (_HOPPER, _BLACKWELL) and torch.version.hip is None


def order_by_group(group_of_row: Tensor) -> Tensor:
    """Return the rows' numbers, sorted by group. Inductor would choose its own sort by length."""
    return _order_operator(group_of_row)


def ends_on_host(counts: Tensor, weight: Tensor) -> Tensor:
    """Return `ends`, from each group's number of rows. One wait then serves all products."""
    return counts.cumsum(0, dtype=torch.int32).cpu()


def ends_for_one_launch(counts: Tensor, weight: Tensor) -> Tensor:
    """Do as `ends_on_host` does, but with no wait if CUDA's grouped kernel takes such weights."""
    _, outputs, inputs = weight.shape
    is_aligned = outputs % _ALIGNMENT == 0 and inputs % _ALIGNMENT == 0
    if weight.dtype != torch.bfloat16 or not is_aligned:
        return ends_on_host(counts, weight)
    return counts.cumsum(0, dtype=torch.int32)


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor, own: bool = False) -> Tensor:
    """Return (rows, out)."""
    return _grouped_mm_operator(x, weight, ends, own)


def product(x: Tensor, weight: Tensor, ends: Tensor, own: bool) -> Tensor:
    """Compute `grouped_mm`, with no gradient."""
    if len(x) == 0:
        return _empty_result(x, weight)
    x = x.contiguous()
    if not ends.is_cpu:
        return torch_private.grouped_mm(x, weight.mT, ends)

    mm = own_mm if own else torch_mm
    out = _empty_result(x, weight)
    for rows, group_weight in zip(_rows_of_groups(ends), weight, strict=True):
        mm(x[rows], group_weight.T, out[rows])
    return out


def weight_gradient(d_out: Tensor, x: Tensor, ends: Tensor, own: bool) -> Tensor:
    """Return (groups, out, in), from the gradient of the result, which is (rows, out)."""
    if len(x) == 0:
        return _empty_gradient(d_out, x, ends).zero_()
    d_out = d_out.contiguous()
    x = x.contiguous()
    if not ends.is_cpu:
        return _weight_gradient_in_one_launch(d_out, x, ends)

    mm = own_mm if own else torch_mm
    gradient = _empty_gradient(d_out, x, ends)
    for rows, group_gradient in zip(_rows_of_groups(ends), gradient, strict=True):
        mm(d_out[rows].T, x[rows], group_gradient)
    return gradient


def _weight_gradient_in_one_launch(d_out: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    gradient = torch_private.grouped_mm(d_out.T, x, ends)
    if _major_capability(x.device) == _HOPPER:
        return gradient
    # A B200 leaves the gradient of an empty group unset.
    counts = ends.diff(prepend=ends.new_zeros(1))
    return gradient.masked_fill_(counts[:, None, None] == 0, 0)


@cache
def _major_capability(gpu: torch.device) -> int:
    major, _ = torch.cuda.get_device_capability(gpu)
    return major


def _rows_of_groups(ends: Tensor) -> list[slice]:
    edges = [0, *ends.tolist()]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _stable_order(keys: Tensor) -> Tensor:
    return keys.argsort(stable=True)


def _empty_order(keys: Tensor) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.int64)


def _empty_result(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _empty_gradient(d_out: Tensor, x: Tensor, ends: Tensor, *_: object) -> Tensor:
    return x.new_empty(ends.shape[0], d_out.shape[1], x.shape[1])


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, own: bool) -> Tensor:
        _, weight_needs_gradient, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_gradient else None, weight, ends)
        ctx.own = own
        return _product_operator(x, weight, ends, own)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        x_needs_gradient, weight_needs_gradient, _, _ = ctx.needs_input_grad
        d_x = _product_operator(d_out, weight.mT, ends, ctx.own) if x_needs_gradient else None

        # The gradient must lie the same way round as the weight, or autograd would copy it.
        if not weight_needs_gradient:
            d_weight = None
        elif weight.stride(2) == 1:
            d_weight = _weight_gradient_operator(d_out, x, ends, ctx.own)
        else:
            d_weight = _weight_gradient_operator(x, d_out, ends, ctx.own).mT
        return d_x, d_weight, None, None


def _apply_grouped_product(x: Tensor, weight: Tensor, ends: Tensor, own: bool) -> Tensor:
    return _GroupedProduct.apply(x, weight, ends, own)


_order_operator = operator("stable_order", _stable_order, fake=_empty_order)
_product_operator = operator("grouped_product", product, fake=_empty_result)
_weight_gradient_operator = operator(
    "grouped_weight_gradient", weight_gradient, fake=_empty_gradient
)
_grouped_mm_operator = differentiable("grouped_mm", _apply_grouped_product)
