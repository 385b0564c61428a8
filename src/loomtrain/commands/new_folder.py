"""The folder that `export` or `prepare` writes. Nothing that the user has there is replaced.

An export is made in a hidden scratch folder, which its process keeps locked. So the next export
can tell one that was killed from one that is running, and remove what the first has left.
"""

import json
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from loomtrain.errors import UserError
from loomtrain.utils.files import atomic_write

_SCRATCH_PREFIX = ".export-"
# In a scratch folder:
_DRAFT = "model"
_LOCK = "lock"
_RECORD = "loomtrain-export.json"  # the name of the folder that it is for, and what is moved there

_LAST_FILE = "config.json"  # it marks a whole model


def require_new(out: Path) -> Path:
    """Refuse a path that has anything in it, and return it resolved."""
    out_folder = out.resolve()
    _remove_killed_exports(out_folder)
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise UserError(f"{out} exists and is not empty. Name a new folder.")
    return out_folder


@contextmanager
def draft_for(out: Path) -> Iterator[Path]:
    """Yield a path at which to make a model's folder. It becomes `out` once it is complete."""
    # A folder that exists is kept: it may be a mount point, or a shell's working directory.
    existed = out.is_dir()
    out.parent.mkdir(parents=True, exist_ok=True)
    with _cleaning_up_on_sigterm(), _scratch_for(out, out if existed else out.parent) as scratch:
        yield scratch / _DRAFT

        if out.exists() and any(path != scratch for path in out.iterdir()):
            raise UserError(
                f"Something else has written to {out} during the export. Name a new folder."
            )
        if existed:
            _move_contents(scratch, out)
        else:
            (scratch / _DRAFT).rename(out)


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _scratch_for(out: Path, parent: Path) -> Iterator[Path]:
    scratch = parent / Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent)).name
    try:
        with FileLock(scratch / _LOCK):
            _write_record(scratch, out, moved={})
            yield scratch
    finally:
        _remove_scratch(scratch)


def _write_record(scratch: Path, out: Path, moved: dict[str, list[int]]) -> None:
    atomic_write(scratch / _RECORD, json.dumps({"out": out.name, "moved": moved}))


def _move_contents(scratch: Path, out: Path) -> None:
    last = scratch / _DRAFT / _LAST_FILE
    others = [path for path in last.parent.iterdir() if path != last]
    _write_record(scratch, out, moved={path.name: _identity(path) for path in others})
    for path in (*others, last):
        path.rename(out / path.name)


def _identity(path: Path) -> list[int]:
    """Return what a move keeps of a file, and what the user's file of that name would not have."""
    status = path.lstat()
    return [status.st_ino, status.st_mtime_ns]


def _remove_killed_exports(out: Path) -> None:
    pattern = f"{_SCRATCH_PREFIX}*/{_RECORD}"
    for record in [*out.glob(pattern), *out.parent.glob(pattern)]:
        scratch = record.parent
        with suppress(OSError):  # it may be another user's, or its export may just be ending
            is_for_out = json.loads(record.read_bytes())["out"] == out.name
            if is_for_out and not _is_in_use(scratch):
                _remove_scratch(scratch)


def _is_in_use(scratch: Path) -> bool:
    try:
        with FileLock(scratch / _LOCK, timeout=0):
            return False
    except Timeout:
        return True


def _remove_scratch(scratch: Path) -> None:
    """Remove a scratch folder. If only a part of its draft was moved out, that part goes too."""
    if (scratch / _DRAFT / _LAST_FILE).exists():
        moved = json.loads((scratch / _RECORD).read_bytes())["moved"]
        for path in scratch.parent.iterdir():
            if path.name in moved and _identity(path) == moved[path.name]:
                path.rename(scratch / _DRAFT / path.name)
    # The record goes last, so that a kill meanwhile leaves a folder that is still known as ours.
    shutil.rmtree(scratch / _DRAFT, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)
