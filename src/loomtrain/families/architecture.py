"""A model's shape, read from the keys of a Hugging Face config.json."""

from pkgutil import resolve_name
from typing import Any

from loomtrain.errors import UserError
from loomtrain.families import FAMILIES
from loomtrain.families.family import Family

DROPOUT_KEYS = (
    "attention_dropout",
    "attention_probs_dropout_prob",
    "hidden_dropout_prob",
    "classifier_dropout",
    "ffn_dropout",
)
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FEATURES = {"mixtral": " (mixture of experts)", "mistral": " (sliding-window attention)", "gpt2": " (GPT)"}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class Architecture:
    """A family with the values of one config.json. Do not change one: use `replace`."""

    def __init__(self, config: dict[str, Any], overrides: dict[str, Any] | None = None) -> None:
        self.model_type = name = str(config.get("model_type"))
        if name not in FAMILIES:
            raise UserError(
                f"The model type {name}{_FEATURES.get(name, '')} is not supported. Use {', '.join(FAMILIES)}."
            )
        self.family: Family = resolve_name(FAMILIES[name])
        self.hf = hf = self.family.defaults | _one_rope_spelling(config) | (overrides or {})
        _check(hf, self.family)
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
        self.attention_dropout: float = hf[self.family.attention_dropout_key]
        self.hidden_dropout: float = hf.get("hidden_dropout_prob", 0.0)
        self.ffn_dropout: float = hf.get("ffn_dropout", 0.0)
        self.classifier_dropout: float = self.hidden_dropout if (rate := hf.get("classifier_dropout")) is None else rate
        self.init_std: float = hf.get("initializer_range", 0.02)
        self.scaled_init: bool = hf.get("scaled_init", False)  # Megatron's smaller start for residual projections
        self.pad_id: int | None = None if hf.get("pad_token_id") is None else hf["pad_token_id"] % self.vocab_size
        self.token_types: int = hf["type_vocab_size"] if "type_vocab_size" in self.family.defaults else 0
        self.max_positions: int = hf["max_position_embeddings"]
        self.first_position = (self.pad_id or 0) + 1 if self.family.positions_after_padding else 0
        self.longest_input = self.max_positions - self.first_position
        self.rope_theta: float = hf.get("rope_theta", 0.0)
        self.rope_scaling: dict[str, Any] | None = hf.get("rope_scaling")
        names = {int(index): str(name) for index, name in (hf.get("id2label") or {}).items()}
        self.labels = tuple(names[index] for index in sorted(names))

    def replace(self, **keys: Any) -> "Architecture":
        return Architecture(self.hf | keys)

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


def _one_rope_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_theta` beside `rope_scaling`: the spelling that every version of `transformers` reads."""
    config = dict(config)
    new, old = config.pop("rope_parameters", None), config.pop("rope_scaling", None)
    rope = dict(old or new or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    return config if rope["rope_type"] == "default" else config | {"rope_scaling": rope}


def _check(hf: dict[str, Any], family: Family) -> None:
    for key in _SIZES:
        if type(hf[key]) is not int or hf[key] < 1:
            raise UserError(f"The model's {key} is {hf[key]!r}. Give a whole number, 1 or more.")
    for key in DROPOUT_KEYS:
        if (rate := hf.get(key)) is not None and not (type(rate) in (int, float) and 0 <= rate < 1):
            raise UserError(f"The model's {key} is {rate!r}. Give a number that is 0 or more and below 1.")
    heads = hf["num_attention_heads"]
    if heads % (hf.get("num_key_value_heads") or heads):
        raise UserError(f"The model's {hf['num_key_value_heads']} key/value heads must divide its {heads} heads.")
    if not hf.get("head_dim") and hf["hidden_size"] % heads:
        raise UserError(f"The model's hidden size {hf['hidden_size']} must be a multiple of its {heads} heads.")
    if "rope_theta" in family.defaults and (size := hf.get("head_dim") or hf["hidden_size"] // heads) % 2:
        raise UserError(f"The model's heads have the odd size {size}. Rotary positions need an even one.")

    rope = hf.get("rope_scaling") or {"rope_type": "default"}
    supported: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "hidden_act": (hf["hidden_act"], _ACTIVATIONS),
        "RoPE scaling": (rope["rope_type"], tuple(_ROPE_KEYS)),
        "partial_rotary_factor": (hf.get("partial_rotary_factor", 1), (1,)),
        "position_embedding_type": (hf.get("position_embedding_type", "absolute"), ("absolute",)),
        "is_decoder": (hf.get("is_decoder", False), (False,)),
        "quantization_config": (hf.get("quantization_config"), (None,)),
    }
    for name, (value, allowed) in supported.items():
        if value not in allowed:
            raise UserError(f"The model's {name} is {value}. loomtrain trains {', '.join(map(str, allowed))}.")
    if missing := [key for key in _ROPE_KEYS[rope["rope_type"]] if key not in rope]:
        raise UserError(f"The model's {rope['rope_type']} RoPE scaling lacks {', '.join(missing)}. Add it.")
