"""A config file, its groups and the command line's overrides, merged into plain values."""

import copy
import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException

from loomtrain.config import defaults_list, nested, yaml_file
from loomtrain.config.advice import fix_for_key
from loomtrain.config.interpolation import literal, protected, referenced_keys, resolve
from loomtrain.config.nested import Values
from loomtrain.config.request import Override
from loomtrain.config.schema import SIZE_KEYS, Config
from loomtrain.config.secrets import texts_from_environment
from loomtrain.config.settings import SECTION_KEYS, SETTINGS
from loomtrain.config.values import to_plain
from loomtrain.config.yaml_file import YamlFile
from loomtrain.errors import UserError, suggest


def _conf_folder() -> Path:
    """Find conf/, which a wheel has inside the package, and a clone beside src/."""
    package = Path(__file__).parents[1]
    if (package / "conf").is_dir():
        return package / "conf"
    return package.parents[1] / "conf"


CONF = _conf_folder()

_ARCHITECTURE_NAMES = (
    "pretrained",
    "model_config",
    "family",
    "moe",
    "make_vocab_size_divisible_by",
    *SIZE_KEYS,
)
# The built-in groups. One that is chosen on the command line first clears these keys, so that
# nothing of the file's choice is left under it.
_CLEARED_BY_GROUP = {
    "model": [f"model.{name}" for name in _ARCHITECTURE_NAMES],
    "parallel": ["distributed_strategy", "model.pipeline_cuts"],
    "data": ["data.train_dir", "data.val_dir", "data.val_fraction", "data.data_prefix"],
    "optim": ["model.optim"],
    "precision": ["precision"],
    "launcher": ["launcher.name"],
}
# What a user means who gives a path or a Hub name as the group's choice.
_SOURCE_KEY_BY_GROUP = {"model": "model.pretrained", "data": "data.train_dir"}
_KEY_IN_A_LIST = re.compile(r"(?P<list>.+?)\.(?P<place>[0-9]{1,9})(?P<within>(\..+)?)")
_RESERVED_NAMES = {"", *_CLEARED_BY_GROUP, *to_plain(Config())}  # no group of the user's has these


@dataclass(frozen=True)
class Composed:
    values: Values  # of the keys that are written, with every `${...}` resolved
    in_own_file: set[str]  # the settings that the user's file has itself; a recipe has none
    problems: dict[str, str]  # of overrides, by their keys
    referenced: set[str]  # the keys that some `${...}` refers to
    from_environment: dict[str, str]  # see `Origin`


def exists(name: str) -> Path | None:
    """Return the file that a path or a recipe's name stands for, with or without its suffix."""
    # Unlike Path's methods, these functions do not raise on a name that is too long.
    for stem in (os.path.expanduser(name), CONF / name):  # noqa: PTH111
        for suffix in ("", *yaml_file.SUFFIXES):
            if os.path.isfile(f"{stem}{suffix}"):  # noqa: PTH113
                return Path(f"{stem}{suffix}").absolute()
    return None


def find(name: str) -> Path:
    """Return the file that a path or a recipe's name stands for, or say what to name instead."""
    path = exists(name)
    if path is not None:
        return path
    if os.path.isdir(name):  # noqa: PTH112
        inside = exists(f"{name}/config")
        if inside is None:
            raise UserError(f"{name} is a folder. Name a YAML file.")
        raise UserError(f"{name} is a folder. Name a YAML file, such as {inside}")
    recipes = [recipe.stem for recipe in CONF.glob("*.yaml")]
    raise UserError(
        f"There is no config file or recipe named {name}. {suggest(Path(name).stem, recipes)}"
    )


def compose(
    path: Path,
    overrides: Sequence[Override],
    content: Values | None = None,
    built_in: Sequence[Path] = (CONF,),
) -> Composed:
    """Merge a file with its groups and the overrides.

    `content` is a script's mapping, which is read as if it were the file at `path`. `built_in`
    lists the folders of recipes and groups, of which the first that has a file wins.
    """
    own_folder = path.parent
    folders = list(built_in) if own_folder == CONF else [own_folder, *built_in]
    if content is None:
        path = next(folder / path.name for folder in folders if (folder / path.name).is_file())
        file = _read_settings(path)
    else:
        file = YamlFile(path, protected(content), package=None)

    # Hydra applies the choices among the user's own groups. All other overrides are applied here.
    own_choices = [override for override in overrides if _is_own_group(override, own_folder)]
    others = [override for override in overrides if not _is_own_group(override, own_folder)]
    replaced_groups = {override.key for override in others if _replaces_a_group(override)}
    in_own_file = set()
    if own_folder != CONF:
        in_own_file = {key for key in SETTINGS if nested.has(file.values, key)}
    values = _with_its_groups(file, folders, own_choices, replaced_groups)

    values.setdefault("name", literal(path.stem))
    if isinstance(values.get("launcher"), str):  # as on the command line
        values["launcher"] = {"name": values["launcher"]}
    problems = _apply_overrides(values, others, folders)

    try:
        resolved = _resolve_written(values)
    except (OmegaConfBaseException, UserError, RecursionError) as error:
        raise yaml_file.unreadable(path, _explained(error)) from error
    return Composed(
        values=resolved,
        in_own_file=in_own_file,
        problems=problems,
        referenced=referenced_keys(values),
        from_environment=texts_from_environment(values, resolved),
    )


def _is_own_group(override: Override, folder: Path) -> bool:
    if override.removes or override.key in _RESERVED_NAMES:
        return False
    group_folder = folder / override.key
    return os.path.isdir(group_folder) and bool(yaml_file.files_in(group_folder))  # noqa: PTH112


def _names_built_in_group(override: Override) -> bool:
    return override.key in _CLEARED_BY_GROUP and not override.removes


def _is_built_in_choice(override: Override) -> bool:
    return _names_built_in_group(override) and not override.is_mapping


def _replaces_a_group(override: Override) -> bool:
    # `parallel=auto` chooses a layout for the devices that the file's own choice names.
    is_auto_layout = (override.key, override.text) == ("parallel", "auto")
    return _is_built_in_choice(override) and not is_auto_layout


def _read_settings(path: Path) -> YamlFile:
    file = yaml_file.read(path)
    if not file.values:
        raise UserError(
            f"{path} holds no settings. Write keys such as `trainer:` and `data:` in it."
        )
    return file


def _with_its_groups(
    file: YamlFile,
    folders: Sequence[Path],
    own_choices: Sequence[Override] = (),
    replaced_groups: Container[str] = (),
) -> Values:
    """Merge a file with those that its `defaults` list names, but for the replaced groups."""
    if "defaults" not in file.values and not own_choices:
        return file.values
    values = {"defaults": ["_self_"]} | file.values
    entries = values["defaults"]
    if not isinstance(entries, list):
        raise yaml_file.unreadable(
            file.path, "`defaults` must be a list, such as [{model: tiny_llama}, _self_]."
        )

    listed_groups: list[str] = []
    for entry in entries:
        if isinstance(entry, dict):
            listed_groups += entry.keys()
    words = []
    for choice in own_choices:
        if choice.key in listed_groups:  # Hydra would refuse a `+` before it
            words.append(f"{choice.key}={choice.text}")
        else:
            words.append(choice.word)
    words += [f"~{group}" for group in listed_groups if group in replaced_groups]

    try:
        merged = defaults_list.merge(values, folders, words)
    except AssertionError as error:  # Hydra's answer to some entries
        raise yaml_file.unreadable(
            file.path, "An entry of `defaults` is not `GROUP: NAME` or a name."
        ) from error
    except (HydraException, OmegaConfBaseException, UserError, OSError, ValueError) as error:
        explanation, _, _ = _explained(_with_a_message(error)).partition("Config search path")
        raise yaml_file.unreadable(file.path, explanation) from error
    if "hydra" in values:  # Hydra has removed its section, and the user is told that it is ignored
        merged["hydra"] = None
    return merged


def _with_a_message(error: BaseException) -> BaseException:
    """Return the error, or its cause if Hydra has wrapped that in one that says nothing."""
    if not str(error) and error.__cause__ is not None:
        return error.__cause__
    return error


def _explained(error: BaseException) -> str:
    explanation = str(error).strip()
    if isinstance(error, GrammarParseError | InterpolationKeyError):
        explanation += "\nIf the ${ is part of a text, write it as \\${."
    return explanation


def _apply_overrides(
    values: Values, overrides: Sequence[Override], folders: Sequence[Path]
) -> dict[str, str]:
    """Change the values, and return the problems. Groups come first, wherever they were typed."""
    groups = [override for override in overrides if _names_built_in_group(override)]
    settings = [override for override in overrides if not _names_built_in_group(override)]
    problems = {}
    for override in groups + settings:
        try:
            _apply_override(values, override, folders)
        except UserError as error:
            problems[override.key] = str(error)
    return problems


def _apply_override(values: Values, override: Override, folders: Sequence[Path]) -> None:
    if override.removes:
        _remove(values, override.key)
    elif override.text and _is_built_in_choice(override):
        _choose_from_group(values, override.key, override.text, folders)
    elif override.problem is not None:
        raise UserError(override.problem)
    else:
        # Later steps change the values in place, and a request may be read more than once.
        _put(values, override.key, copy.deepcopy(override.value))


def _put(values: Values, key: str, value: Any) -> None:
    """Set a key, which may lead into an entry of a list, as `data.train_dir.0.weight` does."""
    match = _KEY_IN_A_LIST.fullmatch(key)
    entries = nested.get(values, match["list"]) if match else None
    if match is None or not isinstance(entries, list):
        nested.put(values, key, value)
        return

    place = int(match["place"])
    if place >= len(entries):
        raise UserError(
            f"{key} names no entry, since {match['list']} has {len(entries)}. They count from 0."
        )
    holder = {"entry": copy.deepcopy(entries[place])}  # a YAML alias may share it with others
    _put(holder, "entry" + match["within"], value)
    changed = [*entries[:place], holder["entry"], *entries[place + 1 :]]
    nested.put(values, match["list"], changed)


def _remove(values: Values, key: str) -> None:
    is_known = key in SETTINGS or key in SECTION_KEYS
    if not is_known and not nested.has(values, key):
        raise UserError(
            f"~{key} removes nothing, as there is no such key. {fix_for_key(key, None)}"
        )
    nested.take(values, key)


def _choose_from_group(values: Values, group: str, choice: str, folders: Sequence[Path]) -> None:
    paths: dict[str, Path] = {}
    for folder in reversed(folders):
        paths |= yaml_file.files_in(folder / group)
    if choice not in paths:
        fix = _fix_for_choice(group, choice, list(paths))
        raise UserError(f"{group}={choice} is not in the group {group}. {fix}")

    for key in _CLEARED_BY_GROUP[group]:
        nested.take(values, key)
    file = _read_settings(paths[choice])
    chosen = _with_its_groups(file, [file.path.parent, *folders])
    if file.package != "_global_":
        chosen = {group: chosen}
    for name, value in chosen.items():
        nested.put(values, str(name), value)


def _fix_for_choice(group: str, choice: str, known_choices: list[str]) -> str:
    looks_like_a_source = "/" in choice or ":" in choice or os.path.exists(choice)  # noqa: PTH110
    if group in _SOURCE_KEY_BY_GROUP and looks_like_a_source:
        return f"Did you mean {_SOURCE_KEY_BY_GROUP[group]}={choice}?"
    return suggest(choice, known_choices, prefix=f"{group}=")


def _resolve_written(values: Values) -> Values:
    """Resolve each `${...}`, which may refer to a key that is left at its default."""
    with_defaults = to_plain(Config())
    for name, value in values.items():
        nested.put(with_defaults, str(name), value)
    return _only_written(resolve(with_defaults), values)


def _only_written(resolved: Any, written: Any) -> Any:
    if not isinstance(written, dict) or not isinstance(resolved, dict):
        return resolved
    return {name: _only_written(resolved.get(name, item), item) for name, item in written.items()}
