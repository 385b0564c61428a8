"""An exported tokenizer's settings, written so that every program reads the same tokenizer.

It must suit its model, and load alike in `transformers` 4 and 5, since serving environments lag.
"""

import json
from typing import Any

from loomtrain.data.tokenizer import KEEPS_ITS_CLASS, SETTINGS
from loomtrain.interop.hf.write import json_bytes
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head

Settings = dict[str, Any]  # the content of tokenizer_config.json
Definition = dict[str, Any]  # that of tokenizer.json. A slow tokenizer's is empty.

# This class follows tokenizer.json. Version 5 saves it under a name that version 4 lacks.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_GENERIC_CLASS_IN_5 = "TokenizersBackend"
# Version 4 has these, and they follow tokenizer.json there too. Others rebuild a part of it:
# Llama's, for one, puts a BOS before each text unless a key that version 5 drops says not to.
_CLASSES_ALIKE_IN_4 = (
    "BertTokenizer",
    "DistilBertTokenizer",
    "GPT2Tokenizer",
    "Qwen2Tokenizer",
    "RobertaTokenizer",
    "XLMRobertaTokenizer",
)
# These tell how the base was loaded, or name code that is not exported.
_STALE_KEYS = ("backend", "is_local", "local_files_only", "auto_map")
_INPUT_NAMES = "model_input_names"
_INPUTS_WITHOUT_TYPES = ["input_ids", "attention_mask"]


def for_serving(
    files: dict[str, bytes], architecture: Architecture, head: Head
) -> dict[str, bytes]:
    """Return a model's small files, with the tokenizer's settings as they are exported."""
    if SETTINGS not in files:
        return dict(files)
    stored = json.loads(files[SETTINGS])
    settings = {key: value for key, value in stored.items() if key not in _STALE_KEYS}
    definition = json.loads(files.get("tokenizer.json", "{}"))

    _respell_special_tokens(settings)
    if definition and _needs_generic_class(settings):
        _use_generic_class(settings, definition)
    if architecture.family.forced_tokenizer not in (None, settings.get("tokenizer_class")):
        settings[KEEPS_ITS_CLASS] = True
    if architecture.token_types < 2:
        # GPT-2 would add an embedding for them, which the run did not. Other models raise.
        settings[_INPUT_NAMES] = _INPUTS_WITHOUT_TYPES
    if head is Head.LM:  # a classifier got its pad token before it was trained
        _give_pad_token(settings, definition, architecture.vocab_size)
    served = files | {SETTINGS: json_bytes(settings)}
    if definition.get("truncation") or definition.get("padding"):
        longest = None if head is Head.LM else architecture.longest_input
        served["tokenizer.json"] = json_bytes(_with_own_lengths(definition, settings, longest))
    return served


def _with_own_lengths(
    definition: Definition, settings: Settings, longest: int | None
) -> Definition:
    """Drop the base's padding, and truncate where the run did. Without `longest`, nowhere.

    `transformers` overrides them in each call, but a program that reads only this file obeys them.
    """
    truncation = None
    if definition.get("truncation") and longest:
        truncation = definition["truncation"] | {
            "max_length": min(settings.get("model_max_length") or longest, longest),
            "direction": settings.get("truncation_side", "right").capitalize(),
        }
    return definition | {"truncation": truncation, "padding": None}


def _respell_special_tokens(settings: Settings) -> None:
    """Use the keys that both versions read. In version 4, `extra_special_tokens` is a mapping."""
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    named_tokens = settings.pop("model_specific_special_tokens", None)
    if named_tokens:
        settings["extra_special_tokens"] = named_tokens


def _needs_generic_class(settings: Settings) -> bool:
    class_name = settings.get("tokenizer_class")
    if class_name in (_GENERIC_CLASS, _GENERIC_CLASS_IN_5):
        return True
    # Only settings that spell out the defaults of their class can do without it.
    return class_name not in _CLASSES_ALIKE_IN_4 and _INPUT_NAMES in settings


def _use_generic_class(settings: Settings, definition: Definition) -> None:
    settings["tokenizer_class"] = _GENERIC_CLASS
    settings.setdefault(_INPUT_NAMES, _INPUTS_WITHOUT_TYPES)  # version 4 would add token types

    # Version 4 writes this key over the pre-tokenizer's own value, and takes none for false.
    pre_tokenizer = definition.get("pre_tokenizer") or {}
    if "add_prefix_space" in pre_tokenizer:
        settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]


def _give_pad_token(settings: Settings, definition: Definition, vocab_size: int) -> None:
    """Let a batch be padded with a token that the model has. Its attention mask hides them."""
    added_tokens = definition.get("added_tokens", [])
    lacking = {token["content"] for token in added_tokens if token["id"] >= vocab_size}
    for role in ("pad_token", "eos_token", "sep_token", "unk_token"):
        token = settings.get(role)
        if isinstance(token, dict):  # it comes with its rules for white space
            token = token["content"]
        if token is not None and token not in lacking:
            settings["pad_token"] = settings[role]
            return
