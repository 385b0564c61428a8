"""The operations for which a device may have a faster implementation than torch's default."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from loomtrain.data.batch import StaticShape
from loomtrain.kernels.grouped_mm import ends_on_host
from loomtrain.kernels.grouped_mm import grouped_mm as default_grouped_mm
from loomtrain.kernels.matmul import own_weight_gradient, torch_mm, torch_weight_gradient
from loomtrain.kernels.sdpa import sdpa_attention

# Takes query, key and value as (tokens, heads, size), and the dropout rate.
# Returns (tokens, heads * size).
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class Attention(Protocol):
    def __call__(
        self,
        lengths: Sequence[int],
        causal: bool,
        device: torch.device,
        static: StaticShape | None = None,
        window: int | None = None,
    ) -> Attend:
        """Prepare attention for one micro-batch, whose sequences of these lengths lie end to end.

        With a `window`, a query sees only the keys at a distance below it.
        """


@dataclass(frozen=True)
class Kernels:
    """A device's choice of kernels, which the model calls. The defaults run on any device."""

    attention: Attention = sdpa_attention
    dropout: Callable[[Tensor, float], Tensor] = torch.nn.functional.dropout
    # Activation checkpointing: takes a function and its inputs.
    checkpoint: Callable[..., Any] = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    linear: Callable[..., Tensor] = torch.nn.functional.linear
    # A product into a given tensor, without gradients.
    mm: Callable[..., Tensor] = torch_mm
    # The gradient of a weight, as `linear` computes it. None means that it went into its sum.
    weight_gradient: Callable[[Tensor, Tensor, Tensor], Tensor | None] = torch_weight_gradient
    # The experts' product: takes the rows, the weights, and the result of `group_ends`.
    grouped_mm: Callable[[Tensor, Tensor, Tensor], Tensor] = default_grouped_mm
    # Takes each expert's count of rows, and the weights. Returns where each expert's rows end.
    group_ends: Callable[[Tensor, Tensor], Tensor] = ends_on_host

    # How many logits the LM head computes at a time.
    logits_per_chunk: int = 1 << 27
    # Whether an embedding's gradient holds only the rows of the batch's tokens.
    sparse_embedding_grad: bool = False
    # Whether gradient fusion also covers the LM head, and the buckets of ZeRO-2 and ZeRO-3.
    fuses_all_gradients: bool = False
    # Whether the experts are a compiled region.
    compiles_experts: bool = False
    # Whether compiled graphs call our operators' functions directly. A profile then shows only the
    # kernels that those launch, which on a CPU would be none.
    bypasses_dispatcher: bool = False
    # Whether AdamW runs on native/adamw.cpp.
    own_adamw: bool = False
    # Whether compiled blocks recompute element-wise results. They then keep a quarter less.
    recompute_elementwise: bool = False

    @property
    def fuses_gradients(self) -> bool:
        """Whether weights' gradients go straight into the step's sums: see gradient_fusion.py."""
        return self.weight_gradient is own_weight_gradient
