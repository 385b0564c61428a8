"""A checkpoint's LoRA adapter in PEFT's form."""

from functools import partial
from typing import Any

from loomtrain import models
from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.interop.hf.adapter_base import find_base, name_for_peft, revision_for_peft
from loomtrain.interop.hf.load import Pretrained
from loomtrain.interop.hf.names import ReadParameter, hf_tensor_layout
from loomtrain.interop.hf.shared_folder import Write
from loomtrain.interop.hf.write import (
    LazyTensor,
    json_bytes,
    model_config,
    write_file,
    write_safetensors,
)
from loomtrain.models import Model
from loomtrain.models.linear import Linear
from loomtrain.models.lora import Lora, hf_module_name, trained_whole
from loomtrain.models.param_spec import Role
from loomtrain.specs.families.family import Head

_PREFIX = "base_model.model."  # of every tensor in PEFT's file


def adapter_writes(
    checkpoint: Checkpoint, model: Model, lora: Lora, read: ReadParameter, dtype: str
) -> list[Write]:
    """Return a write for each file of the adapter. `model` is the meta model, with its adapter."""
    without_adapter = models.create(model.architecture, model.head_kind)
    base = find_base(checkpoint, without_adapter)

    # Both are by the names in `transformers`.
    targets = _adapted_modules(model)
    saved_whole = [
        module for module in _modules_to_save(without_adapter, lora, base) if module not in targets
    ]

    base_name = name_for_peft(base, without_adapter, _saves_vocabulary(model, saved_whole))
    tensors = _tensors(model, read, targets, saved_whole)

    # PEFT passes over a name that the model lacks, in silence. With both namings, the adapter is
    # whole in `transformers` 4 and in 5.
    family = model.architecture.family
    tensors |= {family.name_in_memory(name): tensor for name, tensor in tensors.items()}
    saved_whole += [family.name_in_memory(module) for module in saved_whole]

    settings = _peft_config(model, lora, base_name, targets, saved_whole)
    settings["revision"] = revision_for_peft(base) if base_name else None
    # Under the name config.json, it would make `transformers` look for a whole model here.
    config = model_config(without_adapter, dtype)
    return [
        partial(write_safetensors, "adapter_model.safetensors", tensors, "float32"),
        partial(write_file, "adapter_config.json", json_bytes(settings)),
        partial(write_file, "model_config.json", json_bytes(config)),
    ]


def _adapted_modules(model: Model) -> list[str]:
    hf_names = [
        hf_module_name(model, name)
        for name, module in model.named_modules()
        if isinstance(module, Linear) and module.has_lora
    ]
    return list(dict.fromkeys(hf_names))  # a fused module is several of ours


def _modules_to_save(model: Model, lora: Lora, base: Pretrained | None) -> list[str]:
    """Return the modules whose weights PEFT cannot take from the base."""
    modules = trained_whole(model, lora)
    for name, aliases in model.aliases().items():
        if base is not None and _is_made_by_the_run(name, model, base):
            modules += [alias.rpartition(".")[0] for alias in aliases]
    return list(dict.fromkeys(hf_module_name(model, module) for module in modules))


def _is_made_by_the_run(name: str, model: Model, base: Pretrained) -> bool:
    """Whether a parameter began with values that `transformers` would draw anew."""
    stored = base.found.get(name)
    if stored is None:
        return model.spec_of(name).role is Role.MATRIX
    return stored.has_new_rows


def _saves_vocabulary(model: Model, saved_whole: list[str]) -> bool:
    """Whether the adapter has every module with a row for each token."""
    modules = ["embed.tokens"]
    if model.head_kind is Head.LM:
        modules.append("head.output")
    return all(hf_module_name(model, module) in saved_whole for module in modules)


def _tensors(
    model: Model, read: ReadParameter, targets: list[str], saved_whole: list[str]
) -> dict[str, LazyTensor]:
    """Return all that was trained or is saved whole, by PEFT's names."""
    tensors = {}
    for hf_name, hf_tensor in hf_tensor_layout(model, tied_copies=True).items():
        module, _, attribute = hf_name.rpartition(".")
        was_trained = any(model.get_parameter(part.name).requires_grad for part in hf_tensor.parts)
        if not was_trained and module not in saved_whole:
            continue
        if module in targets:  # PEFT wraps an adapted layer
            hf_name = f"{module}.base_layer.{attribute}"
        tensors[_PREFIX + hf_name] = LazyTensor(hf_tensor.shape, partial(hf_tensor.make, read))

    # The bias of a masked-LM head has two names, and PEFT reads it by the other one.
    family = model.architecture.family
    if family.lm_bias and family.module("head.output") in saved_whole:
        bias = LazyTensor((model.architecture.vocab_size,), partial(read, "head.output.bias"))
        tensors[f"{_PREFIX}{family.module('head.output')}.bias"] = bias
    return tensors


def _peft_config(
    model: Model, lora: Lora, base_name: str | None, targets: list[str], saved_whole: list[str]
) -> dict[str, Any]:
    """Return the content of adapter_config.json."""
    family = model.architecture.family
    task_type = _task_type(model)
    auto_mapping = None
    if task_type is None:
        class_name = family.class_name(model.head_kind)
        auto_mapping = {"parent_library": "transformers", "base_model_class": class_name}
    return {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": auto_mapping,
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "target_modules": targets,
        "fan_in_fan_out": family.transposed,
        "modules_to_save": _outermost(saved_whole) or None,
    }


def _task_type(model: Model) -> str | None:
    """Return PEFT's name for the task. It has none for a masked LM."""
    if model.head_kind is Head.CLASSIFICATION:
        return "SEQ_CLS"
    if model.head_kind is Head.TOKEN_CLASSIFICATION:
        return "TOKEN_CLS"
    return "CAUSAL_LM" if model.architecture.causal else None


def _outermost(modules: list[str]) -> list[str]:
    """Name `classifier` in place of the modules inside it.

    PEFT saves that module unasked, and cannot then save its parts too.
    """
    names = ["classifier" if module.startswith("classifier.") else module for module in modules]
    return list(dict.fromkeys(names))
