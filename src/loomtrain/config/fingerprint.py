"""A run's fingerprint: a hash of the settings that decide what is trained, as opposed to how."""

import hashlib
import json
from functools import reduce
from typing import Any

from loomtrain.config.parse import settings, shown, to_plain
from loomtrain.config.schema import Config


def fingerprinted_settings(config: Config) -> dict[str, Any]:
    """Defaults are left out, so that a release which adds a key still finds the runs of earlier ones."""
    trained: dict[str, Any] = {}
    for key, member, free in settings():
        *path, name = key.split(".")
        section = reduce(getattr, path, config)
        if not free and section is not None and getattr(section, name) != member.default:
            trained[key] = to_plain(getattr(section, name))
    sections = vars(config.model_alignment_strategy)
    trained |= {f"model_alignment_strategy.{name}": True for name, on in sections.items() if on}
    if config.data.val_dir:  # then no example is held out
        trained.pop("data.val_fraction", None)
    return json.loads(json.dumps(trained))


def fingerprint(config: Config) -> str:
    return hashlib.sha256(json.dumps(fingerprinted_settings(config), sort_keys=True).encode()).hexdigest()[:8]


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    defaults = {key: member.default for key, member, _ in settings()}
    return [
        f"{key} was {shown(before.get(key, defaults.get(key)))} and is now {shown(now.get(key, defaults.get(key)))}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key)
    ]
