"""Llama 1 to 3, SmolLM, and whatever else has the model_type `llama`."""

from loomtrain.families.family import Family, Head

LLAMA = Family(
    causal=True,
    gated_mlp=True,
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
        "rope_theta": 10000.0,
    },
    optional=("num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    refused={"is_causal": ((True,), "bidirectional attention")},
    norm_eps_key="rms_norm_eps",
    attention_dropout_key="attention_dropout",
    classes={Head.LM: "LlamaForCausalLM", Head.CLASSIFICATION: "LlamaForSequenceClassification"},
    prefix="model.",
    modules={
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
    },
    lora_targets=("q_proj", "v_proj"),
    classifier_modules=("score",),
)
