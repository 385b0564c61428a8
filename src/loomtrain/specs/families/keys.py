"""Which keys of a config.json are obeyed, and which are exported.

key_checks.py refuses values that cannot be trained, and key_notices.py names the keys that are
not taken as they may have been meant.
"""

from typing import Any

from loomtrain.specs.families import rope_keys
from loomtrain.specs.families.family import Family, Keys

# Marks a `problem_type` that the task has set, and that is therefore exported.
OWN_PROBLEM_TYPE = "_trains_problem_type"

DROPOUT_KEYS = (
    "attention_dropout",
    "hidden_dropout_prob",
    "embedding_dropout",
    "classifier_dropout",
    "ffn_dropout",
)
# Lists with an entry for each layer, and the values that an entry may have.
PER_LAYER_KEYS = {"layer_types": ("full_attention", "sliding_attention"), "no_rope_layers": (0, 1)}
# Megatron's settings, which we obey in any family.
MEGATRON_KEYS = ("hidden_dropout_prob", "ffn_dropout", "scaled_init")
_COMMON_KEYS = (
    "model_type",
    "id2label",
    "num_labels",
    "initializer_range",
    "classifier_dropout",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)

# With these, `transformers` would run an exported model differently than it was trained.
UNEXPORTED_KEYS = (
    "attention_chunk_size",
    "auto_map",
    "custom_pipelines",
    "function_to_apply",
    "fusion_config",
    "kv_sharing_modes",
    "layer_types",
    "number_of_conv_states",
    "problem_type",
    "sliding_window",
)
# These describe the file that was read, not the one that is written.
PROVENANCE_KEYS = (
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
    "_name_or_path",
    "num_labels",
)
# These say how a program ran the model, and not what the model is. On another machine, or in
# another program, they make loading fail or change what a call returns.
RUNTIME_KEYS = (
    "attn_implementation",
    "_attn_implementation",
    "_attn_implementation_autoset",
    "_attn_implementation_internal",
    "experts_implementation",
    "_experts_implementation",
    "chunk_size_feed_forward",
    "gradient_checkpointing",
    "output_attentions",
    "output_hidden_states",
    "reference_compile",
    "return_dict",
    "torchscript",
)
# Older files keep these in config.json instead of generation_config.json.
GENERATION_KEYS = (
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "bad_words_ids",
    "begin_suppress_tokens",
    "diversity_penalty",
    "do_sample",
    "early_stopping",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "no_repeat_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "output_scores",
    "remove_invalid_values",
    "repetition_penalty",
    "return_dict_in_generate",
    "suppress_tokens",
    "target_lookbehind",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "use_cache",
)

_MOST_LAYERS = 10**5  # a larger number is refused later, and must not fill the memory first


def obeyed_keys(family: Family) -> set[str]:
    """Return the keys that have an effect on a model of this family, as it spells them."""
    canonical_keys = [*_COMMON_KEYS, *MEGATRON_KEYS]
    if rope_keys.is_used(family):
        canonical_keys += rope_keys.KEYS
    return {*family.defaults, *family.optional, *map(family.key, canonical_keys)}


def obeyed(hf: Keys, family: Family) -> Keys:
    """Drop the keys of other families, which `transformers` would not read either."""
    known = obeyed_keys(family)
    return {key: value for key, value in hf.items() if key in known}


def to_canonical_keys(hf: Keys, family: Family) -> Keys:
    """Add each value that the family has renamed under its canonical key too."""
    canonical = dict(hf)
    for canonical_key, family_key in family.renamed.items():
        if family_key in hf:
            canonical[canonical_key] = hf[family_key]
    return canonical


def dropout_keys(family: Family) -> list[str]:
    return [family.key(key) for key in DROPOUT_KEYS]


def overridden(hf: Keys, changes: Keys, family: Family) -> Keys:
    """Apply the changes. Lists with an entry for each layer follow a new number of layers."""
    layers = changes.get(family.key("num_hidden_layers"))
    if type(layers) is not int:
        return hf | changes

    resized = {}
    for key in PER_LAYER_KEYS:
        entries = hf.get(key)
        if key in family.optional and isinstance(entries, list | tuple):
            resized[key] = _resized(list(entries), layers)
    return hf | resized | changes


def _resized(entries: list[Any], layers: int) -> list[Any]:
    """Cut the list to that length, or extend it if all of its entries are alike."""
    is_uniform = len({str(entry) for entry in entries}) == 1
    if is_uniform:
        entries = entries + [entries[0]] * min(layers, _MOST_LAYERS)
    return entries[:layers]


def exported(hf: Keys, family: Family) -> Keys:
    """Return the keys for the config.json of an exported model."""
    kept = {*family.defaults, *family.optional}
    if OWN_PROBLEM_TYPE in hf:
        kept.add("problem_type")
    dropped = {*UNEXPORTED_KEYS, *PROVENANCE_KEYS, *RUNTIME_KEYS, OWN_PROBLEM_TYPE} - kept
    config = {key: value for key, value in hf.items() if key not in dropped}

    if config.get("rope_scaling"):
        config["rope_scaling"] = rope_keys.exported_scaling(hf, family)
    # It asks for the balance loss, which `transformers` would compute while it generates too.
    if config.get("output_router_logits"):
        config["output_router_logits"] = False
    return config
