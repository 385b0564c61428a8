"""From a name and overrides to a checked config, and back to YAML."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from loomtrain.config.compose import compose, find, leave_to_auto, put
from loomtrain.config.effects import ignored_keys
from loomtrain.config.interpolation import literal
from loomtrain.config.nxdt import translate
from loomtrain.config.parse import parse, to_plain
from loomtrain.config.schema import Config
from loomtrain.config.targets import located
from loomtrain.config.validate import problems_of
from loomtrain.errors import refuse

DEFAULT = "quickstart"
Described = str | os.PathLike[str] | Mapping[str, Any]


def load_config(name_or_path: Described = DEFAULT, overrides: Sequence[str] = ()) -> Config:
    """The config that a recipe's name, a YAML file or a mapping, with `key=value` overrides, describes.

    Raises UserError with all of its problems.
    """
    return load_checked(name_or_path, overrides, lambda config: problems_of(config, None))


def load_checked(name: Described, overrides: Sequence[str], check: Callable[[Config], Iterable[str]]) -> Config:
    """Each command has its own needs; `check` gives the problems that it finds."""
    bad: dict[str, str] = {}
    path, given = (Path.cwd() / Config.name, name) if isinstance(name, Mapping) else (find(os.fspath(name)), None)
    file = translate(compose(path, overrides, bad, given), bad)
    leave_to_auto(file.values, overrides)
    if file.get("trainer.min_nodes") and file.get("launcher.name") != "ray":
        file.default("trainer.max_restarts", 10)
    for key in ("task._target_", "model.family._target_"):
        if isinstance(target := file.get(key), str):
            put(file.values, key, located(target, [Path.cwd(), path.parent]))
    config: Config = parse(Config, file.values, bad)
    problems: list[str] = []
    try:
        problems.extend(check(config))
    except OSError as error:  # a name that is too long, or a folder that may not be entered
        problems.append(f"{str(error.filename)[:200]} cannot be read: {error.strerror}. Check the path.")
    # A bad value was replaced by its default, and what that default clashes with would only mislead.
    clashes = [each for each in problems if not any(re.search(rf"{re.escape(key)}[= ]", each) for key in bad)]
    refuse([*bad.values(), *clashes])
    if path.stem in (config.name, "config"):  # the file's name, or the one that a run's config.yaml records
        file.implied.add("name")
    ignored = file.ignored + ignored_keys(replace(config, accounted_for=frozenset(file.implied)))
    if ignored:
        file.notices.append(f"These keys have no effect here: {', '.join(ignored)}.")
    return replace(config, notices=tuple(file.notices), accounted_for=frozenset({*file.implied, *ignored}))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(literal(to_plain(config)))
