"""The decoder: pre-norm blocks with RMSNorm, rotary positions and grouped-query attention."""

from typing import ClassVar

from torch import Tensor, nn

from loomtrain.data import MicroBatch
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.models.base import Block, Model
from loomtrain.models.embedding import VocabParallelEmbedding
from loomtrain.models.layers import Dropout, RMSNorm
from loomtrain.models.linear import (
    ClassifierLinear,
    ColumnParallelLinear,
    KeyValueLinear,
    RowParallelLinear,
    TensorParallel,
    project,
)
from loomtrain.models.lm_head import Logits, VocabParallelLinear
from loomtrain.models.mlp import create_mlp
from loomtrain.models.rope import apply_rope, rope_tables


class DecoderEmbedding(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.tokens = VocabParallelEmbedding(a.vocab_size, a.hidden_size, tp, a.pad_id)
        self.dropout = Dropout(a.hidden_dropout)  # Megatron's Llama has hidden dropout; Hugging Face's has none

    def forward(self, batch: MicroBatch) -> Tensor:
        return self.dropout(self.tokens(batch.tokens))


class DecoderBlock(Block):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__(a, tp)
        self.attention_norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.query = ColumnParallelLinear(a.hidden_size, a.heads * a.head_size, tp, a.attention_bias)
        self.key = KeyValueLinear(a.hidden_size, a.kv_heads * a.head_size, tp, a.attention_bias)
        self.value = KeyValueLinear(a.hidden_size, a.kv_heads * a.head_size, tp, a.attention_bias)
        self.output = RowParallelLinear(a.heads * a.head_size, a.hidden_size, tp, a.attention_bias)
        self.mlp_norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.mlp = create_mlp(a, tp, a.mlp_bias)
        self.dropout = Dropout(a.hidden_dropout)

    def pre_attention(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, ...]:
        query, key, value = map(self.split_heads, project(self.attention_norm(x), self.query, self.key, self.value))
        return apply_rope(query, *positional), apply_rope(key, *positional), value

    def post_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.dropout(self.output(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class CausalLMHead(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.output = VocabParallelLinear(a.vocab_size, a.hidden_size, tp)

    def forward(self, x: Tensor) -> Logits:
        return self.output(self.norm(x))


class ScoreHead(nn.Module):
    def __init__(self, a: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        self.norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.classifier = ClassifierLinear(a.hidden_size, len(a.labels), tp, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.norm(x))


class Decoder(Model):
    embed_class, block_class = DecoderEmbedding, DecoderBlock
    head_classes: ClassVar = {Head.LM: CausalLMHead, Head.CLASSIFICATION: ScoreHead}

    def positional(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        return rope_tables(self.architecture, batch.positions)
