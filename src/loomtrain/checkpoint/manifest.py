"""The file that makes a checkpoint complete, with the checksums of all its other files."""

import json
from typing import Any

from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.utils.storage import Checksum, Folder

FORMAT = 1
MANIFEST = "manifest.json"


def write_manifest(folder: Folder, checksums: dict[str, Checksum]) -> None:
    folder.write(MANIFEST, lambda: [json.dumps({"format": FORMAT, "files": checksums}, indent=1).encode()])


def find_corruption(folder: Folder, group: Group, only: str | None = None) -> str | None:
    """What is wrong with a checkpoint's files, or with `only` one. The ranks share the work. I/O errors are raised."""
    return next(filter(None, group.all_gather_object(_check_files(folder, group, only))), None)


def _check_files(folder: Folder, group: Group, only: str | None) -> str | None:
    name = MANIFEST
    try:
        manifest: Any = json.loads(folder.read(MANIFEST))
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {manifest['format']}, which a later version wrote. Upgrade loomtrain."
            )
        if not {"state.json", "tensors.json"} <= manifest["files"].keys():
            raise KeyError
        for name, recorded in sorted(manifest["files"].items())[group.rank :: group.size]:
            if only not in (None, name):
                continue
            found = folder.checksum(name)
            if found["bytes"] != recorded["bytes"]:
                return f"{name} has {found['bytes']:,} of its {recorded['bytes']:,} bytes"
            if found != recorded:
                return f"{name} was altered"
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} was altered"
    return None
