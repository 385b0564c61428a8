"""How a config names data that is not a path. data/sources/ reads it."""

from dataclasses import dataclass

from loomtrain.errors import UserError
from loomtrain.utils.repositories import Repository

HUB = "hub:"
BUILTIN = "builtin:"
PYTHON_DOCS = f"{BUILTIN}python_docs"  # the only built-in data


@dataclass(frozen=True)
class HubSplit:
    """One split of a data set on the Hub."""

    repository: Repository
    subset: str | None
    split: str

    @classmethod
    def parse(cls, location: str) -> "HubSplit":
        """Read hub:NAME[@REVISION][:SUBSET]:SPLIT."""
        parts = location.removeprefix(HUB).split(":")
        if len(parts) not in (2, 3) or not all(parts):
            raise UserError(
                f"{location} does not name a Hub data set. "
                "Write hub:NAME:SPLIT or hub:NAME:SUBSET:SPLIT."
            )
        name, *subset, split = parts
        if "[" in split or "]" in split:
            raise UserError(
                f"{location} slices a split. Name all of it, and keep its start with "
                "data.dev_choose_samples."
            )
        return cls(Repository.parse(name, "dataset"), subset[0] if subset else None, split)

    def __str__(self) -> str:
        parts = (str(self.repository), self.subset, self.split)
        return HUB + ":".join(part for part in parts if part)


def is_named(location: str) -> bool:
    """Return whether a source is a Hub data set or built-in data, and so is no path."""
    return location.startswith((HUB, BUILTIN))
