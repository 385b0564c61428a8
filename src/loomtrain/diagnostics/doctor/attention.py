"""The device's attention kernel against its formula, in every form that a model can ask for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from loomtrain.data.batch import StaticShape
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.diagnostics.doctor.check import Finding
from loomtrain.diagnostics.doctor.formula import KernelTrial, check_share_dropped

_HEADS = 4
_WINDOW = 21


@dataclass(frozen=True)
class _Case:
    """A micro-batch of two rows, and the kind of attention over it."""

    ragged: bool
    causal: bool
    kv_heads: int
    window: int | None
    dropout: float

    # With dropout a head must be wider than a row is long: see `_check_case`.

    @property
    def row_length(self) -> int:
        return 64 if self.dropout else 200

    @property
    def head_size(self) -> int:
        return 128 if self.dropout else 64

    @property
    def lengths(self) -> list[int]:
        if self.ragged:
            return [self.row_length, 1, 23, self.row_length - 24]
        return [self.row_length, self.row_length]

    def positions(self) -> Tensor:
        """Return each token's position in its sequence: [tokens]."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    def visible(self) -> Tensor:
        """Return which keys each query may see: [queries, keys]."""
        sequences = torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))
        positions = self.positions()
        distance = positions[:, None] - positions
        visible = sequences[:, None] == sequences
        if self.causal:
            visible &= distance >= 0
        if self.window:
            visible &= distance.abs() < self.window
        return visible

    def __str__(self) -> str:
        words = [
            "ragged" if self.ragged else "equal-length",
            "causal" if self.causal else "bidirectional",
        ]
        if self.kv_heads < _HEADS:
            words.append("grouped-query")
        if self.window:
            words.append("sliding-window")
        return " ".join([*words, "attention"])


def check_attention(device: RankDevice, dtype: torch.dtype, dropout: float) -> Iterator[Finding]:
    variants = ((_HEADS, None), (_HEADS // 2, None), (_HEADS // 2, _WINDOW))
    for ragged, causal, (kv_heads, window) in product((True, False), (True, False), variants):
        cudnn_was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        # So that the kernel is the one that a run with such lengths gets.
        device.expect_lengths(fixed=not ragged)
        device.expect_attention_dropout(dropout)
        yield from _check_case(device, dtype, _Case(ragged, causal, kv_heads, window, dropout))
        torch.backends.cuda.enable_cudnn_sdp(cudnn_was_enabled)


def _check_case(device: RankDevice, dtype: torch.dtype, case: _Case) -> Iterator[Finding]:
    tokens = sum(case.lengths)
    query = torch.randn(tokens, _HEADS, case.head_size)
    key = torch.randn(tokens, case.kv_heads, case.head_size)
    value = torch.randn(tokens, case.kv_heads, case.head_size)
    if case.dropout:
        # Column p of the result is then the weight of the key at position p, or 0 if it is dropped.
        one_hot = functional.one_hot(case.positions(), case.row_length)
        value[..., : case.row_length] = one_hot[:, None]

    static = None
    if device.capabilities.static_shapes:
        static = StaticShape(2, case.row_length, tokens, packed=case.ragged, masked=case.ragged)
    attend = device.kernels.attention(
        case.lengths, case.causal, device.torch_device, static, case.window
    )

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, case.dropout)

    trial = KernelTrial.run(kernel, device, dtype, query=query, key=key, value=value)
    is_kept = _kept_weights(trial.result, case) if case.dropout else None

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key = key.repeat_interleave(_HEADS // case.kv_heads, 1)
        value = value.repeat_interleave(_HEADS // case.kv_heads, 1)
        scores = torch.einsum("qhd,khd->hqk", query, key) / math.sqrt(case.head_size)
        weights = scores.masked_fill(~case.visible(), -math.inf).softmax(-1)
        if is_kept is not None:
            weights = weights * is_kept / (1 - case.dropout)
        return torch.einsum("hqk,khd->qhd", weights, value).flatten(1)

    yield from trial.against(str(case), formula)
    if is_kept is not None:
        yield from check_share_dropped(str(case), is_kept[:, case.visible()])


def _kept_weights(result: Tensor, case: _Case) -> Tensor:
    """From the result [queries, heads * size], read dropout's mask: [heads, queries, keys]."""
    by_head = result.unflatten(1, (_HEADS, case.head_size))
    weights = by_head[..., case.positions()]
    return weights.transpose(0, 1) != 0
