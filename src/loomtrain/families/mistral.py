"""Mistral from v0.2 on, which has no sliding window: a Llama with other defaults and no biases."""

from dataclasses import replace

from loomtrain.families.family import Head
from loomtrain.families.llama import LLAMA

_SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = replace(
    LLAMA,
    defaults=LLAMA.defaults | _SIZES | {"sliding_window": 4096},
    optional=("head_dim",),
    refused=LLAMA.refused | {"sliding_window": ((None,), "sliding-window attention")},
    classes={Head.LM: "MistralForCausalLM", Head.CLASSIFICATION: "MistralForSequenceClassification"},
)
