"""A checkpoint's LoRA adapter in PEFT's form."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from loomtrain import models
from loomtrain.checkpoint.hf.load import Pretrained, match_pretrained
from loomtrain.checkpoint.hf.shared_folder import Write
from loomtrain.checkpoint.hf.write import LazyTensor, json_bytes, model_config, write_file, write_safetensors
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.errors import UserError
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.models.lora import Lora
from loomtrain.utils import console
from loomtrain.utils.hub import model_file, read_json

_RENAMED = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}
# Of an Architecture. Any other difference from the base's changes what the model computes.
_FREE = ("hf", "notices", "labels", "tied", "init_std", "scaled_init", "pad_id", "max_positions", "longest_input")


def adapter_writes(
    checkpoint: Checkpoint, model: models.Model, lora: Lora, read: Callable[[str], Tensor]
) -> list[Write]:
    architecture, classifies = model.architecture, model.head_kind is Head.CLASSIFICATION
    family, plain = architecture.family, models.create(architecture, model.head_kind)

    def module_of(name: str) -> str:
        return architecture.hugging_face_names(name)[0].rpartition(".")[0]

    base = _base(checkpoint, plain)
    # A matrix that the base lacks was drawn from the run's seed, and `transformers` would draw another.
    new = [name for name, each in plain.named_parameters() if base and name not in base.found and each.ndim > 1]
    whole = list(family.classifier_modules) if classifies else list(map(module_of, new))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    targets = [module_of(name) for name in parameters if name.endswith(".lora_b")]
    tensors = {}
    for name, parameter in parameters.items():
        module, _, leaf = architecture.hugging_face_names(name)[0].rpartition(".")
        if module in targets:
            leaf = _RENAMED.get(leaf, f"base_layer.{leaf}")
        if parameter.requires_grad or module in whole:
            tensors[f"base_model.model.{module}.{leaf}"] = LazyTensor(parameter.shape, partial(read, name))

    problem = _difference(base.source, plain) if base else "its frozen weights are not those of a Hugging Face model"
    if problem:
        console.say(f"The adapter names no base model, as {problem}. Use the merged model.")
    task_type = "SEQ_CLS" if classifies else "CAUSAL_LM" if family.causal else None
    auto_class = {"parent_library": "transformers", "base_model_class": family.classes[model.head_kind]}
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": None if task_type else auto_class,
        "base_model_name_or_path": base.source if base and not problem else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "target_modules": targets,
        "modules_to_save": whole or None,
    }
    # Under the name config.json, it would make `transformers` look for a whole model here.
    config = model_config(plain, checkpoint.state["model"]["dtype"])
    return [
        partial(write_safetensors, "adapter_model.safetensors", tensors, "float32"),
        partial(write_file, "adapter_config.json", json_bytes(settings)),
        partial(write_file, "model_config.json", json_bytes(config)),
    ]


def _base(checkpoint: Checkpoint, plain: models.Model) -> Pretrained | None:
    """model.pretrained, if the frozen weights are known to be its own."""
    trains = checkpoint.state["trains"]
    if not (source := trains.get("model.pretrained")):
        return None
    try:
        base = match_pretrained(source, plain, keep_classifier=False)
    except UserError:  # it is gone, or is NxDT's
        return None
    if "exp_manager.resume_from_checkpoint" not in trains:
        return base
    adapted = models.create(plain.architecture, plain.head_kind, Lora(**checkpoint.state["model"]["lora"]))
    for name, stored in base.found.items():
        if not adapted.get_parameter(name).requires_grad:
            ours, theirs = checkpoint.weight(name), stored.read().float()
            if not (ours.equal(theirs) or ours.equal(theirs.bfloat16().float())):  # frozen weights have no fp32 copy
                return None
    return base


def _difference(source: str, plain: models.Model) -> str | None:
    """PEFT loads the base with its own config.json. This tells what that would get wrong in silence."""
    if not (path := model_file(source, "config.json")):
        return f"{source} has no config.json"
    ours, theirs = plain.architecture, Architecture(read_json(path), checked=False)
    values = vars(ours).items()
    if any(value != getattr(theirs, key) for key, value in values if key not in _FREE and "dropout" not in key):
        return f"the run changed the architecture of {source}"
    if plain.head_kind is not Head.CLASSIFICATION:
        return None
    unnamed = ours.labels == theirs.labels or all(
        name in (str(i), f"LABEL_{i}") for i, name in enumerate(theirs.labels)
    )
    if not unnamed or theirs.hf.get("problem_type") not in (None, "single_label_classification"):
        return f"{source} has other classes"
    if ours.causal and theirs.pad_id not in (None, ours.pad_id):
        return f"{source} has another padding token, which decides the position that is classified"
    return None
