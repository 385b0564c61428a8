"""The model that a config describes, before any data has had a say."""

import os
from pathlib import Path
from typing import Any

from loomtrain.config.schema import SIZE_KEYS, Config, Model
from loomtrain.config.values import value_of
from loomtrain.errors import UserError
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.targets import register_users_family
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.utils.arithmetic import round_up
from loomtrain.utils.hub import ModelSource, model_file, model_source, read_json, refuse_adapter


def architecture_of(config: Config, tokenizer_size: int | None = None) -> Architecture:
    """Return the model's config.json with the config's changes to it.

    For a model on the Hub, the first call downloads that one file into the cache. The user's own
    family, if the config names one, is imported and registered.
    """
    model = config.model
    config_json = _read_config_json(config)
    register_users_family(config)
    original = Architecture(config_json)

    changes = _given_sizes(config)
    multiple = model.make_vocab_size_divisible_by
    if multiple and tokenizer_size and not is_hugging_face(model.pretrained):
        changes.setdefault("vocab_size", round_up(tokenizer_size, multiple))
    if _head_size_follows_width(original):
        width = model.hidden_size or original.hidden_size
        heads = model.num_attention_heads or original.heads
        changes.setdefault("head_dim", width // heads)

    _refuse_moe_without_experts(model, original)
    if model.moe.router_aux_loss_coef is not None:
        # NxDT's balance loss is that of `transformers` divided by top_k.
        top_k = model.moe.top_k or original.experts_per_token
        changes["router_aux_loss_coef"] = model.moe.router_aux_loss_coef / top_k
    if model.dropout is not None:
        for key in original.dropout_keys(task_spec_of(config).head):
            changes[key] = model.dropout
    return Architecture(config_json, changes)


def is_hugging_face(source: str | None) -> bool:
    """Return whether `model.pretrained` names a model with its own config.json.

    An NxDT checkpoint has weights alone, and needs `model.model_config` beside it.
    """
    if not source:
        return False
    # Unlike Path's methods, these functions do not raise on a name that is too long or a folder
    # that may not be entered. That is reported with the config's other problems.
    if not os.path.isdir(source):  # noqa: PTH112
        return True
    return os.path.exists(Path(source, "config.json"))  # noqa: PTH110


def _given_sizes(config: Config) -> dict[str, Any]:
    """Return the settings that replace a value of config.json, by that file's keys."""
    sizes = {}
    for setting, hf_key in SIZE_KEYS.items():
        size = value_of(config, f"model.{setting}")
        if size is not None:
            sizes[hf_key] = size
    return sizes


def _head_size_follows_width(original: Architecture) -> bool:
    """Return whether the file's `head_dim` only spells out the width divided by the heads."""
    if not original.hf.get("head_dim") or original.family.defaults.get("head_dim"):
        return False
    return original.head_size * original.heads == original.hidden_size


def _refuse_moe_without_experts(model: Model, original: Architecture) -> None:
    moe_is_set = any(value is not None for value in vars(model.moe).values())
    if moe_is_set and not original.experts:
        raise UserError(
            f"model.moe is set, but a {original.model_type} model has no experts. Name one that "
            "has, such as model=mixtral_8x7b, or add model.moe=null."
        )


def _read_config_json(config: Config) -> dict[str, Any]:
    model = config.model
    if model.pretrained:
        if is_hugging_face(model.pretrained):
            return _read_pretrained_config(model_source(model.pretrained, config.commits))
        _refuse_training_output(Path(model.pretrained))
        if model.model_config is None:
            return _read_pretrained_config(model_source(model.pretrained, config.commits))

    if model.model_config is None:
        raise UserError(
            "No model is named. Set model.pretrained or model.model_config, or pick one: "
            "model=tiny_llama."
        )
    if isinstance(model.model_config, dict):
        return model.model_config
    path = Path(model.model_config)
    if not path.exists():
        raise UserError(f"model.model_config={path} does not exist. Name a model's config.json.")
    if path.is_dir():
        return read_json(path / "config.json")
    return read_json(path)


def _read_pretrained_config(source: ModelSource) -> dict[str, Any]:
    if isinstance(source, Path) and not source.is_dir():
        raise UserError(
            f"model.pretrained={source} is not a folder. Name a model's folder or Hub name."
        )
    path = model_file(source, "config.json")
    if path is None:
        refuse_adapter(source)
        raise UserError(
            f"model.pretrained={source} has no config.json. Name one with model.model_config."
        )
    return read_json(path)


def _refuse_training_output(folder: Path) -> None:
    """Say what to name instead of a run's directory or its checkpoints."""
    if (folder / "model/config.json").exists():
        raise UserError(
            f"model.pretrained={folder} is a run's directory. "
            f"Use model.pretrained={folder / 'model'}"
        )
    if locate(folder) in (Kind.RUN, Kind.CHECKPOINT, Kind.CHECKPOINTS):
        raise UserError(
            f"model.pretrained={folder} holds checkpoints, not a model. "
            f"Run `loomtrain export {folder} OUT`, and use model.pretrained=OUT."
        )
