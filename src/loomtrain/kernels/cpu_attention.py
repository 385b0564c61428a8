"""Our own attention kernel for x86: native/attention.cpp, wrapped as torch operators.

Torch's kernel holds every score under dropout, pads sequences of unequal length, and computes much
of what a causal mask hides.

Queries, outputs and all gradients are (tokens, heads, size); keys and values may have fewer heads.
`edges` holds where each sequence starts, and where the last one ends. A query sees the keys from
`behind` positions before it to `ahead` positions after it.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels import native
from loomtrain.kernels.cpu_dropout import new_seed
from loomtrain.kernels.operators import operator
from loomtrain.utils import torch_private


class _Job(ctypes.Structure):
    """The struct of that name in native/attention.cpp."""

    _fields_ = (
        ("query", ctypes.c_void_p),
        ("key", ctypes.c_void_p),
        ("value", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("d_out", ctypes.c_void_p),
        ("d_query", ctypes.c_void_p),
        ("d_key", ctypes.c_void_p),
        ("d_value", ctypes.c_void_p),
        ("softmaxes", ctypes.c_void_p),
        ("edges", ctypes.c_void_p),
        ("sequences", ctypes.c_long),
        ("heads", ctypes.c_long),
        ("kv_heads", ctypes.c_long),
        ("head_size", ctypes.c_long),
        ("is_bf16", ctypes.c_long),
        ("behind", ctypes.c_long),
        ("ahead", ctypes.c_long),
        ("seed", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("dropout_rate", ctypes.c_double),
    )


def suits(query: Tensor, rate: float = 0.0, is_irregular: bool = False) -> bool:
    """Whether this kernel is faster than torch's for a query of that dtype."""
    if query.dtype == torch.bfloat16:
        return not torch_private.cpu_has_amx()  # torch's products use AMX, and ours do not
    return query.dtype == torch.float32


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    causal: bool,
    rate: float,
    window: int | None = None,
) -> Tensor:
    """Attend within sequences, as a `VarlenKernel`."""
    edges = cu_seqlens.long()
    behind = (window or longest) - 1
    ahead = 0 if causal else behind
    # Without dropout the seed is not used, and torch's generator must not move.
    seed = new_seed() if rate > 0 else edges[0]
    return _Attention.apply(query, key, value, edges, seed, behind, ahead, rate)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        edges: Tensor,
        seed: Tensor,
        behind: int,
        ahead: int,
        rate: float,
    ) -> Tensor:
        out, softmaxes = _forward_operator(query, key, value, edges, seed, behind, ahead, rate)
        ctx.save_for_backward(out, softmaxes, query, key, value, edges, seed)
        ctx.kv_heads = key.shape[1]
        ctx.behind = behind
        ctx.ahead = ahead
        ctx.rate = rate
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_query, d_key, d_value = _backward_operator(
            d_out, list(ctx.saved_tensors), ctx.behind, ctx.ahead, ctx.rate
        )
        # The kernel gives a gradient for each query head. Heads that share keys add theirs up.
        if ctx.kv_heads < d_query.shape[1]:
            d_key = d_key.unflatten(1, (ctx.kv_heads, -1)).sum(2)
            d_value = d_value.unflatten(1, (ctx.kv_heads, -1)).sum(2)
        return d_query, d_key, d_value, None, None, None, None, None


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Tensor,
    seed: Tensor,
    behind: int,
    ahead: int,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the kernel's `Softmax` of each query as (tokens, heads, 2)."""
    out, softmaxes = _empty_results(query)
    tensors = {
        "query": query,
        "key": key,
        "value": value,
        "edges": edges,
        "out": out,
        "softmaxes": softmaxes,
    }
    _run("attend", tensors, seed, behind, ahead, rate)
    return out, softmaxes


def _backward(
    d_out: Tensor, saved: list[Tensor], behind: int, ahead: int, rate: float
) -> tuple[Tensor, Tensor, Tensor]:
    out, softmaxes, query, key, value, edges, seed = saved
    d_query, d_key, d_value = _empty_gradients(d_out)
    tensors = {
        "query": query,
        "key": key,
        "value": value,
        "edges": edges,
        "out": out,
        "softmaxes": softmaxes,
        "d_out": d_out,
        "d_query": d_query,
        "d_key": d_key,
        "d_value": d_value,
    }
    _run("attend_backward", tensors, seed, behind, ahead, rate)
    return d_query, d_key, d_value


def _run(
    function_name: str,
    tensors: dict[str, Tensor],
    seed: Tensor,
    behind: int,
    ahead: int,
    rate: float,
) -> None:
    """Call the kernel. `tensors` has the names of the job's fields."""
    # This keeps any copies alive until the kernel has returned.
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    addresses = {name: tensor.data_ptr() for name, tensor in contiguous.items()}

    query = tensors["query"]
    key = tensors["key"]
    value = tensors["value"]
    edges = tensors["edges"]
    tokens, heads, head_size = query.shape
    kv_heads = key.shape[1]
    # The kernel would silently read past the end of tensors that do not fit together.
    assert edges[-1] == tokens
    assert key.shape == value.shape == (tokens, kv_heads, head_size)
    assert heads % kv_heads == 0
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.float32, torch.bfloat16)

    job = _Job(
        **addresses,
        sequences=len(edges) - 1,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        is_bf16=query.dtype == torch.bfloat16,
        behind=behind,
        ahead=ahead,
        seed=int(seed),
        threads=torch.get_num_threads(),
        dropout_rate=rate,
    )
    native.call(function_name, job)


def _empty_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out = query.new_empty(query.shape)
    softmaxes = query.new_empty((*query.shape[:2], 2), dtype=torch.float32)
    return out, softmaxes


def _empty_gradients(d_out: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape)


_forward_operator = operator("attend", _forward, fake=_empty_results)
_backward_operator = operator("attend_backward", _backward, fake=_empty_gradients)
