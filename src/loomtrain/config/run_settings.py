"""A config as a run stores it: every setting, and which of them the user asked for."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from omegaconf import OmegaConf

from loomtrain.config import secrets
from loomtrain.config.interpolation import literal
from loomtrain.config.nested import Values, put
from loomtrain.config.schema import Alignment, Config
from loomtrain.config.settings import SETTINGS
from loomtrain.config.values import shown, to_plain, value_of
from loomtrain.errors import UserError
from loomtrain.utils.repositories import NO_COMMITS, Commits

# Raise it when a built-in recipe or the meaning of a key changes, and say in checkpoint/migrate.py
# what they were.
VERSION = 4

SOURCE = "exp_manager.resume_from_checkpoint"
WEIGHTS_ONLY = "model.weight_init_only"
START_KEYS = (SOURCE, WEIGHTS_ONLY)
# These are off unless they are written. One that is on is stored as True, beside its keys.
OPTIONAL_SECTIONS = tuple(
    f"model_alignment_strategy.{section.name}" for section in fields(Alignment)
)
KEPT_FREE_KEYS = frozenset(key for key in SETTINGS if SETTINGS[key].rules.kept)
TRAINED_KEYS = frozenset(key for key in SETTINGS if not SETTINGS[key].free).union(OPTIONAL_SECTIONS)


@dataclass(frozen=True)
class RunSettings:
    """Plain values by dotted key, without secrets.

    They may come from a stranger's folder, so they are only data: never interpolated or imported.
    """

    values: dict[str, Any]
    given: frozenset[str]  # the keys that the command set; loomtrain chose the others
    version: int = VERSION  # of the defaults and recipes that `given` goes by
    # What a built-in recipe says today, for keys where the run keeps what it said at the start.
    superseded: dict[str, Any] = field(default_factory=dict)
    commits: Commits = NO_COMMITS  # of the Hub's repositories that the values name

    @classmethod
    def of(cls, config: Config) -> "RunSettings":
        origin = config.origin
        sections_on = [section for section in OPTIONAL_SECTIONS if value_of(config, section)]
        values: dict[str, Any] = dict.fromkeys(sections_on, True)
        given = set(sections_on)
        for key, setting in SETTINGS.items():
            section = _section_of(key)
            if section in OPTIONAL_SECTIONS and section not in sections_on:
                continue
            value = value_of(config, key)
            values[key] = secrets.storable(key, to_plain(value), origin.from_environment)
            was_changed_by_a_script = value != origin.chosen.get(key, setting.default)
            if key in origin.given or was_changed_by_a_script:
                given.add(key)

        as_read_back = json.loads(json.dumps(values))
        return cls(
            as_read_back, frozenset(given), superseded=origin.superseded, commits=config.commits
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunSettings":
        if stored["version"] > VERSION:
            raise UserError("A later version of loomtrain has written this run. Upgrade loomtrain.")
        return cls(
            values=dict(stored["values"]),
            given=frozenset(stored["given"]),
            version=stored["version"],
            superseded=stored["superseded"],
            commits=Commits.from_json(stored.get("commits", [])),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"given": sorted(self.given), "commits": self.commits.to_json()}

    @property
    def trained(self) -> dict[str, Any]:
        """The settings that decide what is trained, as opposed to how."""
        trained = {key: value for key, value in self.values.items() if key in TRAINED_KEYS}
        if self.values.get("data.val_dir"):  # then no example is held out
            trained.pop("data.val_fraction", None)
        return trained

    @property
    def asked(self) -> dict[str, Any]:
        """The trained settings that the command set. No change of a default changes them."""
        given = {key: value for key, value in self.trained.items() if key in self.given}
        return given | self.superseded

    def nested(self) -> Values:
        """Return the values in sections, as a config file has them."""
        return _in_sections(self.values)


def fingerprint(config: Config) -> str:
    """Hash what the command asks to train. It names the run's directory."""
    asked = RunSettings.of(config).asked
    # Spelling out a fixed default changes nothing, so it must not name another directory.
    counted = {key: value for key, value in asked.items() if not _is_fixed_default(key, asked)}
    # Nor must a token that is renewed, or the run would begin anew.
    text = json.dumps(_as_written(counted), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _is_fixed_default(key: str, asked: dict[str, Any]) -> bool:
    """Return whether a key has the value that it would have in any case if it were left out."""
    if key not in SETTINGS or asked[key] != SETTINGS[key].default:
        return False
    if key == "model.optim.sched.warmup_steps":  # 0 takes the warm-up out of the default schedule
        return "model.optim.sched.name" in asked
    return SETTINGS[key].rules.chosen is None


def changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """List the keys that differ. A section that is on in only one stands for all of its keys."""
    switched = [section for section in OPTIONAL_SECTIONS if before.get(section) != now.get(section)]
    changed = []
    for key in sorted(before | now):
        if _section_of(key) in switched:
            continue
        old_value = before.get(key)
        new_value = now.get(key)
        if key == "data.val_fraction":  # absent where there is a val_dir
            old_value = old_value or 0
            new_value = new_value or 0
        if not secrets.same_value(old_value, new_value):
            changed.append(key)
    return changed


def describe_change(key: str, before: dict[str, Any], now: dict[str, Any]) -> str:
    old_value = shown(_as_written(before.get(key)))
    new_value = shown(_as_written(now.get(key)))
    if old_value == new_value:
        return f"{key} gets another value from the environment"
    return f"{key} was {old_value} and is now {new_value}"


def to_yaml(config: Config, with_arguments: bool = True) -> str:
    """Write a config that `train` accepts. What came from the environment is read there again.

    Without `with_arguments`, the user's task, callbacks and loggers are only named.
    """
    values = to_plain(config)
    for key, value in RunSettings.of(config).values.items():
        if key in OPTIONAL_SECTIONS:
            continue
        put(values, key, None)  # or two mappings would be merged
        put(values, key, value if with_arguments else without_arguments(key, value))
    return OmegaConf.to_yaml(_as_written(values, escape=True))


def shareable(config: Config) -> Values:
    """Return the settings, in sections, for a logger's hyperparameters."""
    stored = RunSettings.of(config).values
    values = {key: without_arguments(key, value) for key, value in stored.items()}
    return _as_written(_in_sections(values))


def without_arguments(key: str, value: Any) -> Any:
    """Keep only the `_target_` of the user's code. An argument may be a token, however typed."""
    if key not in secrets.PRIVATE_KEYS:
        return value
    if isinstance(value, list):
        return [without_arguments(key, entry) for entry in value]
    if isinstance(value, dict) and "_target_" in value:
        return {"_target_": value["_target_"]}
    return value


def secrets_of(config: Config) -> dict[str, str]:
    """Return the texts that no log may hold, for `secrets.redacted`."""
    found: dict[str, str] = {}
    for key in SETTINGS:
        value = to_plain(value_of(config, key))
        found |= secrets.secrets_in(key, value, config.origin.from_environment)
    return found


def _section_of(key: str) -> str:
    section, _, _ = key.rpartition(".")
    return section


def _in_sections(flat: dict[str, Any]) -> Values:
    values: Values = {}
    for key, value in flat.items():
        put(values, key, {} if key in OPTIONAL_SECTIONS else value)
    return values


def _as_written(stored: Any, escape: bool = False) -> Any:
    """Turn placeholders back into their `${...}`. With `escape`, no other text is interpolated."""
    expression = secrets.expression_of(stored)
    if expression:
        return expression
    if isinstance(stored, dict):
        return {name: _as_written(item, escape) for name, item in stored.items()}
    if isinstance(stored, list):
        return [_as_written(item, escape) for item in stored]
    return literal(stored) if escape else stored
