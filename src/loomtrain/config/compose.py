"""A config file, its groups and the command line's overrides, merged into plain values."""

import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from loomtrain.config.parse import options, settings, to_plain
from loomtrain.config.schema import SIZE_KEYS, Config
from loomtrain.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"  # a wheel, or a clone

_ARCHITECTURE = "pretrained", "model_config", "make_vocab_size_divisible_by", *SIZE_KEYS
# A group named on the command line first clears these keys, so that nothing of the file's choice is left under it.
_GROUPS = {
    "model": [f"model.{name}" for name in _ARCHITECTURE],
    "parallel": ["distributed_strategy", "model.pipeline_cuts"],
    "data": ["data.train_dir", "data.val_dir", "data.val_fraction", "data.data_prefix"],
    "optim": ["model.optim"],
    "precision": ["precision"],
    "launcher": ["launcher.name"],
}
_SECTIONS = {"", *_GROUPS, *to_plain(Config())}
_TEXT_KEYS = {key for key, member, _ in settings() if str in options(member.type)}

OmegaConf.register_new_resolver("multiply", lambda a, b: a * b, replace=True)


def find(name: str) -> Path:
    """The file that a name under conf/, or a path with or without `.yaml`, stands for."""
    if path := exists(name):
        return path
    recipes = [recipe.stem for recipe in CONF.glob("*.yaml")]
    raise UserError(f"There is no config file or recipe named {name}. {suggest(Path(name).stem, recipes)}")


def exists(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111
    candidates = (path, f"{path}.yaml", CONF / name, CONF / f"{name}.yaml")
    return next((Path(each).absolute() for each in candidates if os.path.isfile(each)), None)  # noqa: PTH113


def compose(path: Path, overrides: Sequence[str], problems: dict[str, str]) -> dict[str, Any]:
    pairs = [(key.lstrip("+"), text) for key, _, text in (override.partition("=") for override in overrides)]
    own_groups = {key: text for key, text in pairs if key not in _SECTIONS and (path.parent / key).is_dir()}
    try:
        replaced = {key for key, text in pairs if key in _GROUPS and not text.startswith("{")}
        values = _read(path, [f"{key}={text}" for key, text in own_groups.items()], replaced)
        values.setdefault("name", path.stem)
        if isinstance(values.get("launcher"), str):  # as on the command line
            values["launcher"] = {"name": values["launcher"]}
        for key, text in sorted(pairs, key=lambda pair: pair[0] not in _GROUPS):
            try:
                if key not in own_groups:
                    _override(values, key, text, path.parent)
            except UserError as error:
                problems[key] = str(error)
        return _resolve(values)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as a config. Correct this:\n{str(error).strip()}") from error


def put(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    if isinstance(value, dict) and value and isinstance(values.get(name), dict):
        for inner, item in value.items():
            put(values[name], str(inner), item)
    else:
        values[name] = value


def take(values: Any, key: str, default: Any = None) -> Any:
    *sections, name = key.split(".")
    for section in sections:
        values = values.get(section) if isinstance(values, dict) else None
    return values.pop(name, default) if isinstance(values, dict) else default


def _read(path: Path, overrides: Sequence[str] = (), without: Container[str] = ()) -> dict[str, Any]:
    """`without` names groups to leave out of the file's defaults list."""
    loaded = OmegaConf.load(path)
    if not isinstance(loaded, DictConfig) or not loaded:
        raise UserError(f"{path} holds no settings. Write keys such as `trainer:` and `data:` in it.")
    if "defaults" in loaded:
        entries = [entry for entry in loaded.defaults or () if isinstance(entry, DictConfig)]
        overrides = [*overrides, *(f"~{group!s}" for entry in entries for group in entry if group in without)]
        with initialize_config_dir(str(path.parent), version_base="1.3"):
            loaded = hydra_compose(path.name, [f"hydra.searchpath=['file://{CONF}']", *overrides])
    return cast(dict[str, Any], OmegaConf.to_container(loaded))


def _override(values: dict[str, Any], key: str, text: str, folder: Path) -> None:
    if key.startswith("~"):
        take(values, key[1:])
    elif not text:
        raise UserError(f"{key} has no value. Write {key}=VALUE, or {key}=null.")
    elif key in _GROUPS and not text.startswith("{"):
        choices = {file.stem: file for root in (CONF, folder) for file in (root / key).glob("*.yaml")}
        if text not in choices:
            raise UserError(f"{key}={text} is not in the group {key}. {suggest(text, choices, key + '=')}")
        for cleared in _GROUPS[key]:
            take(values, cleared)
        chosen = _read(choices[text])
        for name, value in (chosen if "@package _global_" in choices[text].read_text() else {key: chosen}).items():
            put(values, name, value)
    else:
        put(values, key, _value(key, text))


def _value(key: str, text: str) -> Any:
    if key in _TEXT_KEYS and text != "null" and (text[0] not in "'\"{[" or key == "data.chat_template"):
        return text  # as typed: a path may hold `=`, commas and spaces, and a column may be named 007
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be read as a value. Quote it: \"{key}='{text}'\".") from error
    if override.is_sweep_override():
        raise UserError(f"{key}={text} has several values. Give one, or write a list as [{text}].")
    return override.value()


def _resolve(values: dict[str, Any]) -> dict[str, Any]:
    """Resolve `${...}`, which may refer to a key left at its default, and return the given keys alone."""
    full = to_plain(Config())
    for name, value in values.items():
        put(full, str(name), value)

    def given(resolved: Any, original: Any) -> Any:
        if isinstance(original, dict) and isinstance(resolved, dict):
            return {name: given(resolved.get(name, item), item) for name, item in original.items()}
        return resolved

    return given(OmegaConf.to_container(OmegaConf.create(full), resolve=True, throw_on_missing=True), values)
