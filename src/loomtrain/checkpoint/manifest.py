"""The file that makes a checkpoint complete, and the checks that a checkpoint is still what was written."""

import json
from collections.abc import Callable
from typing import Any

from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.utils.files import digest
from loomtrain.utils.storage import Checksum, Folder

FORMAT = 2
MANIFEST = "manifest.json"


class CorruptCheckpoint(UserError):
    folder: Folder
    problem: str

    @classmethod
    def of(cls, folder: Folder, problem: str) -> "CorruptCheckpoint":
        error = cls(f"{folder} is corrupt or is not a checkpoint: {problem}. Name another one.")
        error.folder, error.problem = folder, problem
        return error


def write_checked(folder: Folder, name: str, content: dict[str, Any]) -> None:
    """JSON that holds its own checksum."""
    folder.write(name, lambda: [json.dumps(content | {"checksum": digest(content)}).encode()])


def read_checked(folder: Folder, name: str, required: Callable[[dict[str, Any]], bool] = bool) -> dict[str, Any]:
    """`required` tells from the content whether it must have a checksum."""
    try:
        content = json.loads(folder.read(name))
        checksum = content.pop("checksum", None)
        if checksum == digest(content) or not (checksum or required(content)):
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


def write_manifest(folder: Folder, checksums: dict[str, Checksum]) -> None:
    write_checked(folder, MANIFEST, {"format": FORMAT, "files": checksums})


def check_manifest(folder: Folder, group: Group, with_tensors: bool) -> None:
    """This rank's share of the files that it lists. Only format 1 lists the tensors' files."""
    # Format 1 has no checksum, so without one any other number beside its list of files is a flipped bit.
    manifest = read_checked(folder, MANIFEST, required=lambda content: content["format"] != 1 and "files" in content)
    try:
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {manifest['format']}, which a later version wrote. Upgrade loomtrain."
            )
        files = {name: (each["bytes"], each["xxh3_128"]) for name, each in manifest["files"].items()}
        files["state.json"], files["tensors.json"]
    except (KeyError, TypeError, AttributeError):
        raise CorruptCheckpoint.of(folder, f"{MANIFEST} was altered") from None
    for name, (size, checksum) in sorted(files.items())[group.rank :: group.size]:
        check_size(folder, name, size)
        if (with_tensors or not name.startswith("rank-")) and folder.checksum(name)["xxh3_128"] != checksum:
            raise CorruptCheckpoint.of(folder, f"{name} was altered")
