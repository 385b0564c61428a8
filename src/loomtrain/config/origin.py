"""Where a config's values came from."""

from dataclasses import dataclass, field
from typing import Any

from loomtrain.config.request import ConfigRequest


@dataclass(frozen=True)
class Origin:
    """What a run needs in order to tell what was asked for from what loomtrain chose."""

    request: ConfigRequest | None = None
    # The keys that a file or an override sets.
    given: frozenset[str] = frozenset()
    # Those of them that only a recipe or a group sets.
    inherited: frozenset[str] = frozenset()
    is_for_nxdt: bool = False  # whether the file was written for NxDT
    # The values that loomtrain put in for other keys.
    chosen: dict[str, Any] = field(default_factory=dict)
    # See `RunSettings.superseded`.
    superseded: dict[str, Any] = field(default_factory=dict)
    # Each text that came from the environment, with the `${...}` that gave it.
    from_environment: dict[str, str] = field(default_factory=dict)
    # The keys that need no further notice: the user did not write them, or has been told of them.
    accounted_for: frozenset[str] = frozenset()

    @property
    def typed(self) -> set[str]:
        """The keys that the command line sets."""
        return self.request.keys if self.request else set()

    def is_users_own(self, key: str) -> bool:
        """Return whether the user wrote a key for loomtrain, and did not just take it over."""
        if key in self.typed:
            return True
        return key in self.given - self.inherited and not self.is_for_nxdt
