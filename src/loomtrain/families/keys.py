"""What becomes of each key of a config.json: it is obeyed, has no bearing on training, is named, or is refused."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from loomtrain.errors import UserError, short_list
from loomtrain.families.family import Family

DROPOUT_KEYS = (
    "attention_dropout",
    "attention_probs_dropout_prob",
    "hidden_dropout_prob",
    "classifier_dropout",
    "ffn_dropout",
)
# Older files keep these in config.json instead of generation_config.json.
GENERATION_KEYS = """
    assistant_confidence_threshold assistant_lookbehind bad_words_ids begin_suppress_tokens diversity_penalty do_sample
    early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id length_penalty max_length max_new_tokens
    min_length no_repeat_ngram_size num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_beams
    num_return_sequences output_scores remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens
    target_lookbehind temperature top_k top_p typical_p use_cache
""".split()  # noqa: SIM905

_COMMON = ("model_type", "id2label", "num_labels", "initializer_range", "pad_token_id", "bos_token_id", "eos_token_id")
_MEGATRON = ("hidden_dropout_prob", "ffn_dropout", "scaled_init")  # we obey these in any family
_ROPE = ("rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings")
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu")

# Each key's harmless values, and what any other asks for. A family adds its own.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "is_encoder_decoder": ((None, False), "an encoder-decoder model"),
    "quantization_config": ((None,), "quantized weights"),
    "pruned_heads": ((None, {}), "pruned attention heads"),
    "per_layer_config": ((None, {}), "layers that differ from one another"),
}
# With these, `transformers` would run an exported model differently than it was trained.
_LEFT_OUT = """
    attention_chunk_size auto_map custom_pipelines function_to_apply fusion_config kv_sharing_modes layer_types
    number_of_conv_states problem_type sliding_window
""".split()  # noqa: SIM905
_OF_THE_SOURCE = ("torch_dtype", "transformers_version", "transformers_weights", "_name_or_path", "num_labels")
# These say how a file was saved or how to run a model, and change no result.
_HARMLESS = """
    architectures attn_implementation chunk_size_feed_forward dtype experts_implementation finetuning_task
    gradient_checkpointing is_llama_config label2id name_or_path output_attentions output_hidden_states output_past
    prefix pretraining_tp return_dict task_specific_params tie_encoder_decoder tokenizer_class transformers.js_config
""".split()  # noqa: SIM905
_HARMLESS_PATTERN = re.compile(r"_.*|[a-z_]+_token_ids?")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_numbered(names: Any) -> bool:
    return isinstance(names, dict) and set(map(str, names)) == set(map(str, range(len(names))))


def _are_ids(value: Any) -> bool:
    return all(type(each) is int for each in (value if isinstance(value, list | tuple) else [value]))


_SIZES = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    max_position_embeddings type_vocab_size
""".split()  # noqa: SIM905
_KINDS: list[tuple[Iterable[str], Callable[[Any], bool], str]] = [
    (_SIZES, lambda value: type(value) is int and value > 0, "a whole number, 1 or more"),
    (["num_labels"], lambda value: type(value) is int and 0 <= value <= 10**6, "a whole number, up to a million"),
    (["pad_token_id", "bos_token_id"], lambda value: type(value) is int, "a whole number"),
    (["eos_token_id"], _are_ids, "a whole number or a list of them"),
    (DROPOUT_KEYS, lambda value: _is_number(value) and 0 <= value < 1, "a number that is 0 or more and below 1"),
    (["rope_theta"], lambda value: _is_number(value) and value > 0, "a number above 0"),
    (
        ["rms_norm_eps", "layer_norm_eps", "initializer_range"],
        lambda x: _is_number(x) and x >= 0,
        "a number, 0 or more",
    ),
    (["tie_word_embeddings", "attention_bias", "mlp_bias"], lambda value: value in (True, False), "true or false"),
    (["hidden_act"], lambda value: value in _ACTIVATIONS, f"one of {', '.join(_ACTIVATIONS)}"),
    (["id2label"], _is_numbered, "a mapping from 0, 1, ... to names"),
]
_NULLABLE = ("num_key_value_heads", "attention_dropout", "sliding_window", "pad_token_id")  # though they have defaults


def obeyed(hf: dict[str, Any], family: Family) -> dict[str, Any]:
    """Without the keys of other families, which `transformers` would not read either."""
    known = _obeyed_keys(family)
    return {key: value for key, value in hf.items() if key in known}


def exported(hf: dict[str, Any], family: Family) -> dict[str, Any]:
    return {
        key: value for key, value in hf.items() if key in family.defaults or key not in (*_LEFT_OUT, *_OF_THE_SOURCE)
    }


def one_rope_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_theta` beside `rope_scaling`: the spelling that every version of `transformers` reads."""
    rope = _rope(config)
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "rope_scaling")}
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] == "llama3" and (context := config.get("original_max_position_embeddings")):
        rope["original_max_position_embeddings"] = context
    return config if rope["rope_type"] == "default" else config | {"rope_scaling": rope}


def check(hf: dict[str, Any], family: Family) -> None:
    """Refuse what cannot be trained as `transformers` would compute it."""
    for key, (allowed, feature) in (_REFUSED | family.refused).items():
        if key in hf and hf[key] not in allowed:
            raise UserError(
                f"The model's {key} is {hf[key]!r}, which asks for {feature}. loomtrain does not train that. "
                "Use another model."
            )
    own = obeyed(hf, family)
    for keys, is_right, wanted in _KINDS:
        for key in (key for key in keys if key in own):
            may_be_null = key not in family.defaults or key in _NULLABLE
            if not (is_right(own[key]) or (own[key] is None and may_be_null)):
                raise UserError(f"The model's {key} is {own[key]!r}. Give {wanted}.")
    heads, width, vocabulary = own["num_attention_heads"], own["hidden_size"], own["vocab_size"]
    if heads % (own.get("num_key_value_heads") or heads):
        raise UserError(f"The model's {own['num_key_value_heads']} key/value heads must divide its {heads} heads.")
    if not own.get("head_dim") and width % heads:
        raise UserError(f"The model's hidden size {width} must be a multiple of its {heads} heads.")
    if not -vocabulary <= (own.get("pad_token_id") or 0) < vocabulary:
        raise UserError(
            f"The model's pad_token_id {own['pad_token_id']} is not among its {vocabulary} tokens. Lower it."
        )
    if "rope_theta" in own:
        _check_rope(own)


def _check_rope(own: dict[str, Any]) -> None:
    if (size := own.get("head_dim") or own["hidden_size"] // own["num_attention_heads"]) % 2:
        raise UserError(f"The model's heads have the odd size {size}. Rotary positions need an even one.")
    if (share := own.get("partial_rotary_factor")) not in (None, 1):
        raise UserError(f"The model's partial_rotary_factor is {share}. loomtrain trains 1.")
    rope = own.get("rope_scaling") or {"rope_type": "default"}
    if (kind := rope["rope_type"]) not in tuple(_ROPE_TYPES):
        raise UserError(f"The model's RoPE scaling is {kind}. loomtrain trains {', '.join(_ROPE_TYPES)}.")
    if missing := [key for key in _ROPE_TYPES[kind] if not (_is_number(rope.get(key)) and rope[key] > 0)]:
        raise UserError(f"The model's {kind} RoPE scaling lacks {', '.join(missing)}. Give a number above 0.")


def notices(given: dict[str, Any], hf: dict[str, Any], family: Family) -> list[str]:
    """Name the keys that are not taken as they may have been meant, and refuse a misspelled one.

    `given` is as it was written, and `hf` as it is used.
    """
    name, said = hf["model_type"], []
    if ignored := list(_ignored(given, hf, family)):
        said.append(f"These keys of the model's config have no effect on a {name} model: {short_list(ignored, 20)}.")
    if left_out := [key for key in _LEFT_OUT if hf.get(key) and not _is_usual(hf[key])]:
        said.append(f"These keys of the model's config are not obeyed, and not exported: {', '.join(left_out)}.")
    ours = [key for key in _MEGATRON if hf.get(key) and key not in family.defaults]
    if ours and "scaled_init" not in hf:  # which marks a model that Megatron's settings describe
        said.append(
            f"The model's {' and '.join(ours)} is applied, though `transformers` ignores it in a {name} model. "
            "To train without dropout, set model.dropout=0."
        )
    if hf["hidden_size"] % hf["num_attention_heads"]:
        said.append("Warning: `transformers` may refuse this model, as its hidden size is no multiple of its heads.")
    return said


def _is_usual(value: Any) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return all(each in ("single_label_classification", "full_attention") for each in values)


def _ignored(given: dict[str, Any], hf: dict[str, Any], family: Family) -> Iterator[str]:
    acted_on = {*_obeyed_keys(family), *_REFUSED, *family.refused}
    known = {*acted_on, *_LEFT_OUT, *_OF_THE_SOURCE, *_HARMLESS, *GENERATION_KEYS}
    for key, value in given.items():
        if key not in known and not _HARMLESS_PATTERN.fullmatch(str(key)):
            _refuse_misspelling(str(key), acted_on)
            if value:  # files that were saved in full have many switches that are off
                yield str(key)
    if hf.get("id2label") and hf.get("num_labels") not in (None, len(hf["id2label"])):
        yield "num_labels"
    if "rope_theta" in family.defaults:
        if given.get("rope_scaling") and given.get("rope_parameters") not in (None, given["rope_scaling"]):
            yield "rope_parameters"
        kind = (hf.get("rope_scaling") or {}).get("rope_type", "default")
        read = {"type", "rope_type", "rope_theta", "partial_rotary_factor", *_ROPE_TYPES[kind]}
        for key in (str(key) for key in _rope(given) if key not in read):
            _refuse_misspelling(key, read)
            yield f"RoPE's {key}"


def _refuse_misspelling(key: str, known: set[str]) -> None:
    """A slip of a letter or two matches, but not another model's key, such as moe_intermediate_size."""
    alike = [each for each in known if abs(len(each) - len(key)) <= 2]
    if near := get_close_matches(key.lower().replace("-", "_"), alike, n=1, cutoff=0.86):
        raise UserError(f"The model's config has the unknown key {key}. Did you mean {near[0]}?")


def _obeyed_keys(family: Family) -> set[str]:
    return {*family.defaults, *family.optional, *_COMMON, *_MEGATRON, *(_ROPE * ("rope_theta" in family.defaults))}


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UserError(
            f"The model's {key} is {rope!r}. Give one mapping for all layers, with rope_type and its values."
        )
    return dict(rope)
