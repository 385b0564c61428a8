"""What a run's graphs depend on. It chooses their folder in the cache, and explains a miss."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from loomtrain.compilation.cache import GraphCache
from loomtrain.compilation.regions import compiles_loss
from loomtrain.config import Config
from loomtrain.config.values import to_plain
from loomtrain.data.batch import BatchShape
from loomtrain.models import Model
from loomtrain.parallel.mesh import Mesh
from loomtrain.utils import torch_private
from loomtrain.utils.files import digest

# The fields of `Architecture` that shape a block's graphs.
_BLOCK_FIELDS = (
    "model_type",
    "hidden_size",
    "ffn_size",
    "heads",
    "kv_heads",
    "head_size",
    "activation",
    "norm_eps",
    "attention_bias",
    "mlp_bias",
    "hidden_dropout",
    "ffn_dropout",
)


def cache_for(
    config: Config, model: Model, shape: BatchShape, mesh: Mesh, dtype: torch.dtype
) -> GraphCache:
    """Return the cache of this run's graphs. The key's names are shown to users after a miss."""
    architecture = model.architecture
    cache_key: dict[str, Any] = {
        "the torch version": torch.__version__,
        "the version of loomtrain's operators": _operators_version(),
        "the device": mesh.device.compile_target(),
        "the precision": str(dtype),
        "the tensor-parallel size": mesh.layout.tp,
        "the shape of a micro-batch": f"{shape.max_tokens} tokens" if shape.fixed else "any length",
        "the activation checkpointing": _recomputed_within_regions(config),
        "LoRA": to_plain(config.model_alignment_strategy.peft),
    }
    for name in _BLOCK_FIELDS:
        cache_key[f"the model's {name}"] = getattr(architecture, name)
    if _has_compiled_experts(model):
        cache_key["the experts"] = f"{architecture.experts} of size {architecture.expert_size}"
        cache_key["the expert-parallel size"] = mesh.layout.ep
    if _has_compiled_loss(model, shape):
        cache_key["the size of the vocabulary"] = architecture.vocab_size
    if has_uneven_shards(model, shape, mesh.tp.size):
        cache_key["whether the shards differ in size"] = True
    return GraphCache(config.compiler_cache_url, cache_key)


def has_uneven_shards(model: Model, shape: BatchShape, tp: int) -> bool:
    """Return whether the tensor-parallel ranks need graphs of different shapes."""
    architecture = model.architecture
    split_sizes = [architecture.ffn_size, max(architecture.kv_heads, tp)]
    if _has_compiled_loss(model, shape):
        split_sizes.append(architecture.vocab_size)
    if _has_compiled_experts(model):
        split_sizes.append(architecture.expert_size)
    return any(size % tp for size in split_sizes)


def _has_compiled_experts(model: Model) -> bool:
    return model.architecture.experts > 0 and model.context.kernels.compiles_experts


def _has_compiled_loss(model: Model, shape: BatchShape) -> bool:
    return compiles_loss(model.architecture, model.head_kind, static=shape.static is not None)


def _recomputed_within_regions(config: Config) -> list[str]:
    """Return the checkpointed parts that change a graph. Attention and whole blocks do not."""
    if config.model.activations_checkpoint_granularity != "selective":
        return []
    parts = set(config.model.activations_checkpoint_recompute or ())
    return sorted(parts - {"CoreAttention"})


@cache
def _operators_version() -> str:
    """Return a digest of the source that the compiler's own keys do not cover.

    That is a custom operator's backward pass and shapes, and our changes to the compiler.
    """
    package = Path(__file__).parents[1]
    sources = [Path(torch_private.__file__).read_text("utf-8")]
    for folder in ("kernels", "parallel"):
        for path in sorted((package / folder).rglob("*.py")):
            source = path.read_text("utf-8")
            defines_operators = "kernels.operators" in source
            if defines_operators or path.name == "operators.py":
                sources.append(source)
    return digest(sources)[:8]
