"""Llama: pre-norm blocks with rotary positions, grouped-query attention and a gated MLP."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loomtrain.architecture import Architecture
from loomtrain.data.batch import MicroBatch
from loomtrain.models.base import Block, Model, Split, renamed
from loomtrain.models.layers import ACTIVATIONS, Dropout, Linear, Part, RMSNorm, Seam
from loomtrain.models.vocabulary import Lookup, Output

_HUGGING_FACE = {
    "embed.tokens": "model.embed_tokens",
    "blocks.*.attention_norm": "model.layers.*.input_layernorm",
    "blocks.*.query": "model.layers.*.self_attn.q_proj",
    "blocks.*.key": "model.layers.*.self_attn.k_proj",
    "blocks.*.value": "model.layers.*.self_attn.v_proj",
    "blocks.*.output": "model.layers.*.self_attn.o_proj",
    "blocks.*.mlp_norm": "model.layers.*.post_attention_layernorm",
    "blocks.*.mlp.gate": "model.layers.*.mlp.gate_proj",
    "blocks.*.mlp.up": "model.layers.*.mlp.up_proj",
    "blocks.*.mlp.product.down": "model.layers.*.mlp.down_proj",
    "head.norm": "model.norm",
    "head.output": "lm_head",
    "head.classifier": "score",
}


def frequencies(architecture: Architecture) -> Tensor:
    """How fast each pair of a head's features turns, in radians a position."""
    size, scaling = architecture.head_size, architecture.rope_scaling
    plain = 1.0 / architecture.rope_theta ** (torch.arange(0, size, 2).float() / size)
    if scaling is None:
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # llama3: pairs that turn often within the original context stay, slow ones slow down, the rest blend.
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / plain)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * slowed + kept * plain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Embed(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.tokens = Lookup(a.vocab_size, a.hidden_size, seam, a.pad_id)
        self.dropout = Dropout(a.hidden_dropout)  # these are Megatron's; Hugging Face's Llama has none

    def forward(self, batch: MicroBatch) -> Tensor:
        return self.dropout(self.tokens(batch.tokens))


class GatedProduct(Part):
    """The last projection is inside, because its input is what recomputing this part saves."""

    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[a.activation]
        self.dropout = Dropout(a.ffn_dropout)
        self.down = Linear(a.ffn_size, a.hidden_size, a.mlp_bias, seam)

    def compute(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down(self.dropout(self.activation(gate) * up))


class GatedMLP(Part):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.gate = Linear(a.hidden_size, a.ffn_size, a.mlp_bias)
        self.up = Linear(a.hidden_size, a.ffn_size, a.mlp_bias)
        self.product = GatedProduct(a, seam)

    def compute(self, x: Tensor) -> Tensor:
        return self.product(self.gate(x), self.up(x))


class LlamaBlock(Block):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__(a, seam)
        self.attention_norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.query = Linear(a.hidden_size, a.heads * a.head_size, a.attention_bias)
        self.key = Linear(a.hidden_size, a.kv_heads * a.head_size, a.attention_bias)
        self.value = Linear(a.hidden_size, a.kv_heads * a.head_size, a.attention_bias)
        self.output = Linear(a.heads * a.head_size, a.hidden_size, a.attention_bias, seam)
        self.mlp_norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.mlp = GatedMLP(a, seam)
        self.dropout = Dropout(a.hidden_dropout)

    def project(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.seam.gather(self.attention_norm(x))
        query, key, value = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        return rotate(query, *positional), rotate(key, *positional), value

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.dropout(self.output(attended))
        return x + self.dropout(self.mlp(self.seam.gather(self.mlp_norm(x))))


class LanguageHead(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.output = Output(a.vocab_size, a.hidden_size, seam)

    def forward(self, x: Tensor) -> Any:
        return self.output(self.norm(x))


class ClassHead(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.norm = RMSNorm(a.hidden_size, a.norm_eps)
        self.classifier = Linear(a.hidden_size, len(a.labels), bias=False)
        self.seam = seam

    def forward(self, x: Tensor) -> Tensor:
        return self.seam.share(self.classifier(self.norm(x)))


class Llama(Model):
    SHARDING: ClassVar = {
        "embed.tokens": Split.VOCAB,
        "blocks.*.query": Split.COLUMN,
        "blocks.*.key": Split.KEY_VALUE,
        "blocks.*.value": Split.KEY_VALUE,
        "blocks.*.output": Split.ROW,
        "blocks.*.mlp.gate": Split.COLUMN,
        "blocks.*.mlp.up": Split.COLUMN,
        "blocks.*.mlp.product.down": Split.ROW,
        "head.output": Split.VOCAB,
    }
    RECOMPUTED: ClassVar = {
        "CoreAttention": "blocks.*.core",
        "LlamaMLP": "blocks.*.mlp",
        "ActivationMultiplyMLP": "blocks.*.mlp.product",
        "LlamaRMSNorm": "*norm",
    }

    def __init__(self, a: Architecture, classifies: bool, seam: Seam) -> None:
        super().__init__(a, classifies, seam)
        self.embed = embed = Embed(a, seam)
        self.blocks = nn.ModuleDict({str(layer): LlamaBlock(a, seam) for layer in range(a.layers)})
        self.head = head = ClassHead(a, seam) if classifies else LanguageHead(a, seam)
        if a.tied and isinstance(head, LanguageHead):
            head.output.weight = embed.tokens.weight

    def positional(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        angles = batch.positions[:, None, None] * frequencies(self.architecture).to(batch.positions.device)
        return angles.cos(), angles.sin()

    def hugging_face_class(self) -> str:
        return "LlamaForSequenceClassification" if self.classifies else "LlamaForCausalLM"

    def hugging_face_names(self, name: str) -> list[str]:
        return [renamed(name, _HUGGING_FACE)]
