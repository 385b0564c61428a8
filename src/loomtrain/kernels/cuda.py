"""The choice of kernels on NVIDIA GPUs. It has not been run on one."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from loomtrain.kernels import Kernels, grouped_mm, matmul
from loomtrain.kernels.sdpa import repeat_kv, sdpa, sdpa_attention
from loomtrain.kernels.varlen import VarlenAttention
from loomtrain.utils import torch_private

_UNLIMITED = -1  # as a side of the flash kernel's window
_HEAD_SIZE_MULTIPLE = 8
_LARGEST_HEAD = 256
_LARGEST_HEAD_WITH_DROPOUT = 192  # some GPUs lack the shared memory for more


def cuda_kernels(varlen: bool, grouped: bool = False) -> Kernels:
    """Return a GPU's kernels.

    With `varlen`, sequences of unequal length are not padded. With `grouped`, all experts' products
    take one launch.
    """
    padded_attention = partial(sdpa_attention, kernel=_attention_on_rows)
    kernels = Kernels(
        attention=padded_attention,
        linear=matmul.gpu_linear,
        weight_gradient=matmul.own_weight_gradient,
        group_ends=grouped_mm.ends_for_one_launch if grouped else grouped_mm.ends_on_host,
        sparse_embedding_grad=True,
        fuses_all_gradients=True,
        compiles_experts=True,
        bypasses_dispatcher=True,
    )
    if not varlen:
        return kernels
    attention = VarlenAttention(_flash_attention, _suits_flash, padded_attention)
    return replace(kernels, attention=attention)


def _attention_on_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, rate: float
) -> Tensor:
    # Only the flash kernel takes grouped heads. Given them where that kernel cannot run, torch
    # would hold the whole matrix of scores.
    flash_can_run = query.dtype == torch.bfloat16 and mask is None
    if not flash_can_run:
        key, value = repeat_kv(query, key, value)
    return sdpa(query, key, value, mask, causal, rate)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    causal: bool,
    rate: float,
    window: int | None,
) -> Tensor:
    behind = window - 1 if window else _UNLIMITED
    ahead = 0 if causal else behind
    return torch_private.varlen_flash_attention(
        query, key, value, cu_seqlens, longest, rate, behind, ahead
    )


def _suits_flash(query: Tensor, rate: float, is_irregular: bool) -> bool:
    if not is_irregular:
        return False  # equal lengths go through SDPA, which may choose cuDNN's faster kernel
    if query.dtype != torch.bfloat16:
        return False
    head_size = query.shape[2]
    largest = _LARGEST_HEAD_WITH_DROPOUT if rate > 0 else _LARGEST_HEAD
    return head_size % _HEAD_SIZE_MULTIPLE == 0 and head_size <= largest
