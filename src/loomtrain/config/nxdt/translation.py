"""A config's plain values while NxDT's keys are taken out of them."""

from dataclasses import dataclass, field
from typing import Any

from loomtrain.config import nested
from loomtrain.config.nested import Values
from loomtrain.config.values import shown
from loomtrain.utils.notice import Notice


@dataclass
class Translation:
    """The values, which the rules change in place, and all that is to be said of the changes."""

    values: Values
    model_source: str | None = None  # "hf" or "megatron", in a file that was written for NxDT
    problems: dict[str, str] = field(default_factory=dict)  # by key
    notices: list[Notice] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # the keys that were dropped
    # Those of them that only tune NxDT's own machinery, and ask for nothing of the training.
    machinery: set[str] = field(default_factory=set)
    only_on_neuron: list[str] = field(default_factory=list)  # the keys that other devices ignore
    implied: set[str] = field(default_factory=set)  # the keys that a rule set, and not the user
    moved: dict[str, str] = field(default_factory=dict)  # from the written key to ours

    def get(self, key: str) -> Any:
        return nested.get(self.values, key)

    def take(self, key: str, default: Any = None) -> Any:
        return nested.take(self.values, key, default)

    def put(self, key: str, value: Any) -> None:
        nested.put(self.values, key, value)

    def move(self, key: str, new_key: str) -> None:
        """Give a key our name for it, if it is written."""
        if key != new_key and nested.has(self.values, key):
            self.put(new_key, self.take(key))
            self.moved[key] = new_key

    def drop(self, key: str, is_machinery: bool = False) -> None:
        """Remove a key that has no effect here, if it is written."""
        if not nested.has(self.values, key):
            return
        self.take(key)
        self.ignored.append(key)
        if is_machinery:
            self.machinery.add(key)

    def imply(self, key: str, value: Any) -> None:
        """Set a key to what NxDT assumes, unless it has a value."""
        if self.get(key) is None:
            self.put(key, value)
            self.implied.add(key)

    def accept_only(self, key: str, supported: Any, feature: str) -> None:
        """Remove a key. Any value but null and the supported one asks for a feature we lack."""
        value = self.take(key)
        if value is not None and value != supported:
            self.refuse(key, value, feature, instead=supported)

    def refuse(self, key: str, value: Any, feature: str, instead: Any) -> None:
        asked = key if isinstance(value, dict) else f"{key}={shown(value)}"
        self.problems[key] = (
            f"{asked} asks for {feature}, which loomtrain does not support. "
            f"Use {key}={shown(instead)}"
        )
