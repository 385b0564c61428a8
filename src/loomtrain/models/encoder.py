"""The encoder: post-norm blocks with LayerNorm and learned positions."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from loomtrain.data import MicroBatch
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.models.base import Block, Model
from loomtrain.models.embedding import Embedding, VocabParallelEmbedding
from loomtrain.models.layers import ACTIVATIONS, Dropout, LayerNorm
from loomtrain.models.linear import (
    ClassifierLinear,
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    TensorParallel,
    project,
)
from loomtrain.models.lm_head import Logits, VocabParallelLinear
from loomtrain.models.mlp import create_mlp


class EncoderEmbedding(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.tokens = VocabParallelEmbedding(a.vocab_size, a.hidden_size, tp, a.pad_id)
        self.positions = Embedding(a.max_positions, a.hidden_size, tp, a.pad_id if a.first_position else None)
        self.types = Embedding(a.token_types, a.hidden_size, tp)
        self.norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.dropout = Dropout(a.hidden_dropout)

    def position_ids(self, batch: MicroBatch) -> Tensor:
        """Where positions start after the padding id, a padding token within a text is not counted."""
        if (pad_id := self.positions.pad_id) is None:
            return batch.positions
        real = (batch.tokens != pad_id).long()
        earlier = real.cumsum(0) - real
        starts = torch.arange(len(real), device=real.device) - batch.positions
        return pad_id + real * (earlier - earlier[starts] + 1)

    def forward(self, batch: MicroBatch) -> Tensor:
        x = self.tokens(batch.tokens) + self.types(batch.types) + self.positions(self.position_ids(batch))
        return self.dropout(self.norm(x))


class EncoderBlock(Block):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__(a, tp)
        self.query = ColumnParallelLinear(a.hidden_size, a.hidden_size, tp)
        self.key = ColumnParallelLinear(a.hidden_size, a.hidden_size, tp)
        self.value = ColumnParallelLinear(a.hidden_size, a.hidden_size, tp)
        self.output = RowParallelLinear(a.hidden_size, a.hidden_size, tp)
        self.attention_norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.mlp = create_mlp(a, tp, bias=True)
        self.mlp_norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.dropout = Dropout(a.hidden_dropout)
        # The key's bias adds the same to all of a query's scores, so its gradient is exactly zero. Computed, it
        # would be rounding noise that differs by layout, and Adam would blow that up to full-sized steps.
        self.key.get_parameter("bias").requires_grad_(False)

    def pre_attention(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self.split_heads, project(x, self.query, self.key, self.value)))

    def post_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.output(attended)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class MaskedLMHead(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.transform = Linear(a.hidden_size, a.hidden_size, tp)
        self.activation = ACTIVATIONS[a.family.lm_activation or a.activation]
        self.norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.output = VocabParallelLinear(a.vocab_size, a.hidden_size, tp, bias=True)

    def forward(self, x: Tensor) -> Logits:
        return self.output(self.norm(self.activation(self.transform(x))))


class PoolerHead(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.pooler_dropout = Dropout(a.classifier_dropout if a.family.pooler_dropout else 0.0)
        self.pooler = Linear(a.hidden_size, a.hidden_size, tp)
        self.dropout = Dropout(a.classifier_dropout)
        self.classifier = ClassifierLinear(a.hidden_size, len(a.labels), tp)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.pooler(self.pooler_dropout(x)).tanh()))


class Encoder(Model):
    embed_class, block_class = EncoderEmbedding, EncoderBlock
    head_classes: ClassVar = {Head.LM: MaskedLMHead, Head.CLASSIFICATION: PoolerHead}
