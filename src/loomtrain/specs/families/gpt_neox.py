"""GPT-NeoX and Pythia: GPT with partial RoPE, and with attention and the MLP side by side."""

from typing import Any

from loomtrain.specs.families.family import Family, Keys
from loomtrain.specs.families.gpt2 import GPT_FEATURES
from loomtrain.specs.families.llama import LLAMA


def _features(keys: Keys) -> dict[str, Any]:
    return GPT_FEATURES | {"parallel_residual": keys["use_parallel_residual"]}


GPT_NEOX = Family(
    model_type="gpt_neox",
    name="GPTNeoX",
    causal=True,
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "classifier_dropout": 0.1,
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
    optional=(),
    renamed={
        "rms_norm_eps": "layer_norm_eps",
        "hidden_dropout_prob": "hidden_dropout",
        "rope_theta": "rotary_emb_base",
        "partial_rotary_factor": "rotary_pct",
    },
    refused=LLAMA.refused | {"head_dim": ((None,), "a head size of its own")},
    idle=("is_decoder",),
    features=_features,
    prefix="gpt_neox.",
    modules={
        "embed.tokens": "gpt_neox.embed_in",
        "head.norm": "gpt_neox.final_layer_norm",
        "blocks.*.attention_norm": "gpt_neox.layers.*.input_layernorm",
        "blocks.*.query": "gpt_neox.layers.*.attention.query_key_value",
        "blocks.*.key": "gpt_neox.layers.*.attention.query_key_value",
        "blocks.*.value": "gpt_neox.layers.*.attention.query_key_value",
        "blocks.*.output": "gpt_neox.layers.*.attention.dense",
        "blocks.*.mlp_norm": "gpt_neox.layers.*.post_attention_layernorm",
        "blocks.*.mlp.up": "gpt_neox.layers.*.mlp.dense_h_to_4h",
        "blocks.*.mlp.down": "gpt_neox.layers.*.mlp.dense_4h_to_h",
        "head.output": "embed_out",
        "head.classifier": "score",
        "head.token_classifier": "classifier",
    },
    fused_by_head=True,
    renamed_on_loading={"embed_out": "lm_head"},
    lora_targets=("query_key_value",),
)
