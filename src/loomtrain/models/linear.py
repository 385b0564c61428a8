"""Linear layers. Each says how tensor parallelism shards its parameters, and runs the collective that this needs.

Outside a column-parallel and row-parallel pair, a rank holds some of the tokens at full width. Between the two, it
holds all tokens at part of the width.
"""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from loomtrain.models.layers import Dropout, meta_parameter


class TensorParallel:
    """The collectives that layers call. Here they do nothing; parallel/tensor_parallel.py has the real ones."""

    size = 1

    def all_gather(self, local_tokens: Tensor) -> Tensor:
        return local_tokens

    def all_gather_for_loss(self, local_tokens: Tensor) -> Tensor:
        """For a loss that every rank computes in full: only the local tokens get a gradient, so it counts once."""
        return local_tokens

    def reduce_scatter(self, partial_sums: Tensor) -> Tensor:
        return partial_sums

    def local_tokens(self, all_tokens: Tensor) -> Tensor:
        return all_tokens

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        return values

    def all_reduce_max(self, values: Tensor) -> Tensor:
        return values


NO_TP = TensorParallel()


class Linear(nn.Module):
    """Replicated on every rank."""

    shard_dims: ClassVar[dict[str, int]] = {}  # by parameter; the others are replicated

    def __init__(self, inputs: int, outputs: int, tp: TensorParallel, bias: bool = True) -> None:
        super().__init__()
        self.weight = meta_parameter(outputs, inputs)
        self.bias = meta_parameter(outputs) if bias else None
        self.tp = tp
        self.lora_a: nn.Parameter | None = None  # see lora.py
        self.lora_b: nn.Parameter | None = None
        self.lora_scale, self.lora_dropout = 0.0, Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.add_bias(self.matmul(x))

    def matmul(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        if self.lora_a is not None and self.lora_b is not None:
            low_rank = functional.linear(self.lora_dropout(x), self.lora_a)
            y = y + functional.linear(low_rank * self.lora_scale, self.lora_b)
        return y

    def add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias


class ColumnParallelLinear(Linear):
    shard_dims: ClassVar = {"weight": 0, "bias": 0, "lora_b": 0}

    def forward(self, x: Tensor, gathered: bool = False) -> Tensor:
        return self.add_bias(self.matmul(x if gathered else self.tp.all_gather(x)))


class KeyValueLinear(ColumnParallelLinear):
    """Sharded in whole heads. With more ranks than key/value heads, several ranks hold the same head."""


class RowParallelLinear(Linear):
    shard_dims: ClassVar = {"weight": 1, "lora_a": 1}

    def forward(self, x: Tensor) -> Tensor:
        return self.add_bias(self.tp.reduce_scatter(self.matmul(x)))


class ClassifierLinear(Linear):
    """Replicated, and gives every rank the logits of all examples."""

    def forward(self, x: Tensor) -> Tensor:
        return self.tp.all_gather_for_loss(super().forward(x))


def project(x: Tensor, *layers: ColumnParallelLinear) -> list[Tensor]:
    """Apply several column-parallel layers to one input, with one all-gather."""
    x = layers[0].tp.all_gather(x)
    return [layer(x, gathered=True) for layer in layers]
