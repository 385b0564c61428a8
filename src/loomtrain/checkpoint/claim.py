"""Making sure, before the first step, that a folder of checkpoints is usable and is this run's."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loomtrain.errors import UserError
from loomtrain.utils.storage import Folder

Owner = dict[str, str | None]  # what tells a run from others; "run_dir" is for the message

_OWNER_FILE = ".owner.json"


@contextmanager
def claimed(root: Folder, owner: Owner) -> Iterator[None]:
    """Name the run in a file in the folder, while its job lasts. An object store has no locks."""
    try:
        _write_owner(root, owner)
        _prove_deleting(root)
        _write_owner(root, owner)
    except OSError as error:
        raise UserError(
            f"{root} cannot be written ({error}). Check exp_manager.checkpoint_dir."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            root.remove(_OWNER_FILE)


def _prove_deleting(root: Folder) -> None:
    with suppress(PermissionError):
        root.remove(_OWNER_FILE)
    if root.has(_OWNER_FILE):
        raise PermissionError("files cannot be deleted there, so old checkpoints would pile up")


def _write_owner(root: Folder, owner: Owner) -> None:
    _refuse_other_owner(root, owner)
    root.write_bytes(_OWNER_FILE, json.dumps(owner).encode())
    _refuse_other_owner(root, owner)  # two jobs may have started at the same moment


def _refuse_other_owner(root: Folder, owner: Owner) -> None:
    try:
        found = json.loads(root.read(_OWNER_FILE))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return
    if found == owner:
        return
    run_dir = found["run_dir"] or Path(root.url).parent
    raise UserError(
        f"{root} is in use by the run in {run_dir}. "
        "Give this run another exp_manager.checkpoint_dir. "
        f"If that job was killed, you can delete {root / _OWNER_FILE}"
    )


def require_space(folder: Folder, size: int, what: str, fix: str) -> None:
    """Refuse a local folder, which need not exist yet, on a disk with fewer free bytes."""
    if not folder.is_local:
        return
    path = Path(folder.url)
    nearest_existing = next(place for place in (path, *path.parents) if place.exists())
    free = shutil.disk_usage(nearest_existing).free
    if 0 < free < size:  # some network file systems always report 0
        raise UserError(
            f"{what} needs {size / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. {fix}"
        )
