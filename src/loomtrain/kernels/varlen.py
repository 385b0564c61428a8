"""Variable-length attention: kernels that take the sequences end to end, with no padding."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor

from loomtrain.data.batch import StaticShape
from loomtrain.kernels import Attend, Attention
from loomtrain.kernels.sdpa import repeat_kv, sdpa_attention


@dataclass(frozen=True)
class VarlenAttention:
    kernel: Callable[..., Tensor]  # query, key, value, cu_seqlens, the longest length, causal, dropout
    supports: Callable[[Tensor, float, bool], bool]  # query, dropout, whether the lengths differ
    fallback: Attention = sdpa_attention

    def __call__(
        self, lengths: Sequence[int], causal: bool, device: torch.device, static: StaticShape | None = None
    ) -> Attend:
        cu_seqlens = cache(partial(torch.tensor, [0, *accumulate(lengths)], dtype=torch.int32, device=device))
        fallback, ragged = cache(partial(self.fallback, lengths, causal, device, static)), len(set(lengths)) > 1

        def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
            if not self.supports(query, dropout, ragged):
                return fallback()(query, key, value, dropout)
            return self.kernel(query, key, value, cu_seqlens(), max(lengths), causal, dropout).flatten(1)

        return attend


@cache
def torch_varlen_attn() -> Callable[..., Tensor] | None:
    """torch has had it in this form since 2.11."""
    kernel = find_spec("torch.nn.attention.varlen") and import_module("torch.nn.attention.varlen").varlen_attn
    return kernel if kernel and "window_size" in inspect.signature(kernel).parameters else None


def flash_attention(varlen_attn: Callable[..., Tensor]) -> VarlenAttention:
    """For CUDA. It has not been run on a GPU."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, causal: bool, _: float) -> Tensor:
        inputs = q, *repeat_kv(q, k, v), cu_seqlens, cu_seqlens, longest, longest
        return varlen_attn(*inputs, window_size=(-1, 0 if causal else -1))

    def supports(query: Tensor, dropout: float, ragged: bool) -> bool:
        size = query.shape[2]
        return ragged and not dropout and query.dtype == torch.bfloat16 and size % 8 == 0 and size <= 256

    return VarlenAttention(kernel, supports)
