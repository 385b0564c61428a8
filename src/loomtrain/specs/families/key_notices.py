"""Naming the keys of a config.json that are not taken as they may have been meant."""

import re
from difflib import get_close_matches
from typing import Any

from loomtrain.errors import UserError, short_list
from loomtrain.specs.families import key_checks, keys, rope_keys
from loomtrain.specs.families.family import Family, Keys
from loomtrain.utils.notice import Notice

# These say how a file was saved, and change no result.
_HARMLESS_KEYS = (
    "architectures",
    "dtype",
    "finetuning_task",
    "is_llama_config",
    "label2id",
    "name_or_path",
    "output_past",
    "prefix",
    "pretraining_tp",
    "task_specific_params",
    "tie_encoder_decoder",
    "tokenizer_class",
    "transformers.js_config",
)
_HARMLESS_PATTERN = re.compile(r"_.*|[a-z_]+_token_ids?")


def notices(given: Keys, hf: Keys, family: Family) -> list[Notice]:
    """Return what the user must be told of the config. A misspelled key is refused.

    `given` is the config as it was written, and `hf` as it is used.
    """
    model_type = hf["model_type"]
    obeyed = keys.to_canonical_keys(keys.obeyed(hf, family), family)
    texts = []

    ignored = _ignored_keys(given, hf, family) + _ignored_rope_keys(given, hf, family)
    if ignored:
        texts.append(
            f"These keys of the model's config have no effect on a {model_type} model: "
            f"{short_list(ignored, 20)}."
        )

    unexported = []
    for key in keys.UNEXPORTED_KEYS:
        if key not in obeyed and _asks_for_something(key, hf.get(key)):
            unexported.append(key)
    if unexported:
        texts.append(
            "These keys of the model's config are not obeyed, and not exported: "
            f"{', '.join(unexported)}."
        )

    obeyed_only_here = []
    for key in keys.MEGATRON_KEYS:
        if obeyed.get(key) and family.key(key) not in family.defaults:
            obeyed_only_here.append(key)
    is_megatron_model = "scaled_init" in hf
    if obeyed_only_here and not is_megatron_model:
        texts.append(
            f"The model's {' and '.join(obeyed_only_here)} is applied, though `transformers` "
            f"ignores it in a {model_type} model. To train without dropout, set model.dropout=0."
        )

    if obeyed["hidden_size"] % obeyed["num_attention_heads"] != 0:
        texts.append(
            "Warning: `transformers` may refuse this model, as its hidden size is no multiple "
            "of its heads."
        )

    # Version 5 gives such a family's windowed layers this theta, and version 4 the model's.
    fixed_theta = family.features(obeyed).get("local_rope_theta")
    if fixed_theta and fixed_theta != obeyed["rope_theta"]:
        texts.append(
            f"Warning: `transformers` 4 will compute another model, as rope_theta is not "
            f"{fixed_theta:.0f}. Load the export with version 5."
        )
    return [Notice("model-key", text) for text in texts]


def _asks_for_something(key: str, value: Any) -> bool:
    if not value:
        return False
    if key == "problem_type":  # the task decides whether it is obeyed, so that is said later
        return False
    entries = value if isinstance(value, list | tuple) else [value]
    return any(entry != "full_attention" for entry in entries)


def _ignored_keys(given: Keys, hf: Keys, family: Family) -> list[str]:
    acted_on = {*keys.obeyed_keys(family), *key_checks.REFUSED, *family.refused}
    known = {
        *acted_on,
        *keys.UNEXPORTED_KEYS,
        *keys.PROVENANCE_KEYS,
        *keys.RUNTIME_KEYS,
        *keys.GENERATION_KEYS,
        *_HARMLESS_KEYS,
        *family.idle,
    }
    ignored = []
    for key, value in given.items():
        if key in known or _HARMLESS_PATTERN.fullmatch(str(key)):
            continue
        _refuse_misspelling(str(key), acted_on)
        repeats_family_key = key in family.renamed and value == hf.get(family.key(key))
        # A file that was saved in full has many switches that are off.
        if value and not repeats_family_key:
            ignored.append(str(key))

    if hf.get("id2label") and hf.get("num_labels") not in (None, len(hf["id2label"])):
        ignored.append("num_labels")
    return ignored


def _ignored_rope_keys(given: Keys, hf: Keys, family: Family) -> list[str]:
    if not rope_keys.is_used(family):
        return []
    ignored = []
    scaling = given.get("rope_scaling")
    if scaling and given.get("rope_parameters") not in (None, scaling):
        ignored.append("rope_parameters")

    obeyed_keys = rope_keys.obeyed_keys(hf)
    for key in rope_keys.sections(given, family).general:
        if key not in obeyed_keys:
            _refuse_misspelling(str(key), obeyed_keys)
            ignored.append(f"RoPE's {key}")
    return ignored


def _refuse_misspelling(key: str, known_keys: set[str]) -> None:
    """Refuse a slip of a letter or two, but not another model's key: moe_intermediate_size, say."""
    candidates = [known for known in known_keys if abs(len(known) - len(key)) <= 2]
    normalized = key.lower().replace("-", "_")
    matches = get_close_matches(normalized, candidates, n=1, cutoff=0.86)
    if matches:
        raise UserError(f"The model's config has the unknown key {key}. Did you mean {matches[0]}?")
