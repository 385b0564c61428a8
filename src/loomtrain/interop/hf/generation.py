"""How an exported model generates: with the sampling settings of the model that it began as."""

from typing import Any

from loomtrain.data import Tokenizer
from loomtrain.resolve.stop_tokens import generation_stops
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.keys import GENERATION_KEYS
from loomtrain.utils.hub import ModelSource, model_file, read_json

GENERATION_CONFIG = "generation_config.json"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# They tell how the base was saved, or what a script wanted `generate` to return.
_STALE_KEYS = (
    "transformers_version",
    "_from_model_config",
    "output_attentions",
    "output_hidden_states",
)

GenerationSettings = dict[str, Any]


def read_generation_config(source: ModelSource) -> GenerationSettings | None:
    """Return a model's generation_config.json, if it has one."""
    path = model_file(source, GENERATION_CONFIG)
    return read_json(path) if path else None


def settings_in_config(architecture: Architecture) -> GenerationSettings:
    """Return the settings that `transformers` uses for a model with no generation_config.json."""
    return {key: architecture.hf.get(key) for key in (*GENERATION_KEYS, *_TOKEN_KEYS)}


def generation_config(
    base: GenerationSettings, trained: Architecture, tokenizer: Tokenizer | None
) -> GenerationSettings:
    """Return the generation_config.json of a model that began with the settings `base`."""
    settings = dict(base)
    settings["eos_token_id"] = generation_stops(
        trained.hf.get("eos_token_id"), base.get("eos_token_id")
    )
    # `generate` feeds it to the model after a text has ended. With none, it takes a stop token.
    pad_id = tokenizer.info.pad if tokenizer else None
    if pad_id is None:
        pad_id = base.get("pad_token_id")
    is_in_model = pad_id is not None and 0 <= pad_id < trained.vocab_size
    settings["pad_token_id"] = pad_id if is_in_model else None
    return {
        key: value
        for key, value in settings.items()
        if value is not None and key not in _STALE_KEYS
    }
