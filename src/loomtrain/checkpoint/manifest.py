"""The file that makes a checkpoint complete, and tells whether it is still what was written."""

import json
from typing import Any

from loomtrain.errors import UserError
from loomtrain.parallel.mesh import Group
from loomtrain.storage import Folder, Seal

FORMAT = 1
MANIFEST = "manifest.json"


def write_manifest(folder: Folder, seals: dict[str, Seal]) -> None:
    folder.write(MANIFEST, lambda: [json.dumps({"format": FORMAT, "files": seals}, indent=1).encode()])


def damage(folder: Folder, group: Group) -> str | None:
    """What is wrong with a checkpoint, if anything; the ranks share the reading. An I/O error is raised, not judged."""
    return next(filter(None, group.collect(_damage(folder, group))), None)


def _damage(folder: Folder, group: Group) -> str | None:
    name = MANIFEST
    try:
        manifest: Any = json.loads(folder.read(MANIFEST))
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} has format {manifest['format']}, which a later loomtrain wrote. Upgrade.")
        if not {"state.json", "tensors.json"} <= manifest["files"].keys():
            raise KeyError
        for name, sealed in sorted(manifest["files"].items())[group.index :: group.size]:
            found = folder.seal(name)
            if found["bytes"] != sealed["bytes"]:
                return f"{name} has {found['bytes']:,} of its {sealed['bytes']:,} bytes"
            if found != sealed:
                return f"{name} was altered"
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} was altered"
    return None
