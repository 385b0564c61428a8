"""A checkpoint to a Hugging Face folder, and its LoRA adapter to PEFT's form."""

from functools import partial
from pathlib import Path

from torch import Tensor

from loomtrain import models
from loomtrain.checkpoint.hf.shared_folder import Write, write_together
from loomtrain.checkpoint.hf.write import (
    SHARD_BYTES,
    LazyTensor,
    json_bytes,
    model_writes,
    write_file,
    write_safetensors,
)
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.collectives.group import ALONE, Group
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.models.lora import Lora
from loomtrain.utils.files import atomic_folder


def export(
    checkpoint: Checkpoint, out: Path, dtype: str | None = None, shard_bytes: int = SHARD_BYTES, group: Group = ALONE
) -> None:
    """With any adapter merged in. `dtype` defaults to the one that the run computed in. All of `group` call this."""
    write_together(out, partial(_writes, checkpoint, dtype, shard_bytes), group)


def _writes(checkpoint: Checkpoint, dtype: str | None, shard_bytes: int) -> list[Write]:
    lora, adapted = _lora(checkpoint), _model(checkpoint, _lora(checkpoint))
    read = partial(_read, checkpoint, _stored_names(adapted))

    def merged(name: str) -> Tensor:
        module, _, leaf = name.rpartition(".")
        if lora and leaf == "weight" and checkpoint.has_weight(f"{module}.lora_b"):
            return read(name).addmm_(read(f"{module}.lora_b"), read(f"{module}.lora_a"), alpha=lora.alpha / lora.rank)
        return read(name)

    def others(folder: Path) -> None:
        for name, content in checkpoint.model_files().items():
            write_file(name, content, folder)

    dtype = dtype or checkpoint.state["model"]["dtype"]
    return [*model_writes(_model(checkpoint, None), merged, dtype, shard_bytes), others]


def export_adapter(checkpoint: Checkpoint, out: Path) -> None:
    """If it has one."""
    if not (lora := _lora(checkpoint)):
        return
    model = _model(checkpoint, lora)
    stored, tensors, targets = _stored_names(model), {}, []
    read = partial(_read, checkpoint, stored)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module, _, leaf = model.architecture.hugging_face_names(name)[0].rpartition(".")
        if leaf == "lora_b":
            targets.append(module)
        if f"{name.rpartition('.')[0]}.lora_b" in stored:
            leaf = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}.get(leaf, f"base_layer.{leaf}")
        if parameter.requires_grad:
            tensors[f"base_model.model.{module}.{leaf}"] = LazyTensor(parameter.shape, partial(read, name))
    family, classifies = model.architecture.family, model.head_kind is Head.CLASSIFICATION
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if classifies else "CAUSAL_LM" if family.causal else None,
        "base_model_name_or_path": checkpoint.state["trains"].get("model.pretrained"),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "target_modules": targets,
        "modules_to_save": family.classifier_modules if classifies else None,
    }
    with atomic_folder(out) as folder:
        write_safetensors("adapter_model.safetensors", tensors, "float32", folder)
        write_file("adapter_config.json", json_bytes(settings), folder)


def _lora(checkpoint: Checkpoint) -> Lora | None:
    settings = checkpoint.state["model"].get("lora")
    return Lora(**settings) if settings else None


def _model(checkpoint: Checkpoint, lora: Lora | None) -> models.Model:
    return models.create(Architecture(checkpoint.state["model"]["config"]), checkpoint.head, lora)


def _stored_names(model: models.Model) -> dict[str, str]:
    return {name: first for first, names in model.aliases().items() for name in names}


def _read(checkpoint: Checkpoint, stored: dict[str, str], name: str) -> Tensor:
    return checkpoint.weight(stored[name])
