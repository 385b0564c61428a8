"""The file that makes a checkpoint complete, and the checks that it is still what was written."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from loomtrain.checkpoint import migrate
from loomtrain.errors import UserError
from loomtrain.utils.files import digest
from loomtrain.utils.storage import Checksum, Folder

FORMAT = 3
MANIFEST = "manifest.json"
STATE = "state.json"
INDEX = "tensors.json"
RANK_FILE = re.compile(r"rank-\d+\.(bin|json)")


class CorruptCheckpoint(UserError):
    """Made with `of`: an exception with other arguments could not be pickled to other ranks."""

    folder: Folder
    problem: str

    @classmethod
    def of(cls, folder: Folder, problem: str) -> "CorruptCheckpoint":
        error = cls(f"{folder} is corrupt or is not a checkpoint: {problem}. Name another one.")
        error.folder = folder
        error.problem = problem
        return error


@dataclass(frozen=True)
class ListedFile:
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    folder: Folder
    format: int
    files: dict[str, ListedFile]

    def read(self, name: str) -> bytes:
        """Read one of the small files, and verify it."""
        check_size(self.folder, name, self.files[name].size)
        content = self.folder.read(name)
        if xxhash.xxh3_128_hexdigest(content) != self.files[name].checksum:
            raise CorruptCheckpoint.of(self.folder, f"{name} was altered")
        return content

    def check_share(self, rank: int, ranks: int, with_tensors: bool) -> None:
        """Verify one rank's share of the listed files."""
        for name in sorted(self.files)[rank::ranks]:
            listed = self.files[name]
            check_size(self.folder, name, listed.size)
            if RANK_FILE.fullmatch(name) and not with_tensors:
                continue
            if self.folder.checksum(name)["xxh3_128"] != listed.checksum:
                raise CorruptCheckpoint.of(self.folder, f"{name} was altered")


def write_manifest(folder: Folder, checksums: dict[str, Checksum]) -> None:
    write_checked(folder, MANIFEST, {"format": FORMAT, "files": checksums})


def read_manifest(folder: Folder) -> Manifest:
    content = read_checked(folder, MANIFEST, migrate.manifest_may_lack_checksum)
    try:
        if content["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {content['format']}, which a later version wrote. "
                "Upgrade loomtrain."
            )
        files = {
            name: ListedFile(entry["bytes"], entry["xxh3_128"])
            for name, entry in content["files"].items()
        }
    except (KeyError, TypeError, AttributeError):
        raise CorruptCheckpoint.of(folder, f"{MANIFEST} was altered") from None
    if STATE not in files or INDEX not in files:
        raise CorruptCheckpoint.of(folder, f"{MANIFEST} was altered")
    return Manifest(folder, content["format"], files)


def write_checked(folder: Folder, name: str, content: dict[str, Any]) -> None:
    """Write JSON that holds its own checksum."""
    folder.write_bytes(name, json.dumps(content | {"checksum": digest(content)}).encode())


def read_checked(
    folder: Folder, name: str, may_lack_checksum: Callable[[dict[str, Any]], bool] | None = None
) -> dict[str, Any]:
    """Read and verify what `write_checked` wrote."""
    try:
        content = json.loads(folder.read(name))
        checksum = content.pop("checksum", None)
        if checksum == digest(content):
            return content
        if checksum is None and may_lack_checksum and may_lack_checksum(content):
            return content
    except (FileNotFoundError, NotADirectoryError):
        raise CorruptCheckpoint.of(folder, f"{name} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise CorruptCheckpoint.of(folder, f"{name} was altered")


def check_size(folder: Folder, name: str, expected: int) -> None:
    try:
        size = folder.size(name)
    except FileNotFoundError:
        raise CorruptCheckpoint.of(folder, f"{name} is missing") from None
    if size != expected:
        raise CorruptCheckpoint.of(folder, f"{name} has {size:,} of its {expected:,} bytes")


def step_folder(root: Folder, step: int) -> Folder:
    """Return where a folder of checkpoints has that step's, or would have it."""
    return root / f"step-{step}"


def steps_in(root: Folder) -> list[int]:
    """List the steps in a folder of checkpoints, newest first."""
    return [step for step in _step_numbers(root) if _is_finished(root, step)]


def unfinished_steps_in(root: Folder) -> list[int]:
    """List the steps whose save, or whose deletion, was cut off in an object store."""
    return [step for step in _step_numbers(root) if not _is_finished(root, step)]


def _step_numbers(root: Folder) -> list[int]:
    matches = [re.fullmatch(r"step-(0|[1-9]\d*)", name) for name in root.names()]
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def _is_finished(root: Folder, step: int) -> bool:
    """On a disk a save ends with a rename. An object store has none, so its manifest tells."""
    return root.is_local or step_folder(root, step).has(MANIFEST)
