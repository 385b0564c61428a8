"""Before the first step: make sure that a folder of checkpoints can be used, and that no other run uses it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loomtrain.errors import UserError
from loomtrain.utils.storage import Folder

_OWNER = ".owner.json"


@contextmanager
def claimed(root: Folder, owner: dict[str, Any]) -> Iterator[None]:
    """A file in the folder names the run, for as long as its job lasts. An object store has no locks."""
    try:
        _write(root, owner)
        root.remove(_OWNER)
        if root.has(_OWNER):  # s3fs does not report a delete that was refused
            raise PermissionError("files cannot be deleted there, so old checkpoints would pile up")
        _write(root, owner)
    except OSError as error:
        raise UserError(f"{root} cannot be written ({error}). Check exp_manager.checkpoint_dir.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            root.remove(_OWNER)


def _write(root: Folder, owner: dict[str, Any]) -> None:
    _require_owner(root, owner)
    root.write(_OWNER, lambda: [json.dumps(owner).encode()])
    _require_owner(root, owner)  # two jobs may have started at the same moment


def _require_owner(root: Folder, owner: dict[str, Any]) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if (found := json.loads(root.read(_OWNER))) != owner:
            raise UserError(
                f"{root} is in use by the run in {found['run_dir'] or Path(root.url).parent}. Give this run another "
                f"exp_manager.checkpoint_dir. If that job was killed, you can delete {root / _OWNER}"
            )


def require_space(folder: str, size: int, what: str, fix: str) -> None:
    if "://" in folder:
        return
    free = shutil.disk_usage(next(path for path in (Path(folder), *Path(folder).parents) if path.exists())).free
    if 0 < free < size:  # some network file systems always report 0
        raise UserError(f"{what} needs {size / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. {fix}")
