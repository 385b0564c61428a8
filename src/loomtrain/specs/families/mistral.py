"""Mistral and Ministral are Llama with a sliding window and no biases. Mixtral adds experts."""

from loomtrain.specs.families.llama import LLAMA

MISTRAL = LLAMA.variant(
    "mistral",
    "Mistral",
    defaults={
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    # With layer_types, `transformers` loads the file as Ministral.
    optional=("head_dim", "layer_types"),
)

MINISTRAL = MISTRAL.variant("ministral", "Ministral")

MIXTRAL = MISTRAL.variant(
    "mixtral",
    "Mixtral",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000000.0,
        "sliding_window": None,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_jitter_noise": 0.0,
    },
    optional=("head_dim",),
    aliases={"num_experts": "num_local_experts"},
    modules={
        "blocks.*.mlp.router": "model.layers.*.block_sparse_moe.gate",
        "blocks.*.mlp.experts.gate": "model.layers.*.block_sparse_moe.experts.#.w1",
        "blocks.*.mlp.experts.down": "model.layers.*.block_sparse_moe.experts.#.w2",
        "blocks.*.mlp.experts.up": "model.layers.*.block_sparse_moe.experts.#.w3",
    },
    renamed_on_loading={"block_sparse_moe": "mlp"},
)
