"""Qwen2 and Qwen2.5 add biases to queries, keys and values. Qwen3 norms queries and keys."""

from typing import Any

from loomtrain.specs.families.family import Keys
from loomtrain.specs.families.llama import EXPERT_MODULES, LLAMA


def _window(keys: Keys) -> int | None:
    return keys["sliding_window"] if keys["use_sliding_window"] else None


def _is_windowed(keys: Keys, layer: int) -> bool:
    return layer >= keys["max_window_layers"]


def _qwen2_features(keys: Keys) -> dict[str, Any]:
    return {"window": _window(keys), "attention_bias": True}


def _qwen3_features(keys: Keys) -> dict[str, Any]:
    return {"window": _window(keys), "qk_norm": "head"}


def _moe_layer(keys: Keys, layer: int) -> dict[str, Any]:
    dense_layers = keys.get("mlp_only_layers") or ()
    is_sparse_step = (layer + 1) % keys["decoder_sparse_step"] == 0
    return {"sparse": is_sparse_step and layer not in dense_layers}


QWEN2 = LLAMA.variant(
    "qwen2",
    "Qwen2",
    defaults={
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_key_value_heads": 32,
        "max_window_layers": 28,
    },
    optional=("head_dim", "layer_types"),
    features=_qwen2_features,
    forced_tokenizer="Qwen2Tokenizer",
    windowed=_is_windowed,
)

QWEN3 = QWEN2.variant(
    "qwen3",
    "Qwen3",
    defaults={"head_dim": 128},
    optional=("attention_bias", "layer_types"),
    features=_qwen3_features,
)

QWEN3_MOE = LLAMA.variant(
    "qwen3_moe",
    "Qwen3Moe",
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    optional=("head_dim", "attention_bias", "mlp_only_layers"),
    renamed={"num_local_experts": "num_experts"},
    aliases={"num_local_experts": "num_experts"},
    idle=("max_window_layers",),
    features=_qwen3_features,
    layer=_moe_layer,
    modules=EXPERT_MODULES,
)
