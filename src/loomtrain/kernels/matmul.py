"""The matrix product: torch's, and our operators, which add a weight's gradient to its sum.

On a CPU, the operators call our own kernel where it is faster. On AMD's CPUs with AVX-512, torch's
MKL is slow in fp32. Its oneDNN, which serves bf16, generates and keeps code for every new number of
rows. With AVX2, MKL is behind only where the right factor is transposed, as in a forward pass.

A product is of `left`, (rows, depth), and `right`, (depth, columns). A linear layer takes `x`,
(tokens, in), and a `weight`, (out, in).
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loomtrain.kernels import native
from loomtrain.kernels.gradient_fusion import claim_sum
from loomtrain.kernels.operators import differentiable, operator

# Below these, in fp32, the call and the copy of a factor cost more than they gain.
_SMALLEST_WEIGHT = 1 << 15
_FEWEST_MULTIPLICATIONS = 1 << 22

_AMPERE = 8  # a GPU's major compute capability


def torch_mm(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write the product to `out`, or add it. `out` may be fp32 for factors in bf16."""
    if out.dtype == left.dtype:
        if add:
            return out.addmm_(left, right)
        return torch.mm(left, right, out=out)
    if out.is_cuda and _multiplies_into_fp32(out.device):
        if add:
            return torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    product = left @ right
    return out.add_(product) if add else out.copy_(product)


@cache
def _multiplies_into_fp32(gpu: torch.device) -> bool:
    """Whether one call of cuBLAS takes factors in bf16 and gives fp32."""
    major, _ = torch.cuda.get_device_capability(gpu)
    return major >= _AMPERE and torch.version.hip is None


def torch_weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return d_out.T @ x


def own_mm(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Do as `torch_mm` does, with the faster of the two kernels."""
    _mm_operator(left, right, out, add)
    return out


def own_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as torch's `linear` does, but add the weight's gradient straight to the step's sum."""
    if x.dim() != 2 or (x.dtype == torch.float32 and weight.numel() < _SMALLEST_WEIGHT):
        return functional.linear(x, weight, bias)
    if torch.is_grad_enabled():
        out = _linear_operator(x, weight)
    else:
        out = _product_operator(x, weight)
    if bias is None:
        return out
    return out.add_(bias)


def gpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `own_linear` does, but leave the other two products to torch and its compiler."""
    if x.dim() != 2 or not (weight.requires_grad and torch.is_grad_enabled()):
        return functional.linear(x, weight, bias)
    out = _gpu_linear_operator(x, weight)
    if bias is None:
        return out
    return out + bias


# The native kernel.


class _Product(ctypes.Structure):
    """The struct of that name in native/matmul.cpp."""

    _fields_ = (
        ("left", ctypes.c_void_p),
        ("right", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("rows", ctypes.c_long),
        ("depth", ctypes.c_long),
        ("columns", ctypes.c_long),
        ("left_row_stride", ctypes.c_long),
        ("left_column_stride", ctypes.c_long),
        ("right_row_stride", ctypes.c_long),
        ("right_column_stride", ctypes.c_long),
        ("out_row_stride", ctypes.c_long),
        ("add", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("factors_are_bf16", ctypes.c_long),
        ("out_is_bf16", ctypes.c_long),
    )


def native_mm(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Do as `torch_mm` does, with native/matmul.cpp wherever that can."""
    rows, depth = left.shape
    columns = right.shape[1]
    # The kernel would silently read past the end of tensors that do not fit together.
    assert left.dtype == right.dtype
    assert left.dtype in (torch.float32, torch.bfloat16)
    assert out.dtype in (torch.float32, left.dtype)
    assert right.shape[0] == depth
    assert out.shape == (rows, columns)

    out_is_bf16 = out.dtype == torch.bfloat16
    if depth == 0 or out.stride(1) != 1 or (add and out_is_bf16):
        torch_mm(left, right, out, add)
        return

    left = _with_a_unit_stride(left)
    right = _with_a_unit_stride(right)
    # By position, in the order of the fields: keywords would slow every product of a step.
    product = _Product(
        left.data_ptr(),
        right.data_ptr(),
        out.data_ptr(),
        rows,
        depth,
        columns,
        *left.stride(),
        *right.stride(),
        out.stride(0),
        add,
        torch.get_num_threads(),
        left.dtype == torch.bfloat16,
        out_is_bf16,
    )
    native.call("matmul", product)


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    if 1 in matrix.stride():
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


@cache
def _is_amd() -> bool:
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _native_is_faster(left: Tensor, right: Tensor) -> bool:
    """Choose by the kind of CPU and not by timing, so that a machine always gives the same bits."""
    if not (left.is_cpu and _is_amd()):
        return False
    if left.dtype != torch.float32:
        return True
    if left.shape[0] * right.numel() < _FEWEST_MULTIPLICATIONS:
        return False
    right_is_transposed = right.stride(0) == 1
    return native.instruction_set() != "avx2" or right_is_transposed


# The operators, each with the function that gives its result's shape to the compiler.


def _faster_mm(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    if _native_is_faster(left, right):
        native_mm(left, right, out, add)
    else:
        torch_mm(left, right, out, add)


def _no_result(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    return


def _times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    out = _empty_result(x, weight)
    _faster_mm(x, weight.T, out, add=False)
    return out


def _empty_result(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    """Return the weight's gradient, or None if it went into the step's sum."""
    # Were `d_out` transposed in the graph, Inductor would write it to memory both ways round.
    left = d_out.T
    claimed = claim_sum(weight)
    if claimed is None:
        gradient = _empty_gradient(d_out, x, weight)
        _faster_mm(left, x, gradient, add=False)
        return gradient
    gradient_sum, is_started = claimed
    _faster_mm(left, x, gradient_sum, add=is_started)
    return None


def _empty_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        _, weight_needs_gradient = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_gradient else None, weight)
        return _product_operator(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs_gradient, weight_needs_gradient = ctx.needs_input_grad
        d_x = _product_operator(d_out, weight.T) if x_needs_gradient else None
        d_weight = own_weight_gradient(d_out, x, weight) if weight_needs_gradient else None
        return d_x, d_weight


def _apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(x, weight)


class _GpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs_gradient, _ = ctx.needs_input_grad
        d_x = d_out @ weight if x_needs_gradient else None
        return d_x, own_weight_gradient(d_out, x, weight)


def _apply_gpu_linear(x: Tensor, weight: Tensor) -> Tensor:
    return _GpuLinear.apply(x, weight)


_mm_operator = operator("mm", _faster_mm, fake=_no_result, mutates=["out"])
_product_operator = operator("product", _times_transposed, fake=_empty_result)
own_weight_gradient = operator(
    "weight_gradient",
    _weight_gradient,
    fake=_empty_gradient,
    schema="(Tensor d_out, Tensor x, Tensor weight) -> Tensor?",
)
_linear_operator = differentiable("linear", _apply_linear)
_gpu_linear_operator = differentiable("gpu_linear", _apply_gpu_linear)
