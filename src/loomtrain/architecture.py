"""A model's shape, read from the keys of a Hugging Face config.json."""

from dataclasses import dataclass, field
from typing import Any

from loomtrain.errors import UserError

# What `transformers` assumes where a config.json is silent.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "rope_theta": 10000.0,
}
_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-12,
    "tie_word_embeddings": True,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "type_vocab_size": 2,
    "pad_token_id": 0,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "bert": _BERT,
    "roberta": _BERT | {"vocab_size": 50265, "pad_token_id": 1},
    "xlm-roberta": _BERT | {"pad_token_id": 1},
}
DROPOUT_KEYS = (
    "attention_dropout",
    "attention_probs_dropout_prob",
    "hidden_dropout_prob",
    "classifier_dropout",
    "ffn_dropout",
)
ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FEATURES = {"mixtral": " (mixture of experts)", "mistral": " (sliding-window attention)", "gpt2": " (GPT)"}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    ffn_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    norm_eps: float
    max_positions: int
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    attention_dropout: float
    hidden_dropout: float
    ffn_dropout: float
    classifier_dropout: float
    init_std: float
    scaled_init: bool  # projections back into the residual stream start smaller, as in Megatron
    pad_id: int | None
    token_types: int
    rope_theta: float
    rope_scaling: dict[str, Any] | None
    labels: tuple[str, ...]
    hf: dict[str, Any] = field(repr=False)  # the config.json that describes it

    @property
    def causal(self) -> bool:
        return self.family == "llama"

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from just after its padding id."""
        return (self.pad_id or 0) + 1 if "roberta" in self.family else 0

    @property
    def longest_input(self) -> int:
        return self.max_positions - self.first_position

    @property
    def block_size(self) -> int:
        """The weights in one block's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.hidden_size * (attention + (3 if self.causal else 2) * self.ffn_size)

    def with_labels(self, labels: tuple[str, ...]) -> "Architecture":
        names = {
            "id2label": {str(i): n for i, n in enumerate(labels)},
            "label2id": {n: i for i, n in enumerate(labels)},
        }
        return from_hugging_face(self.hf | names)


def from_hugging_face(config: dict[str, Any], overrides: dict[str, Any] | None = None) -> Architecture:
    family = config.get("model_type")
    if family not in DEFAULTS:
        raise UserError(
            f"The model's type is {family}{_FEATURES.get(str(family), '')}, which loomtrain cannot train. Use "
            f"{', '.join(DEFAULTS)}."
        )
    hf = DEFAULTS[family] | _one_rope_spelling(config) | (overrides or {})
    _check(hf)
    heads, hidden_dropout = hf["num_attention_heads"], hf.get("hidden_dropout_prob", 0.0)
    names = {int(index): str(name) for index, name in (hf.get("id2label") or {}).items()}
    pad_id = hf.get("pad_token_id")
    return Architecture(
        family=family,
        vocab_size=hf["vocab_size"],
        hidden_size=hf["hidden_size"],
        ffn_size=hf["intermediate_size"],
        layers=hf["num_hidden_layers"],
        heads=heads,
        kv_heads=hf.get("num_key_value_heads") or heads,
        head_size=hf.get("head_dim") or hf["hidden_size"] // heads,
        activation=hf["hidden_act"],
        norm_eps=hf["rms_norm_eps" if family == "llama" else "layer_norm_eps"],
        max_positions=hf["max_position_embeddings"],
        tied=hf["tie_word_embeddings"],
        attention_bias=hf.get("attention_bias", False),
        mlp_bias=hf.get("mlp_bias", False),
        attention_dropout=hf["attention_dropout" if family == "llama" else "attention_probs_dropout_prob"],
        hidden_dropout=hidden_dropout,
        classifier_dropout=hidden_dropout if hf.get("classifier_dropout") is None else hf["classifier_dropout"],
        ffn_dropout=hf.get("ffn_dropout", 0.0),
        scaled_init=hf.get("scaled_init", False),
        init_std=hf.get("initializer_range", 0.02),
        pad_id=None if pad_id is None else pad_id % hf["vocab_size"],
        token_types=hf.get("type_vocab_size", 0),
        rope_theta=hf.get("rope_theta", 0.0),
        rope_scaling=hf.get("rope_scaling"),
        labels=tuple(names[index] for index in sorted(names)),
        hf=hf,
    )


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


def _check(hf: dict[str, Any]) -> None:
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
    if hf["model_type"] == "llama" and (size := hf.get("head_dim") or hf["hidden_size"] // heads) % 2:
        raise UserError(f"The model's heads have the odd size {size}. Rotary positions need an even one.")

    rope = hf.get("rope_scaling") or {"rope_type": "default"}
    supported: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "hidden_act": (hf["hidden_act"], ACTIVATIONS),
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
