"""ModernBERT: the decoder's block without the causal mask, with windows in two layers of three."""

from typing import Any

from loomtrain.specs.families.bert import BERT
from loomtrain.specs.families.family import Family, Keys


def _features(keys: Keys) -> dict[str, Any]:
    scaled_std = keys["initializer_range"] / (2 * keys["num_hidden_layers"]) ** 0.5
    return {
        "norm": "layer",
        "norm_bias": keys["norm_bias"],
        "window": keys["local_attention"] // 2 + 1,  # local_attention spans both sides
        "local_rope_scaled": True,
        "output_dropout": keys["attention_dropout"],
        "pooling": keys["classifier_pooling"],
        "head_activation": keys["classifier_activation"],
        "head_bias": keys["classifier_bias"],
        "lm_bias": keys["decoder_bias"],
        "scaled_init": True,
        "init_cutoff": keys["initializer_cutoff_factor"],
        "head_init_std": scaled_std,
        "classifier_init_std": keys["hidden_size"] ** -0.5,
    }


def _layer(keys: Keys, layer: int) -> dict[str, Any]:
    return {"attention_norm": layer > 0}  # the embedding's norm has just run


def _is_windowed(keys: Keys, layer: int) -> bool:
    """The first layer of each period has full attention."""
    period = keys.get("global_attn_every_n_layers") or 3
    return layer % period != 0


MODERNBERT = Family(
    model_type="modernbert",
    name="ModernBert",
    causal=False,
    defaults={
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "norm_bias": False,
        "pad_token_id": 50283,
        "local_attention": 128,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "embedding_dropout": 0.0,
        "attention_dropout": 0.0,
        "mlp_dropout": 0.0,
        "classifier_dropout": 0.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        "classifier_bias": False,
        "decoder_bias": True,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
        "initializer_cutoff_factor": 2.0,
    },
    optional=("attention_bias", "mlp_bias", "layer_types", "global_attn_every_n_layers"),
    renamed={
        "hidden_act": "hidden_activation",
        "rms_norm_eps": "norm_eps",
        "rope_theta": "global_rope_theta",
        "ffn_dropout": "mlp_dropout",
    },
    refused={
        "is_causal": BERT.refused["is_causal"],
        "head_dim": ((None,), "a head size of its own"),
        "classifier_pooling": (("cls", "mean"), "another pooling"),
        "sliding_window": ((None,), "a second window size"),
    },
    idle=(
        "position_embedding_type",
        "layer_norm_eps",
        "deterministic_flash_attn",
        "sparse_prediction",
        "sparse_pred_ignore_index",
        "repad_logits_with_grad",
    ),
    features=_features,
    layer=_layer,
    windowed=_is_windowed,
    prefix="model.",
    modules={
        "embed.tokens": "model.embeddings.tok_embeddings",
        "embed.norm": "model.embeddings.norm",
        "blocks.*.attention_norm": "model.layers.*.attn_norm",
        "blocks.*.query": "model.layers.*.attn.Wqkv",
        "blocks.*.key": "model.layers.*.attn.Wqkv",
        "blocks.*.value": "model.layers.*.attn.Wqkv",
        "blocks.*.output": "model.layers.*.attn.Wo",
        "blocks.*.mlp_norm": "model.layers.*.mlp_norm",
        "blocks.*.mlp.gate": "model.layers.*.mlp.Wi",
        "blocks.*.mlp.up": "model.layers.*.mlp.Wi",
        "blocks.*.mlp.product.down": "model.layers.*.mlp.Wo",
        "head.final_norm": "model.final_norm",
        "head.transform": "head.dense",
        "head.norm": "head.norm",
        "head.output": "decoder",
        "head.classifier": "classifier",
    },
    lora_targets=("Wqkv",),
)
