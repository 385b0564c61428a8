"""A model's shape, read from the keys of a Hugging Face config.json."""

from pkgutil import resolve_name
from typing import Any

from loomtrain.errors import UserError
from loomtrain.families import FAMILIES, keys
from loomtrain.families.family import Family
from loomtrain.families.keys import DROPOUT_KEYS

__all__ = ["DROPOUT_KEYS", "Architecture"]

_FEATURES = {"mixtral": " (mixture of experts)", "gpt2": " (GPT)"}


class Architecture:
    """A family with the values of one config.json. Do not change one: use `replace`."""

    def __init__(self, config: dict[str, Any], overrides: dict[str, Any] | None = None, checked: bool = True) -> None:
        """A checkpoint's config is not `checked`: it must open even if today's rules would refuse it."""
        self.model_type = name = str(config.get("model_type"))
        if name not in FAMILIES:
            raise UserError(
                f"The model type {name}{_FEATURES.get(name, '')} is not supported. Use {', '.join(FAMILIES)}."
            )
        self.family: Family = resolve_name(FAMILIES[name])
        self.hf = self.family.defaults | keys.one_rope_spelling(config) | (overrides or {})
        if checked:
            keys.check(self.hf, self.family)
        self.notices = keys.notices(config | (overrides or {}), self.hf, self.family) if checked else []
        hf = keys.obeyed(self.hf, self.family)
        self.causal = self.family.causal
        self.vocab_size: int = hf["vocab_size"]
        self.hidden_size: int = hf["hidden_size"]
        self.ffn_size: int = hf["intermediate_size"]
        self.layers: int = hf["num_hidden_layers"]
        self.heads: int = hf["num_attention_heads"]
        self.kv_heads: int = hf.get("num_key_value_heads") or self.heads
        self.head_size: int = hf.get("head_dim") or self.hidden_size // self.heads
        self.activation: str = hf["hidden_act"]
        self.norm_eps: float = hf[self.family.norm_eps_key]
        self.tied: bool = hf["tie_word_embeddings"]
        self.attention_bias: bool = hf.get("attention_bias", False)
        self.mlp_bias: bool = hf.get("mlp_bias", False)
        self.attention_dropout: float = hf[self.family.attention_dropout_key] or 0.0
        self.hidden_dropout: float = hf.get("hidden_dropout_prob") or 0.0
        self.ffn_dropout: float = hf.get("ffn_dropout") or 0.0
        self.classifier_dropout: float = self.hidden_dropout if (rate := hf.get("classifier_dropout")) is None else rate
        self.init_std: float = 0.02 if (std := hf.get("initializer_range")) is None else std
        self.scaled_init: bool = hf.get("scaled_init", False)  # Megatron's smaller start for residual projections
        self.pad_id: int | None = None if hf.get("pad_token_id") is None else hf["pad_token_id"] % self.vocab_size
        self.token_types: int = hf.get("type_vocab_size", 0)
        self.max_positions: int = hf["max_position_embeddings"]
        self.first_position = (self.pad_id or 0) + 1 if self.family.positions_after_padding else 0
        self.longest_input = self.max_positions - self.first_position
        self.rope_theta: float = hf.get("rope_theta", 0.0)
        self.rope_scaling: dict[str, Any] | None = hf.get("rope_scaling")
        names = {int(index): str(name) for index, name in (hf.get("id2label") or {}).items()}
        self.labels = tuple(names[index] for index in sorted(names)) or tuple(
            map(str, range(hf.get("num_labels") or 0))
        )

    def replace(self, **changes: Any) -> "Architecture":
        return Architecture(self.hf | changes, checked=False)

    @property
    def block_parameters(self) -> int:
        """In one block's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.hidden_size * (attention + (3 if self.family.gated_mlp else 2) * self.ffn_size)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    def hugging_face_names(self, name: str) -> list[str]:
        """What `transformers` calls one of our parameters. If it has several names, the preferred one is first."""
        *path, leaf = name.split(".")
        layer = path[1] if path[0] == "blocks" else "*"
        module = self.family.modules[".".join("*" if part == layer else part for part in path)]
        theirs = f"{module.replace('*', layer)}.{leaf}"
        if name == "head.output.bias" and self.family.lm_bias:  # its two copies are one only in a tied model
            return [self.family.lm_bias] if self.tied else [theirs, self.family.lm_bias]
        return [theirs]

    def with_labels(self, labels: tuple[str, ...]) -> "Architecture":
        ids = {name: index for index, name in enumerate(labels)}
        return self.replace(id2label={str(index): name for index, name in enumerate(labels)}, label2id=ids)
