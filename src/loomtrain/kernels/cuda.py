"""Attention on NVIDIA GPUs. It has not been run on one."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from loomtrain.kernels import Kernels
from loomtrain.kernels.sdpa import repeat_kv, sdpa, sdpa_attention
from loomtrain.kernels.varlen import VarlenAttention


def cuda_kernels(varlen: bool) -> Kernels:
    kernel = torch_varlen_attn() if varlen else None
    return Kernels(flash_attention(kernel) if kernel else partial(sdpa_attention, kernel=cuda_sdpa))


def cuda_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, rate: float) -> Tensor:
    """Only the flash kernel takes grouped heads. Where it cannot run, torch would hold the whole matrix of scores."""
    if query.dtype != torch.bfloat16 or mask is not None:
        key, value = repeat_kv(query, key, value)
    return sdpa(query, key, value, mask, causal, rate)


@cache
def torch_varlen_attn() -> Callable[..., Tensor] | None:
    """torch has had it in this form since 2.11."""
    kernel = find_spec("torch.nn.attention.varlen") and import_module("torch.nn.attention.varlen").varlen_attn
    return kernel if kernel and "window_size" in inspect.signature(kernel).parameters else None


def flash_attention(varlen_attn: Callable[..., Tensor]) -> VarlenAttention:
    def kernel(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, causal: bool, _: float, window: int | None
    ) -> Tensor:
        inputs, reach = (q, *repeat_kv(q, k, v), cu_seqlens, cu_seqlens, longest, longest), (window or 0) - 1
        return varlen_attn(*inputs, window_size=(reach, 0 if causal else reach))

    def supports(query: Tensor, dropout: float, ragged: bool, windowed: bool) -> bool:
        size = query.shape[2]
        return (ragged or windowed) and not dropout and query.dtype == torch.bfloat16 and size % 8 == 0 and size <= 256

    return VarlenAttention(kernel, supports, partial(sdpa_attention, kernel=cuda_sdpa))
