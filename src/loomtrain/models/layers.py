"""Norms, dropout and attention. Activations are (tokens, width): there is no batch dimension."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from loomtrain.kernels import Attend

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def meta_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class Checkpointable(nn.Module):
    """A module that activation checkpointing can wrap: its activations are then recomputed in the backward pass."""

    checkpoint_name: ClassVar[str]  # as in model.activations_checkpoint_recompute
    compute: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        self.checkpoint: Callable[..., Any] | None = None

    def forward(self, *inputs: Any) -> Any:
        if self.checkpoint and torch.is_grad_enabled():
            return self.checkpoint(self.compute, *inputs)
        return self.compute(*inputs)


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.kernel: Callable[[Tensor, float], Tensor] = functional.dropout

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.rate) if self.training and self.rate else x


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = meta_parameter(width), meta_parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class RMSNorm(Checkpointable):
    checkpoint_name = "LlamaRMSNorm"

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = meta_parameter(width), eps

    def compute(self, x: Tensor) -> Tensor:
        # As in `transformers`, the weight is applied after the result has been rounded to the input's type.
        return self.weight * functional.rms_norm(x, self.weight.shape, eps=self.eps)


class CoreAttention(Checkpointable):
    checkpoint_name = "CoreAttention"

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def compute(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, self.dropout if self.training else 0.0)
