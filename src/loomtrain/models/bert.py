"""BERT and RoBERTa: post-norm blocks with learned positions. They differ in names, in their heads and in counting."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loomtrain.architecture import Architecture
from loomtrain.data.batch import MicroBatch
from loomtrain.models.base import Block, Model, Split, renamed
from loomtrain.models.layers import ACTIVATIONS, Dropout, LayerNorm, Linear, Part, Seam, Table
from loomtrain.models.vocabulary import Lookup, Output

_BODY = {
    "embed.tokens": "embeddings.word_embeddings",
    "embed.positions": "embeddings.position_embeddings",
    "embed.types": "embeddings.token_type_embeddings",
    "embed.norm": "embeddings.LayerNorm",
    "blocks.*.query": "encoder.layer.*.attention.self.query",
    "blocks.*.key": "encoder.layer.*.attention.self.key",
    "blocks.*.value": "encoder.layer.*.attention.self.value",
    "blocks.*.output": "encoder.layer.*.attention.output.dense",
    "blocks.*.attention_norm": "encoder.layer.*.attention.output.LayerNorm",
    "blocks.*.mlp.up": "encoder.layer.*.intermediate.dense",
    "blocks.*.mlp.down": "encoder.layer.*.output.dense",
    "blocks.*.mlp_norm": "encoder.layer.*.output.LayerNorm",
}
_BERT = {ours: f"bert.{theirs}" for ours, theirs in _BODY.items()} | {
    "head.transform": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.output": "cls.predictions.decoder",
    "head.pooler": "bert.pooler.dense",
    "head.classifier": "classifier",
}
_ROBERTA = {ours: f"roberta.{theirs}" for ours, theirs in _BODY.items()} | {
    "head.transform": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.output": "lm_head.decoder",
    "head.pooler": "classifier.dense",
    "head.classifier": "classifier.out_proj",
}


class Embed(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.tokens = Lookup(a.vocab_size, a.hidden_size, seam, a.pad_id)
        self.positions = Table(a.max_positions, a.hidden_size, a.pad_id if a.first_position else None)
        self.types = Table(a.token_types, a.hidden_size)
        self.norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.dropout = Dropout(a.hidden_dropout)
        self.seam = seam

    def position_ids(self, batch: MicroBatch) -> Tensor:
        """RoBERTa counts from just after its padding id, and does not count that token where a text holds it."""
        if (pad_id := self.positions.pad_id) is None:
            return batch.positions
        real = (batch.tokens != pad_id).long()
        earlier = real.cumsum(0) - real
        starts = torch.arange(len(real), device=real.device) - batch.positions
        return pad_id + real * (earlier - earlier[starts] + 1)

    def forward(self, batch: MicroBatch) -> Tensor:
        x = self.tokens(batch.tokens) + self.types(self.seam.own(batch.types))
        return self.dropout(self.norm(x + self.positions(self.seam.own(self.position_ids(batch)))))


class MLP(Part):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.up = Linear(a.hidden_size, a.ffn_size)
        self.down = Linear(a.ffn_size, a.hidden_size, seam=seam)
        self.activation = ACTIVATIONS[a.activation]

    def compute(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class BertBlock(Block):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__(a, seam)
        self.query = Linear(a.hidden_size, a.hidden_size)
        self.key = Linear(a.hidden_size, a.hidden_size)
        self.value = Linear(a.hidden_size, a.hidden_size)
        self.output = Linear(a.hidden_size, a.hidden_size, seam=seam)
        self.attention_norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.mlp = MLP(a, seam)
        self.mlp_norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.dropout = Dropout(a.hidden_dropout)
        # The key's bias adds the same to all of a query's scores, so its gradient is exactly zero. Computed, it
        # would be rounding noise that differs by layout, and Adam would blow that up to full-sized steps.
        self.key.get_parameter("bias").requires_grad_(False)

    def project(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.seam.gather(x)
        return self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.output(attended)))
        return self.mlp_norm(x + self.dropout(self.mlp(self.seam.gather(x))))


class LanguageHead(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.transform = Linear(a.hidden_size, a.hidden_size)
        self.activation = ACTIVATIONS[a.activation if a.family == "bert" else "gelu"]
        self.norm = LayerNorm(a.hidden_size, a.norm_eps)
        self.output = Output(a.vocab_size, a.hidden_size, seam, bias=True)

    def forward(self, x: Tensor) -> Any:
        return self.output(self.norm(self.activation(self.transform(x))))


class ClassHead(nn.Module):
    def __init__(self, a: Architecture, seam: Seam) -> None:
        super().__init__()
        self.first_dropout = Dropout(0.0 if a.family == "bert" else a.classifier_dropout)
        self.pooler = Linear(a.hidden_size, a.hidden_size)
        self.dropout = Dropout(a.classifier_dropout)
        self.classifier = Linear(a.hidden_size, len(a.labels))
        self.seam = seam

    def forward(self, x: Tensor) -> Tensor:
        return self.seam.share(self.classifier(self.dropout(self.pooler(self.first_dropout(x)).tanh())))


class Bert(Model):
    SHARDING: ClassVar = {
        "embed.tokens": Split.VOCAB,
        "blocks.*.query": Split.COLUMN,
        "blocks.*.key": Split.COLUMN,
        "blocks.*.value": Split.COLUMN,
        "blocks.*.output": Split.ROW,
        "blocks.*.mlp.up": Split.COLUMN,
        "blocks.*.mlp.down": Split.ROW,
        "head.output": Split.VOCAB,
    }
    RECOMPUTED: ClassVar = {"CoreAttention": "blocks.*.core", "LlamaMLP": "blocks.*.mlp"}

    def __init__(self, a: Architecture, classifies: bool, seam: Seam) -> None:
        super().__init__(a, classifies, seam)
        self.embed = embed = Embed(a, seam)
        self.blocks = nn.ModuleDict({str(layer): BertBlock(a, seam) for layer in range(a.layers)})
        self.head = head = ClassHead(a, seam) if classifies else LanguageHead(a, seam)
        if a.tied and isinstance(head, LanguageHead):
            head.output.weight = embed.tokens.weight

    def hugging_face_class(self) -> str:
        family = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}[self.architecture.family]
        return family + ("ForSequenceClassification" if self.classifies else "ForMaskedLM")

    def hugging_face_names(self, name: str) -> list[str]:
        theirs = renamed(name, _BERT if self.architecture.family == "bert" else _ROBERTA)
        if name != "head.output.bias":
            return [theirs]
        # `transformers` keeps this bias twice, and treats the two as one only where the embeddings are tied.
        outer = theirs.replace(".decoder", "")
        return [outer] if self.architecture.tied else [theirs, outer]
