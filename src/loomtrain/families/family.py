"""The record that describes a model family."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Head(Enum):
    LM = auto()
    CLASSIFICATION = auto()


@dataclass(frozen=True)
class Family:
    causal: bool  # True builds models/decoder.py, and False models/encoder.py
    gated_mlp: bool
    defaults: dict[str, Any]  # what `transformers` assumes where a config.json is silent
    optional: tuple[str, ...]  # the other keys that it reads for this family, and that we obey
    refused: dict[str, tuple[tuple[Any, ...], str]]  # for a key, the values that we train, and what others ask for
    norm_eps_key: str  # in config.json
    attention_dropout_key: str
    classes: dict[Head, str]  # in `transformers`
    prefix: str  # of the tensor names below the head; a model saved without its head lacks it
    modules: dict[str, str]  # our module names to those in `transformers`, with * for the layer number
    lora_targets: tuple[str, ...]  # PEFT's default
    classifier_modules: tuple[str, ...]  # which PEFT trains in full

    # For encoders only:
    lm_bias: str | None = None  # a second name that `transformers` has for the LM head's bias
    lm_activation: str | None = None  # of the LM head, where it is not the blocks'
    pooler_dropout: bool = False  # the classifier has dropout before its pooler too
    positions_after_padding: bool = False  # positions start just after the padding id
