"""Joining the shards of an NxDT checkpoint into our parameters.

NxDT has two kinds of model, by its `model_source`: `hf` and `megatron`. They name their modules
differently, and fuse their projections in several ways.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from loomtrain.errors import UserError
from loomtrain.interop.nxdt.reader import NxdtFiles
from loomtrain.specs.families.architecture import Architecture


class _Names(NamedTuple):
    hf: str
    megatron: str


_LAYERS = _Names("model.layers", "language_model.encoder.layers")
_ATTENTION = _Names("self_attn", "self_attention")
_GATE_UP = _Names("mlp.gate_up_proj", "mlp.dense_h_to_4h")
_DOWN = _Names("mlp.down_proj", "mlp.dense_4h_to_h")
_EXPERTS_GATE_UP = _Names(
    "mlp.expert_mlps.mlp_op.gate_up_proj", "mlp.moe.expert_mlps.mlp_op.gate_up_proj"
)
_EXPERTS_DOWN = _Names("mlp.expert_mlps.mlp_op.down_proj", "mlp.moe.expert_mlps.mlp_op.down_proj")

# NxDT's names for each of our modules. Those of a block are relative to their block.
_MODULES = {
    "embed.tokens": _Names("model.embed_tokens", "language_model.embedding.word_embeddings"),
    "embed.positions": _Names(
        "model.embed_positions", "language_model.embedding.position_embeddings"
    ),
    "head.norm": _Names("model.norm", "language_model.encoder.final_layernorm"),
    "head.output": _Names("lm_head", "language_model.output_layer"),
    "attention_norm": _Names("input_layernorm", "input_layernorm"),
    "query": _ATTENTION,
    "key": _ATTENTION,
    "value": _ATTENTION,
    "output": _Names("self_attn.o_proj", "self_attention.dense"),
    "mlp_norm": _Names("post_attention_layernorm", "post_attention_layernorm"),
    "mlp.gate": _GATE_UP,
    "mlp.up": _GATE_UP,
    "mlp.down": _DOWN,
    "mlp.product.down": _DOWN,
    "mlp.router": _Names("mlp.router.linear_router", "mlp.moe.router.linear_router"),
    "mlp.experts.gate": _EXPERTS_GATE_UP,
    "mlp.experts.up": _EXPERTS_GATE_UP,
    "mlp.experts.down": _EXPERTS_DOWN,
}
_QUERY_KEY_VALUE = ("query", "key", "value")
_KEY_VALUE = ("key", "value")


class CopyOrder(Enum):
    """How the copies of key/value heads lie, which NxDT makes where ranks outnumber those heads."""

    ADJACENT = auto()  # on Trn2: 0 0 1 1
    TILED = auto()  # on Trn1: 0 1 0 1


class Writer(Enum):
    """What has written a folder. NxD's converter has two layouts that no model of NxDT has."""

    TRAINING = "training"
    CONVERTER_TRN1 = "converter_trn1"
    CONVERTER_TRN2 = "converter_trn2"


class _Located(NamedTuple):
    module: str  # ours, relative to its block
    stored_module: str  # NxDT's, in full
    attribute: str  # `weight` or `bias`


class Joiner:
    """Reads our parameters, whole, from a checkpoint's shards."""

    def __init__(self, files: NxdtFiles, architecture: Architecture, writer: Writer) -> None:
        self.files = files
        self.architecture = architecture
        self.writer = writer
        self.is_megatron = any(name.startswith("language_model.") for name in files.entries)

        stored_key_rows = len(self._projection("blocks.0.key.weight"))
        key_rows = architecture.kv_heads * architecture.head_size
        self.copies = max(1, stored_key_rows // key_rows)  # of each key/value head
        self.copy_order = self._find_copy_order()  # None if the copies differ from one another

    def parameter(self, name: str) -> Tensor:
        module, stored_module, attribute = self._locate(name)
        if module == "query":
            return self._in_query_order(self._projection(name))
        if module in _KEY_VALUE:
            return self._without_copies(self._projection(name))

        shards = self.files.shards(f"{stored_module}.{attribute}")
        if module in ("mlp.gate", "mlp.up") and self.architecture.gated_mlp:
            return _join_gate_or_up(shards, module, dim=0)

        # Experts are stored as (experts, inputs, outputs), and ours are (experts * hidden, inner).
        if module in ("mlp.experts.gate", "mlp.experts.up"):
            return _join_gate_or_up(shards, module, dim=2).flatten(0, 1)
        if module == "mlp.experts.down":
            return torch.cat(shards, dim=1).mT.flatten(0, 1)

        # Row-parallel weights are split by their inputs. Their biases are not split.
        if module == "output" and attribute == "weight":
            return self._in_query_order(torch.cat(shards, dim=1).T).T
        if module in ("mlp.down", "mlp.product.down") and attribute == "weight":
            return torch.cat(shards, dim=1)

        if module in ("embed.tokens", "head.output", "mlp.up"):
            return torch.cat(shards)
        return shards[0]  # every rank has all of it

    def has_own_head(self) -> bool:
        """Whether the LM head is stored, and differs from the embedding."""
        if f"{self._stored_name(_MODULES['head.output'])}.weight" not in self.files.entries:
            return False
        head = self.parameter("head.output.weight")
        return not head.equal(self.parameter("embed.tokens.weight"))

    # Names.

    def _stored_name(self, names: _Names) -> str:
        return names.megatron if self.is_megatron else names.hf

    def _locate(self, name: str) -> _Located:
        module, _, attribute = name.rpartition(".")
        prefix = ""
        if module.startswith("blocks."):
            _, layer, module = module.split(".", maxsplit=2)
            prefix = f"{self._stored_name(_LAYERS)}.{layer}."
        if module not in _MODULES:
            raise UserError(
                f"NxDT has no {self.architecture.model_type} model. "
                f"Name the config that trained {self.files.folder}."
            )
        return _Located(module, prefix + self._stored_name(_MODULES[module]), attribute)

    # Queries, keys and values.

    def _projection(self, name: str) -> Tensor:
        """Return the rows of all ranks for a query, a key or a value, with any copies of heads.

        NxDT stores them in one of six arrangements, and the converter orders two of those anew.
        """
        module, attention, attribute = self._locate(name)
        letter = module[0]

        def is_stored(within_attention: str) -> bool:
            return f"{attention}.{within_attention}" in self.files.entries

        def shards(within_attention: str) -> list[Tensor]:
            return self.files.shards(f"{attention}.{within_attention}")

        for fused in (f"qkv_proj.{attribute}_qkv", f"qkv_proj.{attribute}"):
            if is_stored(fused):
                return self._from_fused_by_rank(shards(fused), module)
        if is_stored(f"query_key_value.{attribute}"):
            fused_shards = shards(f"query_key_value.{attribute}")
            # Only the converter fuses all three where query heads share a key/value head.
            shares_heads = self.architecture.kv_heads < self.architecture.heads
            if self.writer is not Writer.TRAINING or shares_heads:
                return self._from_fused_by_rank(fused_shards, module)
            return self._from_fused_by_head(fused_shards, _QUERY_KEY_VALUE, module)
        if module in _KEY_VALUE and is_stored(f"key_value.{attribute}"):
            fused_shards = shards(f"key_value.{attribute}")
            if self.writer is not Writer.TRAINING:
                half = _KEY_VALUE.index(module)
                return torch.cat([shard.chunk(2)[half] for shard in fused_shards])
            return self._from_fused_by_head(fused_shards, _KEY_VALUE, module)

        if is_stored(f"qkv_proj.{attribute}_{letter}"):
            return torch.cat(shards(f"qkv_proj.{attribute}_{letter}"))
        if module == "query" and is_stored(f"query.{attribute}"):
            return torch.cat(shards(f"query.{attribute}"))
        return torch.cat(shards(f"{letter}_proj.{attribute}"))

    def _from_fused_by_rank(self, shards: list[Tensor], module: str) -> Tensor:
        """Pick from shards that each have their queries, then their keys, then their values."""
        query_rows = self.architecture.heads * self.architecture.head_size // len(shards)
        pieces = []
        for shard in shards:
            key, value = shard[query_rows:].chunk(2)
            by_module = {"query": shard[:query_rows], "key": key, "value": value}
            pieces.append(by_module[module])
        return torch.cat(pieces)

    def _from_fused_by_head(
        self, shards: list[Tensor], fused_modules: tuple[str, ...], module: str
    ) -> Tensor:
        """Pick from shards that have one head of each of `fused_modules`, then the next, and on."""
        shape = (-1, len(fused_modules), self.architecture.head_size)
        by_head = torch.cat(shards).unflatten(0, shape)
        return by_head[:, fused_modules.index(module)].flatten(0, 1)

    # Copies of key/value heads.

    def _find_copy_order(self) -> CopyOrder | None:
        """Return the order in which the copies agree. The checkpoint does not name its hardware."""
        if self.copies == 1:
            return CopyOrder.ADJACENT
        for order in CopyOrder:
            if self._copies_agree(order):
                return order
        return None

    def _copies_agree(self, order: CopyOrder) -> bool:
        for layer in range(self.architecture.layers):
            for module in _KEY_VALUE:
                by_copy = self._by_copy(self._projection(f"blocks.{layer}.{module}.weight"), order)
                if not (by_copy == by_copy[0]).all():
                    return False
        return True

    def _by_copy(self, rows: Tensor, order: CopyOrder) -> Tensor:
        """Turn the stored rows into (copies, key/value heads * head size, ...)."""
        if order is CopyOrder.TILED:
            return rows.unflatten(0, (self.copies, -1))
        by_head = rows.unflatten(0, (-1, self.copies, self.architecture.head_size))
        return by_head.transpose(0, 1).flatten(1, 2)

    def _without_copies(self, rows: Tensor) -> Tensor:
        if self.copy_order is None:
            return rows  # each copy counts as a head of its own
        return self._by_copy(rows, self.copy_order)[0]

    def _in_query_order(self, rows: Tensor) -> Tensor:
        """Bring together the query heads of each key/value head, which tiled copies set apart."""
        if self.copy_order is not CopyOrder.TILED:
            return rows
        if self.writer is Writer.CONVERTER_TRN2:  # it tiles the copies, but moves no query
            return rows
        by_copy = rows.unflatten(0, (self.copies, self.architecture.kv_heads, -1))
        return by_copy.transpose(0, 1).flatten(0, 2)


def _join_gate_or_up(shards: list[Tensor], module: str, dim: int) -> Tensor:
    """Pick from shards that each have their part of `gate`, and then their part of `up`."""
    pieces = []
    for shard in shards:
        gate, up = shard.chunk(2, dim)
        pieces.append(up if module.endswith(".up") else gate)
    return torch.cat(pieces, dim)
