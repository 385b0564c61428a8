"""The record that describes a model family.

Families spell the same setting differently. The *canonical* key for a setting is Llama's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from loomtrain.errors import UserError

Keys = dict[str, Any]  # the content of a config.json
Refusal = tuple[tuple[Any, ...], str]  # the values of a key that we train, and what others ask for


class Head(Enum):
    LM = "LM"
    CLASSIFICATION = "SequenceClassification"
    TOKEN_CLASSIFICATION = "TokenClassification"


def _no_features(keys: Keys) -> dict[str, Any]:
    return {}


def _no_layer_features(keys: Keys, layer: int) -> dict[str, Any]:
    return {}


def _every_layer(keys: Keys, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Family:
    """How to read a family's config.json, and what its tensors are called on disk."""

    model_type: str
    name: str  # how the names of its classes in `transformers` begin
    causal: bool  # True builds models/decoder.py, and False models/encoder.py

    # What `transformers` assumes where config.json is silent.
    defaults: Keys
    # The other keys that `transformers` reads for this family, and that we obey.
    optional: tuple[str, ...]
    refused: dict[str, Refusal]

    # How the names of tensors below the head begin. A model saved without its head lacks this.
    prefix: str
    # From our modules' names to those on disk, with * for the layer and # for the expert.
    # Modules that share a name are one tensor, fused in this order.
    modules: dict[str, str]
    # What LoRA adapts where the config has `target_modules: null`.
    lora_targets: tuple[str, ...]

    # From canonical keys to this family's.
    renamed: dict[str, str] = field(default_factory=dict)
    # From other spellings that `transformers` reads to this family's keys.
    aliases: dict[str, str] = field(default_factory=dict)
    # Keys that are usual in its files, and have no bearing on training.
    idle: tuple[str, ...] = ()

    # Returns the fields of `Features` that the canonical keys do not give.
    features: Callable[[Keys], dict[str, Any]] = _no_features
    # Returns the fields of a layer's `LayerSpec` that the canonical keys do not give.
    layer: Callable[[Keys, int], dict[str, Any]] = _no_layer_features
    # Returns whether a layer has the sliding window, if the model has one.
    windowed: Callable[[Keys, int], bool] = _every_layer
    # Its only RoPE scaling is longrope, which older files call `su` or `yarn`.
    only_longrope: bool = False

    heads: tuple[Head, ...] = tuple(Head)  # those for which `transformers` has a class
    lm_class: str | None = None  # the language model's class, where it has an unusual name
    lm_bias: str | None = None  # a second name that `transformers` has for the LM head's bias
    transposed: bool = False  # its blocks' matrices are stored as (inputs, outputs)
    fused_by_head: bool = False  # fused query, key and value take turns, a head at a time
    # From words of the names on disk to those that `transformers` 5 has in a loaded model.
    renamed_on_loading: dict[str, str] = field(default_factory=dict)
    # The class that AutoTokenizer takes for this family, whichever the tokenizer's files name.
    forced_tokenizer: str | None = None

    def variant(self, model_type: str, name: str, **changes: Any) -> "Family":
        """Return a family like this one.

        A mapping in `changes` is merged into this family's. Any other value replaces it.
        """
        fields = {}
        for field_name, value in changes.items():
            if isinstance(value, dict):
                fields[field_name] = getattr(self, field_name) | value
            else:
                fields[field_name] = value

        # A key that the variant renames must not keep a default under its old name.
        defaults = fields.get("defaults", self.defaults)
        renamed = changes.get("renamed", {})
        fields["defaults"] = {key: value for key, value in defaults.items() if key not in renamed}
        fields.setdefault("forced_tokenizer", None)  # it goes by the model type
        return replace(self, model_type=model_type, name=name, **fields)

    def class_name(self, head: Head) -> str:
        """Return the name of the class that `transformers` has for this family and head."""
        if head is not Head.LM:
            return f"{self.name}For{head.value}"
        if self.lm_class:
            return self.lm_class
        if self.causal:
            return f"{self.name}ForCausalLM"
        return f"{self.name}ForMaskedLM"

    def pipeline_name(self, head: Head) -> str:
        """Return the name of the pipeline in `transformers` that runs a model with this head."""
        if head is Head.CLASSIFICATION:
            return "text-classification"
        if head is Head.TOKEN_CLASSIFICATION:
            return "token-classification"
        return "text-generation" if self.causal else "fill-mask"

    def module(self, name: str) -> str:
        """Return the name on disk of one of our modules, with * for the layer."""
        if name not in self.modules:
            raise UserError(
                f"The family {self.model_type} has no name for the module {name}. "
                "Add it to its `modules`."
            )
        return self.modules[name]

    def name_in_memory(self, name_on_disk: str) -> str:
        """Return what a model that `transformers` 5 has loaded calls a module or a tensor."""
        words = name_on_disk.split(".")
        return ".".join(self.renamed_on_loading.get(word, word) for word in words)

    def key(self, canonical_key: str) -> str:
        """Return this family's spelling of a key."""
        return self.renamed.get(canonical_key, canonical_key)
