"""What the decoder and the encoder share: their structure, and the forward pass."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loomtrain.data import MicroBatch
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.kernels import Attend, Kernels
from loomtrain.models.layers import Checkpointable, CoreAttention, Dropout
from loomtrain.models.linear import NO_TP, TensorParallel
from loomtrain.models.lm_head import VocabParallelLinear


class Block(Checkpointable):
    """A transformer block. Its two halves are compiled, and attention runs between them.

    Each half treats the tokens one by one, so a graph depends only on their number, not on the sequences' lengths.
    """

    checkpoint_name = "block"

    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.core = CoreAttention(a.attention_dropout)
        self.head_size, self.tp = a.head_size, tp

    def pre_attention(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, ...]:
        """Query, key and value."""
        raise NotImplementedError

    def post_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        raise NotImplementedError

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_size))

    def compute(self, x: Tensor, attend: Attend, positional: tuple[Tensor, ...], kept: Tensor | None) -> Tensor:
        """With `kept`, only those positions are computed after attention."""
        attended = self.core(attend, *self.pre_attention(x, *positional))
        if kept is not None:
            x = self.tp.all_gather(x).index_select(0, self.tp.local_tokens(kept))
            attended = attended.index_select(0, kept)
        return self.post_attention(x, attended)


class Model(nn.Module):
    embed_class: ClassVar[type]
    block_class: ClassVar[type]
    head_classes: ClassVar[dict[Head, type]]

    def __init__(self, a: Architecture, head: Head, tp: TensorParallel = NO_TP, kernels: Kernels = Kernels()):
        super().__init__()
        self.architecture, self.head_kind, self.kernels = a, head, kernels
        self.embed = self.embed_class(a, tp)
        # By layer number, which stays the same on a pipeline stage that holds only some layers.
        self.blocks = nn.ModuleDict({str(layer): self.block_class(a, tp) for layer in range(a.layers)})
        self.head = self.head_classes[head](a, tp)
        if a.tied and head is Head.LM:
            self.head.output.weight = self.embed.tokens.weight
        for module in self.modules():
            if isinstance(module, Dropout):
                module.kernel = kernels.dropout
            elif isinstance(module, VocabParallelLinear):
                module.rows_per_chunk = max(16, kernels.logits_per_chunk * tp.size // a.vocab_size)

    def forward(self, layers: range, x: Tensor | None, batch: MicroBatch) -> Any:
        """Run some layers: from the tokens if they are the first, and through the head if they are the last."""
        if x is None:
            x = self.embed(batch).requires_grad_(torch.is_grad_enabled())  # even if frozen: one graph for all blocks
        attend, positional, last = self.attention(batch), self.positional(batch), self.architecture.layers - 1
        for layer in layers:
            x = self.blocks[str(layer)](x, attend, positional, batch.label_positions if layer == last else None)
        return self.head(x) if last in layers else x

    def attention(self, batch: MicroBatch) -> Attend:
        return self.kernels.attention(batch.lengths, self.architecture.causal, batch.tokens.device, batch.static)

    def positional(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """What every block needs to know of the positions."""
        return ()

    def aliases(self) -> dict[str, list[str]]:
        """All names of each parameter, by its first name, under which a checkpoint stores it."""
        names: dict[int, list[str]] = {}
        for name, parameter in self.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        return {each[0]: each for each in names.values()}

    def apply_activation_checkpointing(self, names: tuple[str, ...]) -> None:
        for module in self.modules():
            if isinstance(module, Checkpointable) and module.checkpoint_name in names:
                module.checkpoint = self.kernels.checkpoint
