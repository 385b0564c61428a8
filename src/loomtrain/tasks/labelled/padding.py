"""How an exported classifier pads and truncates, so that `transformers` scores as the run did."""

from dataclasses import dataclass
from typing import Any

from loomtrain.config import Config
from loomtrain.data import Tokenizer
from loomtrain.resolve.lengths import seq_length_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.inputs.base import for_labelled_texts


@dataclass(frozen=True)
class Padding:
    tokenizer: Tokenizer | None  # with its settings for padding and truncating
    new_pad_id: int | None = None  # for the model's config, if its own will not do


def choose_padding(
    config: Config, architecture: Architecture, tokenizer: Tokenizer | None, head: Head
) -> Padding:
    """Give the model and its tokenizer a pad token, since a pipeline's batch needs one in both.

    `transformers` reads a decoder at its last token that is not the config's pad token.
    """
    if tokenizer is None or head is Head.LM:
        return Padding(tokenizer)
    token_names = {
        token: name
        for name, token in tokenizer.info.special_tokens.items()
        if token < architecture.vocab_size
    }
    pad_id: int | None = architecture.hf.get("pad_token_id")
    spare_id = _spare_token(pad_id, tokenizer, list(token_names))

    reads_last_token = architecture.causal and head is Head.CLASSIFICATION
    new_pad_id = None
    if reads_last_token and spare_id is not None and _lacks_pad(config, architecture, tokenizer):
        new_pad_id = spare_id
        pad_id = spare_id

    # Padding on the left moves the positions, so it is only for a model that cannot tell where
    # its text ends.
    pads_left = reads_last_token and pad_id not in token_names
    settings: dict[str, Any] = {
        "model_max_length": seq_length_of(config, architecture),
        "padding_side": "left" if pads_left else "right",
    }
    if spare_id is not None:
        settings["pad_token"] = token_names[spare_id]
    if pad_id is not None and pad_id in token_names:
        settings["pad_token"] = token_names[pad_id]
    split_special = config.data.split_special_tokens
    tokenizer = for_labelled_texts(tokenizer, split_special, architecture.token_types)
    return Padding(tokenizer.with_settings(**settings), new_pad_id)


def _spare_token(pad_id: int | None, tokenizer: Tokenizer, special_ids: list[int]) -> int | None:
    """Return the special token that is best suited to padding.

    A pad token's embedding is not trained, and a decoder is not read there. So the tokens that
    frame each text come last.
    """
    info = tokenizer.info
    preferred = [pad_id, info.pad, info.eos, info.unk, *special_ids]
    candidates = [token for token in preferred if token is not None and token in special_ids]

    def frames_texts(token: int) -> tuple[bool, bool]:
        return token in info.after, token in info.before

    return min(candidates, key=frames_texts, default=None)


def _lacks_pad(config: Config, architecture: Architecture, tokenizer: Tokenizer) -> bool:
    """Tell whether a decoder has no pad token, or one that also ends each text."""
    pad_id = architecture.hf.get("pad_token_id")
    if pad_id is None:
        return True
    is_classifier = "SequenceClassification" in str(architecture.hf.get("architectures"))
    has_learned_with_it = bool(config.model.pretrained) and is_classifier
    return pad_id in tokenizer.info.after and not has_learned_with_it
