"""Model families as records. No code outside this folder asks for a family by name."""

from loomtrain.errors import UserError
from loomtrain.specs.families import (
    bert,
    distilbert,
    gemma,
    gpt2,
    gpt_neox,
    granite,
    llama,
    mistral,
    modernbert,
    olmo,
    phi3,
    qwen,
    roberta,
    smollm3,
)
from loomtrain.specs.families.family import Family

_BUILT_IN = (
    llama.LLAMA,
    mistral.MISTRAL,
    mistral.MINISTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    gemma.GEMMA3,
    phi3.PHI3,
    olmo.OLMO2,
    olmo.OLMO3,
    granite.GRANITE,
    smollm3.SMOLLM3,
    gpt2.GPT2,
    gpt_neox.GPT_NEOX,
    mistral.MIXTRAL,
    qwen.QWEN3_MOE,
    olmo.OLMOE,
    bert.BERT,
    roberta.ROBERTA,
    roberta.XLM_ROBERTA,
    distilbert.DISTILBERT,
    modernbert.MODERNBERT,
)
FAMILIES = {family.model_type: family for family in _BUILT_IN}

# Well-known model types that no record could describe, by the feature that our layers lack.
_MISSING_FEATURES = {
    "caps on attention scores": ("gemma2",),
    "an encoder and a decoder": ("t5", "mt5", "bart", "mbart", "marian", "pegasus", "whisper"),
    "images as input": (
        "gemma3",
        "llava",
        "mllama",
        "mistral3",
        "llama4",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
    ),
    "shared experts": ("qwen2_moe", "glm4_moe", "granitemoeshared"),
    "latent attention": ("deepseek_v2", "deepseek_v3"),
    "state-space or linear-attention layers": (
        "mamba",
        "mamba2",
        "jamba",
        "falcon_mamba",
        "falcon_h1",
        "bamba",
        "zamba",
        "zamba2",
        "granitemoehybrid",
        "nemotron_h",
        "qwen3_next",
        "qwen3_5",
        "qwen3_5_text",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
    ),
    "convolutional layers": ("lfm2", "lfm2_moe"),
    "embeddings for each layer, or keys that layers share": (
        "gemma3n",
        "gemma3n_text",
        "gemma4",
        "gemma4_text",
    ),
    "attention sinks": ("gpt_oss",),
    "relative positions": ("deberta", "deberta-v2", "mpnet", "xlnet", "bloom", "mpt"),
    "factorized embeddings": ("albert", "electra"),
}


def register(family: Family) -> None:
    """Add a user's family.

    It may not replace a built-in one, since a checkpoint names its family by model_type alone.
    """
    if not isinstance(family, Family):
        raise UserError(f"model.family names a {type(family).__name__}. Name a loomtrain.Family.")
    for built_in in _BUILT_IN:
        if family.model_type == built_in.model_type and family is not built_in:
            raise UserError(
                f"model.family has the model_type {family.model_type}, which is built in. "
                "Give it its own."
            )
    FAMILIES[family.model_type] = family


def family_of(model_type: str) -> Family:
    if model_type in FAMILIES:
        return FAMILIES[model_type]

    supported = ", ".join(FAMILIES)
    for feature, model_types in _MISSING_FEATURES.items():
        if model_type in model_types:
            raise UserError(
                f"The model type {model_type} is not supported: loomtrain does not train models "
                f"with {feature}. Use {supported}."
            )
    raise UserError(
        f"The model type {model_type} is not supported. Use {supported}. If it has only the kinds "
        "of layer that these have, you can describe it with model.family."
    )
