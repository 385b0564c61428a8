"""The matrix product: torch's, and ours for AMD's CPUs with AVX-512.

There torch's MKL is slow in fp32. Its oneDNN, which serves bf16, generates and keeps code for every new number of rows.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loomtrain.kernels import native

# Below these, in fp32, the call and the copy of a factor cost more than they gain.
_SMALLEST_WEIGHT, _FEWEST_MULTIPLICATIONS = 1 << 16, 1 << 25
_NUMBERS: tuple[str, ...] = (
    "rows",
    "depth",
    "columns",
    "a_down",
    "a_across",
    "b_down",
    "b_across",
    "c_down",
    "add",
    "threads",
)
_NUMBERS += "bf16", "c_bf16"


class _Product(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in "abc"), *((name, ctypes.c_long) for name in _NUMBERS))


@cache
def ours_is_faster() -> bool:
    """By the kind of CPU and not by timing, so that one machine always gives the same bits."""
    return native.instruction_set() != "avx2" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def torch_mm(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Writes the product to `out`, or adds it. `out` may be fp32 for factors in bf16."""
    if out.dtype != a.dtype:
        return (out.add_ if add else out.copy_)(a @ b)
    return out.addmm_(a, b) if add else torch.mm(a, b, out=out)


def own_mm(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    if a.dtype == torch.float32 and len(a) * b.numel() < _FEWEST_MULTIPLICATIONS:
        return torch_mm(a, b, out, add)
    _mm(a, b, out, add)
    return out


def own_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dim() != 2 or (x.dtype == torch.float32 and weight.numel() < _SMALLEST_WEIGHT):
        return functional.linear(x, weight, bias)
    return _linear(x, weight) if bias is None else _linear(x, weight).add_(bias)


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    (rows, depth), columns = a.shape, b.shape[1]
    assert a.dtype == b.dtype in (torch.float32, torch.bfloat16) and out.dtype in (torch.float32, a.dtype)
    assert len(b) == depth and out.shape == (rows, columns)
    halves = a.dtype == torch.bfloat16, out.dtype == torch.bfloat16
    if not depth or out.stride(1) != 1 or (add and halves[1]):
        torch_mm(a, b, out, add)
        return
    a, b = (each if 1 in each.stride() else each.clone(memory_format=torch.contiguous_format) for each in (a, b))
    numbers = rows, depth, columns, *a.stride(), *b.stride(), out.stride(0), add, torch.get_num_threads(), *halves
    native.call("matmul", _Product(a.data_ptr(), b.data_ptr(), out.data_ptr(), *numbers))


def _empty_result(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@torch.library.custom_op("loomtrain::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return own_mm(x, weight.T, _empty_result(x, weight))


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, inputs[1])


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    d_x = _linear(d_out, weight.T) if ctx.needs_input_grad[0] else None
    return d_x, None if x is None else _linear(d_out.T, x.T)


_mm = torch.library.custom_op("loomtrain::mm", multiply, mutates_args=["out"])
_linear.register_fake(_empty_result)
_linear.register_autograd(_backward, setup_context=_setup_context)
