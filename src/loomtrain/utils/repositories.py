"""Repositories on the Hugging Face Hub, each read at one commit.

A branch moves, so a name is resolved once, to a `Snapshot`, and all files come from that. A run
stores its `Commits`, and later jobs read the same ones.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

RepositoryKind = Literal["model", "dataset"]

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Repository:
    """A model, a tokenizer or a data set, as the user names it."""

    name: str
    revision: str | None = None  # a branch, a tag or a commit; None is the main branch
    kind: RepositoryKind = "model"

    @classmethod
    def parse(cls, text: str, kind: RepositoryKind = "model") -> "Repository":
        """Read NAME or NAME@REVISION."""
        name, _, revision = text.partition("@")
        return cls(name, revision or None, kind)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit. Its files never change."""

    repository: Repository
    commit: str

    def __post_init__(self) -> None:
        # It becomes part of a path, and a stranger's run may record anything.
        if not _COMMIT.fullmatch(self.commit):
            raise ValueError(f"{self.commit!r} is not a commit's hash")

    def __str__(self) -> str:
        return str(self.repository)


@dataclass(frozen=True)
class Commits:
    """The repositories that have been resolved for a run."""

    snapshots: tuple[Snapshot, ...] = ()

    def find(self, repository: Repository) -> Snapshot | None:
        for snapshot in self.snapshots:
            if snapshot.repository == repository:
                return snapshot
        return None

    def with_snapshots(self, snapshots: Iterable[Snapshot]) -> "Commits":
        """Return a copy with these, in place of any others of their repositories."""
        by_repository = {each.repository: each for each in (*self.snapshots, *snapshots)}
        return Commits(tuple(by_repository.values()))

    def to_json(self) -> list[dict[str, str]]:
        return [
            {"kind": each.repository.kind, "name": str(each.repository), "commit": each.commit}
            for each in self.snapshots
        ]

    @classmethod
    def from_json(cls, stored: list[dict[str, str]]) -> "Commits":
        snapshots = []
        for entry in stored:
            kind: RepositoryKind = "dataset" if entry["kind"] == "dataset" else "model"
            snapshots.append(Snapshot(Repository.parse(str(entry["name"]), kind), entry["commit"]))
        return cls(tuple(snapshots))


NO_COMMITS = Commits()
