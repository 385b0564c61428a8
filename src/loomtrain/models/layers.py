"""The layers that both families are made of. Activations are (tokens, width): there is no batch dimension."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from loomtrain.operations import Attend, Drop

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class Seam:
    """Where a split model would be joined. On one device each of these does nothing.

    Between sub-layers a model holds some of the tokens at full width; within one, all tokens at part of the width.
    """

    def gather(self, some_tokens: Tensor) -> Tensor:
        return some_tokens

    def scatter(self, partial_sums: Tensor) -> Tensor:
        """Sum over the parts, and keep some of the tokens."""
        return partial_sums

    def own(self, all_tokens: Tensor) -> Tensor:
        return all_tokens

    def share(self, some_tokens: Tensor) -> Tensor:
        """Gather for a loss that every part computes in full, and that must still count once."""
        return some_tokens

    def total(self, partial_sums: Tensor) -> Tensor:
        return partial_sums

    def largest(self, values: Tensor) -> Tensor:
        return values


def weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class Part(nn.Module):
    """A module whose activations can be computed again in the backward pass, rather than kept."""

    compute: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        self.recompute: Callable[..., Any] | None = None  # the device's way to

    def forward(self, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return self.recompute(self.compute, *inputs)
        return self.compute(*inputs)


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.drop: Drop = functional.dropout  # or the device's way to

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(x, self.rate) if self.training and self.rate else x


class Linear(nn.Module):
    """With a seam it ends a sub-layer: its products are partial sums, and the bias is added once, to their total."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, seam: Seam | None = None) -> None:
        super().__init__()
        self.weight = weights(outputs, inputs)
        self.bias = weights(outputs) if bias else None
        self.seam = seam
        self.lora_a: nn.Parameter | None = None  # see lora.py
        self.lora_b: nn.Parameter | None = None
        self.lora_scale, self.lora_dropout = 0.0, Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = functional.linear(self.lora_dropout(x), self.lora_a)
            y = y + functional.linear(narrow * self.lora_scale, self.lora_b)
        if self.seam is not None:
            y = self.seam.scatter(y)
        return y if self.bias is None else y + self.bias


class Table(nn.Module):
    """An embedding that is never split. As in `transformers`, the padding row learns nothing."""

    def __init__(self, rows: int, width: int, pad_id: int | None = None) -> None:
        super().__init__()
        self.weight = weights(rows, width)
        self.pad_id = pad_id

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight, self.pad_id)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = weights(width), weights(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class RMSNorm(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weights(width), eps

    def compute(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class CoreAttention(Part):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def compute(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, self.dropout if self.training else 0.0)
