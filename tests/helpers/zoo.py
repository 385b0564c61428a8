"""Tiny `transformers` models, data for them, and a config that joins the two."""

import json
from functools import cache

import numpy as np
import torch
import transformers
import yaml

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
_NAMES = {"id2label": dict(enumerate(CLASSES)), "label2id": {name: index for index, name in enumerate(CLASSES)}}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "llama_tied": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True, "pad_token_id": 40}),
    "llama_biased": ("LlamaForCausalLM", _SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "llama_linear": ("LlamaForCausalLM", _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("LlamaForCausalLM", _LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}}),
    "llama_classes": ("LlamaForSequenceClassification", _LLAMA | _NAMES),
    "bert_classes": ("BertForSequenceClassification", _NO_DROPOUT | _NAMES),
    "bert_masked": ("BertForMaskedLM", _NO_DROPOUT),
    "bert_masked_untied": ("BertForMaskedLM", _NO_DROPOUT | {"tie_word_embeddings": False}),
    "roberta_classes": ("RobertaForSequenceClassification", _NO_DROPOUT | _NAMES),
    "roberta_masked": ("RobertaForMaskedLM", _NO_DROPOUT),
    "xlmr_masked": ("XLMRobertaForMaskedLM", _NO_DROPOUT),
}


def task_of(name):
    return "classification" if "classes" in name else "masked_lm" if "masked" in name else "causal_lm"


def load(name, folder):
    """With `transformers`, which must find every weight and no other."""
    model, report = getattr(transformers, MODELS[name][0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.float().eval()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Zoo:
    def __init__(self, root):
        self.root = root
        self.folder, self.config = cache(self._folder), cache(self._config)

    def _folder(self, name):
        kind, settings = MODELS[name]
        torch.manual_seed(0)
        model = getattr(transformers, kind)(getattr(transformers, kind).config_class(**settings))
        with torch.no_grad():  # zero biases and unit norms would hide mistakes
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(self.root / name)
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(
            self.root / name
        )
        return self.root / name

    def rows(self, name, count=ROWS, seed=0):
        """Ragged, with uneven numbers of targets; every fifth causal row has none."""
        random, rows = np.random.default_rng(seed), []
        for index in range(count):
            tokens = random.integers(5, VOCABULARY, random.integers(3, LENGTH + 1))
            row = {"input_ids": tokens.tolist()}
            if task_of(name) == "causal_lm":
                row["labels"] = np.where(random.random(len(tokens)) < (index % 5) / 4, tokens, -100).tolist()
            elif "bert" in name:
                row["token_type_ids"] = (np.arange(len(tokens)) > 4).astype(int).tolist()
            if task_of(name) == "classification":
                row["label"] = CLASSES[random.integers(3)]
            rows.append(row)
        return rows

    def _config(self, name):
        """A flat file outside the repository, as a user would write it."""
        settings = {
            "task": task_of(name),
            "trainer": {"accelerator": "cpu", "max_steps": 5, "gradient_clip_val": 1.0},
            "exp_manager": {"create_tensorboard_logger": False},
            "data": {
                "train_dir": str(write_rows(self.root / f"{name}.train.jsonl", self.rows(name))),
                "val_dir": str(write_rows(self.root / f"{name}.val.jsonl", self.rows(name, 13, seed=1))),
                "seq_length": LENGTH,
                "global_batch_size": 12,
                "micro_batch_size": 2,
                "shuffle": False,
            },
            "model": {"pretrained": str(self.folder(name)), "optim": {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-5}},
            "precision": {"type": "fp32"},
            "compile": {"enabled": False},
        }
        path = self.root / f"{name}.yaml"
        path.write_text(yaml.safe_dump(settings))
        return path

    def from_seed(self, name):
        """Overrides that draw the weights."""
        folder = self.folder(name)
        return "model.pretrained=null", f"model.model_config={folder}/config.json", f"data.tokenizer.type={folder}"
