"""The jobs whose work on a GPU is counted. All train in bf16 with fp32 AdamW, and clip."""

from dataclasses import dataclass, replace

LEARNING_RATE = 1e-4
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Case:
    title: str
    model: dict  # as in config.json
    ranks: int  # with more than one, weights, gradients and optimizer state are sharded
    length: int
    sequences: int  # in a micro-batch

    @property
    def layers(self) -> int:
        return self.model["num_hidden_layers"]

    def with_layers(self, layers: int) -> "Case":
        return replace(self, model=self.model | {"num_hidden_layers": layers})


_LLAMA3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_LLAMA_1B = _LLAMA3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
_LLAMA_8B = _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_QWEN3_EXPERTS = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 8192,
}
CASES = {
    "llama_1b": Case("Llama-3.2-1B", _LLAMA_1B, ranks=1, length=4096, sequences=2),
    "llama_8b": Case("Llama-3-8B", _LLAMA_8B, ranks=8, length=8192, sequences=1),
    "experts": Case("Qwen3-30B-A3B's shape", _QWEN3_EXPERTS, ranks=8, length=4096, sequences=1),
}
