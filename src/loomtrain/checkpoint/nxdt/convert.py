"""An NxDT Llama checkpoint's shards, joined into a Hugging Face folder."""

from pathlib import Path

import torch
from torch import Tensor

from loomtrain import models
from loomtrain.checkpoint.hf.write import SHARD_BYTES, model_writes
from loomtrain.checkpoint.nxdt.reader import NxdtFiles
from loomtrain.errors import UserError
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head

_QKV = ("q_proj", "k_proj", "v_proj")
_MEGATRON = {
    "model.embed_tokens": "language_model.embedding.word_embeddings",
    "lm_head": "language_model.output_layer",
    "model.norm": "language_model.encoder.final_layernorm",
    "model.layers": "language_model.encoder.layers",
    "self_attn.o_proj": "self_attention.dense",
    "self_attn": "self_attention",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def convert(files: NxdtFiles, architecture: Architecture, folder: Path, dtype: str = "float32") -> Architecture:
    """Returns the architecture written: where copies of a key/value head differ, each becomes a head of its own."""
    if any("lora_" in name for name in files.entries):
        raise UserError(f"{files.folder} holds a LoRA adapter, which is not imported. Save it with merge_lora: True.")
    joiner = _Joiner(files, architecture)
    if joiner.order is None:
        architecture = architecture.replace(num_key_value_heads=architecture.kv_heads * joiner.copies)
    if architecture.tied and joiner.has_own_head():
        architecture = architecture.replace(tie_word_embeddings=False)
    model = models.create(architecture, Head.LM)

    def make(name: str) -> Tensor:
        theirs, shape = architecture.hugging_face_names(name)[0], model.get_parameter(name).shape
        tensor = joiner.tensor(theirs)
        if name in ("embed.tokens.weight", "head.output.weight"):
            tensor = tensor[: shape[0]]  # Megatron pads the vocabulary
        if tensor.shape != shape:
            raise UserError(f"{files.folder} has {theirs} as {list(tensor.shape)}, but the model needs {list(shape)}.")
        return tensor

    for write in model_writes(model, make, dtype, SHARD_BYTES):
        write(folder)
    return architecture


class _Joiner:
    def __init__(self, files: NxdtFiles, architecture: Architecture) -> None:
        self.files, self.a = files, architecture
        self.megatron = any(name.startswith("language_model.") for name in files.entries)
        key_rows = len(self._projection("model.layers.0.self_attn", 1, "weight"))
        self.copies = max(1, key_rows // (self.a.kv_heads * self.a.head_size))
        self.order = next((order for order in ("adjacent", "tiled") if self._copies_agree(order)), None)

    def tensor(self, name: str) -> Tensor:
        parent, _, module, leaf = (*name.rpartition(".")[0].rpartition("."), name.rpartition(".")[2])
        if module in _QKV[1:]:
            stored = self._projection(parent, _QKV.index(module), leaf)
            return self._by_copy(stored, self.order)[0] if self.order else stored
        if module == "q_proj":
            return self._in_query_order(self._projection(parent, 0, leaf))
        if module in ("gate_proj", "up_proj"):
            fused = self._shards(f"{parent}.gate_up_proj.{leaf}")
            return torch.cat([shard.chunk(2)[module == "up_proj"] for shard in fused])
        shards = self._shards(name)
        if module in ("o_proj", "down_proj") and leaf == "weight":
            return self._in_query_order(torch.cat(shards, 1).T).T if module == "o_proj" else torch.cat(shards, 1)
        return torch.cat(shards) if module in ("embed_tokens", "lm_head") else shards[0]

    def has_own_head(self) -> bool:
        stored = self._spelled("lm_head.weight") in self.files.entries
        return stored and not self.tensor("lm_head.weight").equal(self.tensor("model.embed_tokens.weight"))

    def _spelled(self, name: str) -> str:
        for ours, theirs in _MEGATRON.items() if self.megatron else ():
            name = name.replace(ours, theirs)
        return name

    def _shards(self, name: str) -> list[Tensor]:
        return self.files.shards(self._spelled(name))

    def _projection(self, attention: str, which: int, leaf: str) -> Tensor:
        """The stored query, key or value rows of all ranks, from whichever of NxDT's six arrangements this is."""

        def present(name: str) -> list[Tensor]:
            name = f"{attention}.{name}"
            return self._shards(name) if self._spelled(name) in self.files.entries else []

        def per_head(shards: list[Tensor], kinds: int, kind: int) -> Tensor:
            return torch.cat(shards).unflatten(0, (-1, kinds, self.a.head_size))[:, kind].flatten(0, 1)

        if shards := present(f"qkv_proj.{leaf}_qkv") or present(f"qkv_proj.{leaf}"):
            queries = self.a.heads * self.a.head_size // len(shards)
            return torch.cat([(shard[:queries], *shard[queries:].chunk(2))[which] for shard in shards])
        if shards := present(f"query_key_value.{leaf}"):
            return per_head(shards, 3, which)
        if which and (shards := present(f"key_value.{leaf}")):
            return per_head(shards, 2, which - 1)
        shards = present(f"qkv_proj.{leaf}_{'qkv'[which]}") or present(f"query.{leaf}")
        return torch.cat(shards or self._shards(f"{attention}.{_QKV[which]}.{leaf}"))

    def _by_copy(self, stored: Tensor, order: str) -> Tensor:
        """Trn2 stores a head's copies side by side, and Trn1 all of the heads over again."""
        if order == "tiled":
            return stored.unflatten(0, (self.copies, -1))
        return stored.unflatten(0, (-1, self.copies, self.a.head_size)).transpose(0, 1).flatten(1, 2)

    def _copies_agree(self, order: str) -> bool:
        """The checkpoint does not record its hardware, but the copies tell."""
        places = ((f"model.layers.{layer}.self_attn", which) for layer in range(self.a.layers) for which in (1, 2))
        copies = (self._by_copy(self._projection(*place, "weight"), order) for place in places)
        return self.copies == 1 or all((each == each[0]).all() for each in copies)

    def _in_query_order(self, rows: Tensor) -> Tensor:
        if self.order != "tiled":
            return rows
        return rows.unflatten(0, (self.copies, self.a.kv_heads, -1)).transpose(0, 1).flatten(0, 2)
