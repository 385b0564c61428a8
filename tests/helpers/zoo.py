"""Tiny `transformers` models, data for them, and a config that joins the two."""

import copy
import json
from functools import cache

import numpy as np
import torch
import transformers
import yaml

from loomtrain.specs.families import FAMILIES
from loomtrain.specs.families.family import Head

VOCABULARY = 67  # which no tensor-parallel size divides
LENGTH = 19
ROWS = 29  # so an epoch ends in a short batch
CLASSES = ["calm", "angry", "glad"]
WORDS = [f"w{number}" for number in range(VOCABULARY - 5)]

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}
_LLAMA = _SIZES | {"num_key_value_heads": 2}
_NO_DROPOUT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_NAMES = {
    "id2label": dict(enumerate(CLASSES)),
    "label2id": {name: index for index, name in enumerate(CLASSES)},
}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "llama_tied": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True, "pad_token_id": 40}),
    "llama_biased": (
        "LlamaForCausalLM",
        _SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    ),
    "llama_linear": (
        "LlamaForCausalLM",
        _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "llama3": (
        "LlamaForCausalLM",
        _LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}},
    ),
    "llama_classes": ("LlamaForSequenceClassification", _LLAMA | _NAMES),
    "bert_classes": ("BertForSequenceClassification", _NO_DROPOUT | _NAMES),
    "bert_masked": ("BertForMaskedLM", _NO_DROPOUT),
    "bert_masked_untied": ("BertForMaskedLM", _NO_DROPOUT | {"tie_word_embeddings": False}),
    "roberta_classes": ("RobertaForSequenceClassification", _NO_DROPOUT | _NAMES),
    "roberta_masked": ("RobertaForMaskedLM", _NO_DROPOUT),
    "xlmr_masked": ("XLMRobertaForMaskedLM", _NO_DROPOUT),
}

# One model of each family, with all of its features switched on. Two ranks divide neither its heads
# nor its MLP.
_ODD = _SIZES | {
    "hidden_size": 48,
    "intermediate_size": 41,
    "num_attention_heads": 3,
    "pad_token_id": 0,
}
_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 12}
_BIASED = _GROUPED | {"attention_bias": True}
_WINDOW = {"sliding_window": 5}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN = _WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [1.5, 3.0, 5.0],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FAMILY_SETTINGS = {
    "llama": {
        **_BIASED,
        "mlp_bias": True,
        "rope_scaling": _YARN | {"beta_fast": 2, "mscale": 2, "mscale_all_dim": 1},
    },
    "mistral": _GROUPED | _WINDOW,
    "ministral": _GROUPED | _MIXED,
    "qwen2": {
        **_GROUPED,
        **_QWEN,
        "rope_scaling": _YARN | {"truncate": False, "beta_fast": 1.5, "beta_slow": 0.1},
    },
    "qwen3": _BIASED | _QWEN | {"tie_word_embeddings": True},
    "gemma3_text": {
        **_BIASED,
        **_WINDOW,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 7,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "phi3": {
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        **_WINDOW,
        "original_max_position_embeddings": 12,
        "partial_rotary_factor": 0.75,
        "rope_scaling": _LONGROPE,
    },
    "olmo2": _BIASED,
    "olmo3": _GROUPED | _WINDOW | {"rope_scaling": _YARN, "rope_theta": 100.0},
    "granite": {
        **_BIASED,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "smollm3": _BIASED | _WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "gpt2": {"n_inner": 41, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "mixtral": _GROUPED | _WINDOW | _EXPERTS,
    "qwen3_moe": _BIASED | _QWEN | _EXPERTS | {"moe_intermediate_size": 13, "mlp_only_layers": [1]},
    "olmoe": _EXPERTS | {"num_attention_heads": 6, "num_key_value_heads": 3},
    "distilbert": {"hidden_dim": 41},
    "modernbert": {
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        "norm_bias": True,
        "attention_bias": True,
        "mlp_bias": True,
        "local_rope_theta": 50.0,
    },
}


def _name_of(family, head):
    """Return a name such as `qwen2+lm`, `bert+masked`, `gpt2+classes` or `gpt2+tags`."""
    suffixes = {
        Head.LM: "lm" if family.causal else "masked",
        Head.CLASSIFICATION: "classes",
        Head.TOKEN_CLASSIFICATION: "tags",
    }
    return f"{family.model_type}+{suffixes[head]}"


def _settings_of(family, head):
    settings = dict(_ODD)
    if "intermediate_size" not in family.defaults:
        del settings["intermediate_size"]
    settings |= FAMILY_SETTINGS.get(family.model_type, {})
    settings |= {"bos_token_id": 2, "eos_token_id": 3}
    settings |= {key: 0.0 for key in family.defaults if "drop" in key}
    if head is not Head.LM:
        settings |= _NAMES
    if head is Head.TOKEN_CLASSIFICATION and family.causal:
        settings["classifier_dropout"] = 0.0
    return settings


# As in MODELS, each has the name of its class in `transformers`, and the settings of its config.
BY_FAMILY = {
    _name_of(family, head): (family.class_name(head), _settings_of(family, head))
    for family in FAMILIES.values()
    for head in family.heads
}
# In bf16 its widths suit CUDA's grouped product. Every token goes to all experts, so rounding
# cannot send one elsewhere.
_ALIGNED_EXPERTS = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 4}
_ALL = MODELS | BY_FAMILY | {"mixtral_aligned": ("MixtralForCausalLM", _ALIGNED_EXPERTS)}


def task_of(name):
    if "+tags" in name:
        return "token_classification"
    if "classes" in name:
        return "classification"
    if "masked" in name:
        return "masked_lm"
    return "causal_lm"


def load(name, folder):
    """Load a model with `transformers`, which must find every weight and no other."""
    class_name, _ = _ALL[name]
    model, report = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model.float().eval()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _random_row(name, index, random):
    task = task_of(name)
    tokens = random.integers(5, VOCABULARY, random.integers(3, LENGTH + 1))
    row = {"input_ids": tokens.tolist()}
    if task != "causal_lm" and name.startswith(("bert", "roberta")):
        is_second_text = np.arange(len(tokens)) > 4
        row["token_type_ids"] = is_second_text.astype(int).tolist()

    if task == "causal_lm":
        is_target = random.random(len(tokens)) < (index % 5) / 4
        row["labels"] = np.where(is_target, tokens, -100).tolist()
    elif task == "classification":
        row["label"] = CLASSES[random.integers(3)]
    elif task == "token_classification":
        is_target = random.random(len(tokens)) < 0.7
        row["labels"] = np.where(is_target, tokens % 3, -100).tolist()
    return row


class Zoo:
    """Makes each model's folder and config on first use. The `zoo` fixture is one of these."""

    def __init__(self, root):
        self.root = root
        self.folder = cache(self._folder)
        self.config = cache(self._config)

    def _folder(self, name):
        """Save a model with random weights, and a tokenizer."""
        class_name, settings = copy.deepcopy(_ALL[name])
        model_class = getattr(transformers, class_name)
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings))
        with torch.no_grad():  # zero biases and unit norms would hide mistakes
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)

        folder = self.root / name
        model.save_pretrained(folder)
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        transformers.BertTokenizer(vocabulary).save_pretrained(folder)
        return folder

    def rows(self, name, count=ROWS, seed=0):
        """Return ragged rows with uneven numbers of targets. Every fifth causal row has none."""
        random = np.random.default_rng(seed)
        return [_random_row(name, index, random) for index in range(count)]

    def _config(self, name):
        """Write a flat file outside the repository, as a user would."""
        train_file = write_rows(self.root / f"{name}.train.jsonl", self.rows(name))
        validation_file = write_rows(self.root / f"{name}.val.jsonl", self.rows(name, 13, seed=1))
        settings = {
            "task": task_of(name),
            "trainer": {"accelerator": "cpu", "max_steps": 5, "gradient_clip_val": 1.0},
            "exp_manager": {"create_tensorboard_logger": False},
            "data": {
                "train_dir": str(train_file),
                "val_dir": str(validation_file),
                "seq_length": LENGTH,
                "global_batch_size": 12,
                "micro_batch_size": 2,
                "shuffle": False,
            },
            "model": {
                "pretrained": str(self.folder(name)),
                "optim": {
                    "lr": 1e-3,
                    "weight_decay": 0.1,
                    "eps": 1e-5,
                    "sched": {"name": "constant"},
                },
            },
            "precision": {"type": "fp32"},
            "compile": {"enabled": False},
        }
        path = self.root / f"{name}.yaml"
        path.write_text(yaml.safe_dump(settings))
        return path

    def from_seed(self, name):
        """Return the overrides with which a run draws its weights and does not load them."""
        folder = self.folder(name)
        return (
            "model.pretrained=null",
            f"model.model_config={folder}/config.json",
            f"data.tokenizer.type={folder}",
        )
