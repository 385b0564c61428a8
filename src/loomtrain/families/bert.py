"""BERT."""

from loomtrain.families.family import Family, Head

BODY = {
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
BERT = Family(
    causal=False,
    gated_mlp=False,
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "type_vocab_size": 2,
        "pad_token_id": 0,
    },
    optional=("classifier_dropout",),
    refused={
        "is_causal": ((None, False), "causal attention"),
        "is_decoder": ((None, False), "causal attention"),
        "add_cross_attention": ((None, False), "cross-attention"),
        "position_embedding_type": ((None, "absolute"), "relative positions"),
    },
    norm_eps_key="layer_norm_eps",
    attention_dropout_key="attention_probs_dropout_prob",
    classes={Head.LM: "BertForMaskedLM", Head.CLASSIFICATION: "BertForSequenceClassification"},
    prefix="bert.",
    modules={
        **{ours: f"bert.{theirs}" for ours, theirs in BODY.items()},
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.output": "cls.predictions.decoder",
        "head.pooler": "bert.pooler.dense",
        "head.classifier": "classifier",
    },
    lora_targets=("query", "value"),
    classifier_modules=("pooler", "classifier"),
    lm_bias="cls.predictions.bias",
)
