"""The keys of config.json that describe rotary positions (RoPE)."""

import math
from dataclasses import dataclass
from typing import Any

from loomtrain.errors import UserError
from loomtrain.specs.families.family import Family, Keys

_ORIGINAL_LENGTH = "original_max_position_embeddings"
KEYS = ("rope_scaling", "rope_parameters", "partial_rotary_factor", _ORIGINAL_LENGTH)

# The values that each kind of scaling needs, and those that it may have.
_REQUIRED = {
    "default": (),
    # It changes nothing up to max_position_embeddings, and we train no longer inputs.
    "dynamic": ("factor",),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}
_OPTIONAL = {
    "yarn": (
        "factor",
        _ORIGINAL_LENGTH,
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("factor", _ORIGINAL_LENGTH, "attention_factor"),
}
_PER_FREQUENCY = ("short_factor", "long_factor")


@dataclass(frozen=True)
class Sections:
    """A config's RoPE settings, as they were written."""

    general: Keys  # for all layers, or for those with full attention
    windowed: Keys | None  # for the layers with a window, where they have settings of their own


def is_used(family: Family) -> bool:
    return family.key("rope_theta") in family.defaults


def sections(config: Keys, family: Family) -> Sections:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if isinstance(rope, dict):
        is_nested = any(isinstance(value, dict) for value in rope.values())
        if not is_nested:
            return Sections(general=dict(rope), windowed=None)

        is_by_layer_type = set(rope) <= {"full_attention", "sliding_attention"}
        if is_by_layer_type and _has_windowed_rope(family):
            general = rope.get("full_attention") or {}
            windowed = rope.get("sliding_attention") or {}
            if isinstance(general, dict) and isinstance(windowed, dict):
                return Sections(dict(general), dict(windowed))
    raise UserError(
        f"The model's {key} is {rope!r}. "
        "Give one mapping for all layers, with rope_type and its values."
    )


def _has_windowed_rope(family: Family) -> bool:
    if family.key("local_rope_theta") in family.defaults:
        return True
    return bool(family.features(family.defaults).get("local_rope_theta"))


def one_spelling(config: Keys, family: Family) -> Keys:
    """Put the thetas beside `rope_scaling`, which every version of `transformers` reads."""
    written = sections(config, family)
    respelled = dict(config)
    respelled.pop("rope_parameters", None)
    respelled.pop("rope_scaling", None)

    rope = _with_rope_type(written.general)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            respelled[family.key(key)] = rope.pop(key)
    if family.only_longrope and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    if rope["rope_type"] == "llama3" and config.get(_ORIGINAL_LENGTH):
        rope[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]

    if written.windowed is not None:
        respelled |= _windowed_keys(_with_rope_type(written.windowed), rope, family)
    if rope["rope_type"] != "default":
        respelled["rope_scaling"] = rope
    return respelled


def _with_rope_type(section: Keys) -> Keys:
    """Return a copy that names its kind as `rope_type`. Older files call that key `type`."""
    section = dict(section)
    older_spelling = section.pop("type", "default")
    section.setdefault("rope_type", older_spelling)
    return section


def _windowed_keys(windowed: Keys, general: Keys, family: Family) -> Keys:
    """Return the top-level keys that stand for the windowed layers' section."""
    features = family.features(family.defaults)
    theta = windowed.get("rope_theta")
    windowed_scaling = {key: value for key, value in windowed.items() if key != "rope_theta"}

    published_scaling = general if features.get("local_rope_scaled") else {"rope_type": "default"}
    has_fixed_theta = "local_rope_theta" in features
    has_other_theta = has_fixed_theta and theta and theta != features["local_rope_theta"]
    if windowed_scaling != published_scaling or has_other_theta:
        raise UserError(
            f"The model's windowed layers have a RoPE of their own that {family.model_type} "
            "models are not published with. loomtrain does not train that. "
            "Remove sliding_attention from rope_parameters."
        )
    if has_fixed_theta or not theta:
        return {}
    return {family.key("local_rope_theta"): theta}


def scaling(hf: Keys) -> Keys | None:
    """Return `rope_scaling`, with the values that `transformers` takes from other keys."""
    rope = hf.get("rope_scaling")
    if not rope or rope["rope_type"] not in _OPTIONAL:
        return rope
    length = hf["max_position_embeddings"]
    original_length = hf.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or length
    factor = rope.get("factor") or length / original_length
    return rope | {_ORIGINAL_LENGTH: original_length, "factor": factor}


def exported_scaling(hf: Keys, family: Family) -> Keys:
    """Return `rope_scaling` as both `transformers` 4 and 5 read it."""
    rope = dict(hf["rope_scaling"])
    if not family.only_longrope:
        return rope
    # For such a family, version 4 refuses any key but `type` and the two lists.
    rope["type"] = rope.pop("rope_type")
    if hf.get(_ORIGINAL_LENGTH):  # which overrules the section's
        rope.pop(_ORIGINAL_LENGTH, None)
    return rope


def obeyed_keys(hf: Keys) -> set[str]:
    """Return the keys of the RoPE section that have an effect with this config's scaling."""
    kind = (hf.get("rope_scaling") or {}).get("rope_type", "default")
    general = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
    return {*general, *_REQUIRED[kind], *_OPTIONAL.get(kind, ())}


def check(hf: Keys, family: Family) -> None:
    """Refuse RoPE settings that cannot be trained. `hf` has the canonical keys."""
    rotary_share = hf.get("partial_rotary_factor")
    if rotary_share is None:
        rotary_share = 1
    if rotary_share != 1 and family.key("partial_rotary_factor") not in family.defaults:
        raise UserError(
            f"The model's partial_rotary_factor is {rotary_share}, but a {family.model_type} "
            "model has 1. Use 1."
        )

    head_size = hf.get("head_dim") or hf["hidden_size"] // hf["num_attention_heads"]
    rotary_size = int(head_size * rotary_share)
    if rotary_size % 2 != 0:
        raise UserError(
            f"The model's heads turn an odd number of features, {rotary_size}. "
            "Rotary positions need an even one."
        )

    if hf.get("rope_scaling"):
        _check_scaling(hf["rope_scaling"], family, frequencies=rotary_size // 2)


def _check_scaling(rope: Keys, family: Family, frequencies: int) -> None:
    kind = rope["rope_type"]
    kinds = ("default", "longrope") if family.only_longrope else tuple(_REQUIRED)
    if kind not in kinds:
        raise UserError(f"The model's RoPE scaling is {kind}. loomtrain trains {', '.join(kinds)}.")

    optional_numbers = [key for key in _OPTIONAL.get(kind, ()) if key != "truncate"]
    given_numbers = [key for key in optional_numbers if rope.get(key)]
    for key in (*_REQUIRED[kind], *given_numbers):
        if key in _PER_FREQUENCY:
            is_right = _are_positive(rope.get(key), count=max(frequencies, 1))
            wanted = f"a list of {frequencies} numbers"
        else:
            is_right = _is_positive(rope.get(key))
            wanted = "a number"
        if not is_right:
            raise UserError(f"The model's {kind} RoPE scaling lacks {key}. Give {wanted} above 0.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _are_positive(values: Any, count: int) -> bool:
    if not isinstance(values, list | tuple):
        return False
    return len(values) == count and all(map(_is_positive, values))
