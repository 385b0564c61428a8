"""Local files that several processes share: the cache, and atomic writes."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock

from loomtrain.errors import RunError, UserError

_LARGE_FILE = 8 * 2**20  # bytes
_CLOCK_TICK = 2  # seconds; the coarsest that a file system's timestamps may be
_CONTENTS = ".contents"  # the suffix of the file that lists what a cache entry holds
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# The errors of safetensors, tokenizers and `copytree` have the system's number only in their text.
_REPORTED_NUMBER = re.compile(r"(?:os error|Errno) (\d+)")


class DiskFullError(RunError, OSError):
    """A write that found no room. Code that can do without the file catches it as any OSError."""

    def __str__(self) -> str:
        return f"{self.filename} could not be written: {self.strerror}. Free some space there."


def cache_root() -> Path:
    named = os.environ.get("LOOMTRAIN_CACHE")
    if named:
        return Path(named).absolute()
    users_caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(users_caches, "loomtrain").absolute()


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if the disk is full. The error of a write to an open file names none."""
    try:
        yield
    except (RunError, UserError):  # which has its message already
        raise
    except Exception as error:
        number = _error_number(error)
        if number is None or number not in _NO_ROOM:
            raise
        raise DiskFullError(number, os.strerror(number), str(path)) from error


def _error_number(error: Exception) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    reported = _REPORTED_NUMBER.search(str(error))
    return int(reported[1]) if reported else None


def atomic_write(path: Path, text: str) -> None:
    """Replace a file with the whole text, or leave it as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path):
            draft.write_text(text, encoding="utf-8")
            sync(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the place of `path` only once it is complete."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(path):
            draft.mkdir(parents=True)
            yield draft
            for file in draft.rglob("*"):
                sync(file)
            shutil.rmtree(path, ignore_errors=True)
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    """Hash a file's content.

    A large file's hash is cached until the file changes, so that one process reads it, once.
    """
    status = path.stat()
    may_change_unnoticed = time.time() - status.st_ctime < _CLOCK_TICK
    if status.st_size < _LARGE_FILE or may_change_unnoticed:
        return _hash_file(path)

    def store(folder: Path) -> None:
        (folder / "digest").write_text(_hash_file(path))

    version = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return (cached("checksums", version, store) / "digest").read_text()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def cached(kind: str, cache_key: Any, make: Callable[[Path], Any]) -> Path:
    """Return the cache's folder for `cache_key`. One process fills it with `make`; others wait."""
    folder = cache_root() / kind / digest(cache_key)
    if _is_complete(folder):
        return folder

    lock = FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise _unwritable_cache(error) from error

    try:
        if not _is_complete(folder):
            with atomic_folder(folder) as draft:
                make(draft)
                atomic_write(folder.with_suffix(_CONTENTS), json.dumps(_contents_of(draft)))
    except DiskFullError as error:  # other errors may be those of the inputs
        raise _unwritable_cache(error) from error
    finally:
        lock.release()
    return folder


def _unwritable_cache(error: OSError) -> UserError:
    if error.errno in _NO_ROOM:
        return UserError(
            f"The cache {cache_root()} is full. Free some space, or move it: LOOMTRAIN_CACHE=DIR"
        )
    return UserError(
        f"The cache {cache_root()} cannot be written ({error.strerror}). "
        "Name another folder: LOOMTRAIN_CACHE=DIR"
    )


class _StoredFile(NamedTuple):
    size: int
    written: int  # its time of modification, in nanoseconds
    digest: str


def _contents_of(folder: Path) -> dict[str, _StoredFile]:
    contents = {}
    for name, path in _files_in(folder).items():
        status = path.stat()
        contents[name] = _StoredFile(status.st_size, status.st_mtime_ns, _hash_file(path))
    return contents


def _files_in(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def _is_complete(folder: Path) -> bool:
    """Check that an entry has the files that it was written with.

    A cluster's clean-up script, an interrupted copy or a crash may have removed some, cut them
    short or filled them with zeros. A run would then train on other tokens, or load broken code.
    """
    try:
        contents = json.loads(folder.with_suffix(_CONTENTS).read_bytes())
        files = _files_in(folder)
        if not folder.is_dir() or set(files) != set(contents):
            return False
        return all(_is_intact(path, _StoredFile(*contents[name])) for name, path in files.items())
    except (OSError, ValueError, TypeError):  # the list itself may be damaged
        return False


def _is_intact(path: Path, stored: _StoredFile) -> bool:
    status = path.stat()
    if status.st_size != stored.size:
        return False
    # Every rank asks at every start, so a large file is read only if it has been written to since.
    if stored.size >= _LARGE_FILE and status.st_mtime_ns == stored.written:
        return True
    return file_digest(path) == stored.digest
