"""Variable-length attention: kernels that take the sequences end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from loomtrain.data.batch import StaticShape
from loomtrain.kernels import Attend, Attention
from loomtrain.kernels.sdpa import sdpa_attention
from loomtrain.utils.transfer import to_device


@dataclass(frozen=True)
class VarlenAttention:
    kernel: Callable[..., Tensor]  # query, key, value, cu_seqlens, the longest length, causal, dropout
    supports: Callable[[Tensor, float, bool], bool]  # query, dropout, whether the lengths differ
    fallback: Attention = sdpa_attention

    def __call__(
        self, lengths: Sequence[int], causal: bool, device: torch.device, static: StaticShape | None = None
    ) -> Attend:
        cu_seqlens = cache(lambda: to_device(np.cumsum([0, *lengths], dtype=np.int32), device))
        fallback, ragged = cache(partial(self.fallback, lengths, causal, device, static)), len(set(lengths)) > 1

        def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
            if not self.supports(query, dropout, ragged):
                return fallback()(query, key, value, dropout)
            return self.kernel(query, key, value, cu_seqlens(), max(lengths), causal, dropout).flatten(1)

        return attend
