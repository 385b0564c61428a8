"""Running `predict` in the test's own process, and watching what it gives the model."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from helpers.hf_folders import edited
from loomtrain.commands import predict as command
from loomtrain.config.run_settings import RunSettings
from loomtrain.interop.hf.input_settings import INPUT_SETTINGS, input_settings


class Fed(NamedTuple):
    """One sequence as a model gets it, without its padding."""

    tokens: list[int]
    types: list[int]


def predicted(source, data, *overrides, **generation):
    """Return the rows of a file or a list, with their predictions."""
    data = str(data) if isinstance(data, Path) else data
    return command.predict(str(source), data, overrides, command.Generation(**generation))


def cells(rows, name):
    return [row.get(name) for row in rows]


def fed_to_model(source, data, *overrides, **generation):
    """Return each sequence that `predict` calls the model with."""
    fed = []

    def call(model, *args, **inputs):
        if model.base_model is not model:
            fed.extend(_sequences_in(inputs))
        return torch.nn.Module.__call__(model, *args, **inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "__call__", call)
        predicted(source, data, *overrides, **generation)
    return fed


def _sequences_in(inputs):
    tokens = inputs["input_ids"]
    types = inputs.get("token_type_ids", torch.zeros_like(tokens))
    mask = inputs.get("attention_mask")
    is_real = torch.ones_like(tokens).bool() if mask is None else mask.bool()
    for row in range(len(tokens)):
        yield Fed(tokens[row, is_real[row]].tolist(), types[row, is_real[row]].tolist())


def with_json(folder, name, **changes):
    """Change some keys in one of a model's files, and return its folder."""
    path = Path(folder, name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def exported(spec, base, name="export"):
    """Write the files that a run's exports carry, beside the weights of its base."""
    settings = json.dumps(input_settings(RunSettings.of(spec.config))).encode()
    files = spec.model_files() | {INPUT_SETTINGS: settings}
    folder = Path(name).absolute()
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    for path in ("config.json", "model.safetensors"):
        shutil.copy(Path(base, path), folder)
    return folder


def answering(base, logits, name="answering", **config):
    """Copy a BERT classifier or tagger, with a head that gives these logits for any text."""
    auto_class = transformers.AutoModelForSequenceClassification
    if "Token" in Path(base, "config.json").read_text():
        auto_class = transformers.AutoModelForTokenClassification
    if "id2label" not in config and len(logits) != 3:
        config["id2label"] = {index: f"LABEL_{index}" for index in range(len(logits))}
    model = auto_class.from_pretrained(base, ignore_mismatched_sizes=True, **config)
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor(logits))
    folder = Path(shutil.copytree(base, name)).absolute()
    model.save_pretrained(folder)
    return folder


def with_one_token_type(zoo):
    """Return a classifier with one token type, whose tokenizer gives a second text another."""
    width = transformers.AutoConfig.from_pretrained(zoo.folder("bert_classes")).hidden_size
    table = {"bert.embeddings.token_type_embeddings.weight": torch.zeros(1, width)}
    return edited(zoo, "bert_classes", table, type_vocab_size=1)
