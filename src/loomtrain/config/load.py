"""From a name and overrides to a checked config, and back to YAML."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf

from loomtrain.config.compose import compose, find
from loomtrain.config.nxdt import translate
from loomtrain.config.parse import parse, to_plain
from loomtrain.config.schema import Config
from loomtrain.config.validate import ignored_keys, problems_of
from loomtrain.errors import refuse

DEFAULT = "quickstart"


def load_config(name_or_path: str | os.PathLike[str] = DEFAULT, overrides: Sequence[str] = ()) -> Config:
    """The config that a recipe's name or a YAML file, with `key=value` overrides, describes.

    Raises UserError with all of its problems.
    """
    return load_checked(os.fspath(name_or_path), overrides, lambda config: problems_of(config, None))


def load_checked(name: str, overrides: Sequence[str], check: Callable[[Config], Iterable[str]]) -> Config:
    """Each command has its own needs; `check` gives the problems that it finds."""
    bad: dict[str, str] = {}
    file = translate(compose(find(name), overrides, bad), bad)
    config: Config = parse(Config, file.values, bad)
    # A bad value was replaced by its default, and what that default clashes with would only mislead.
    clashes = [each for each in check(config) if not any(re.search(rf"{re.escape(key)}[= ]", each) for key in bad)]
    refuse([*bad.values(), *clashes])
    if ignored := file.ignored + ignored_keys(config):
        file.notices.append(f"These keys have no effect here: {', '.join(ignored)}.")
    return replace(config, notices=tuple(file.notices))


def to_yaml(config: Config) -> str:
    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: literal(item) for name, item in value.items()}
        return value.replace("${", "\\${") if isinstance(value, str) else value

    return OmegaConf.to_yaml(literal(to_plain(config)))
