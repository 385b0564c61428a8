"""Local files that several processes share: the cache, and atomic writes."""

import fcntl
import json
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

_BLOCK = 1 << 23


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loomtrain"
    return Path(os.environ.get("LOOMTRAIN_CACHE") or default).absolute()


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def direct_writer(descriptor: int) -> Iterator[Callable[[Any], None]]:
    """Yield a function that appends bytes, and sync them at the end.

    Whole blocks go past the page cache where the file system allows it, which takes a tenth of the processor time.
    """
    block, filled = memoryview(mmap.mmap(-1, _BLOCK)), 0  # a map is aligned, as direct writes must be
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)

    def flush() -> None:
        nonlocal filled
        done = 0
        if filled == _BLOCK:
            with suppress(OSError):  # a real error comes again below
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
                done = os.write(descriptor, block)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        while done < filled:
            done += os.write(descriptor, block[done:filled])
        filled = 0

    def append(content: Any) -> None:
        nonlocal filled
        rest = memoryview(content)
        while rest:
            part, rest = rest[: _BLOCK - filled], rest[_BLOCK - filled :]
            block[filled : filled + len(part)] = part
            filled += len(part)
            if filled == _BLOCK:
                flush()

    yield append
    flush()
    os.fsync(descriptor)


def atomic_write(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the place of `path` only once it is complete."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            sync(file)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    """A hash of the content. It is remembered until the file changes, so a large corpus is read once."""
    stat = path.stat()
    memo = cache_root() / "digests" / digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    if memo.exists():
        return memo.read_text()
    content = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            content.update(chunk)
    if time.time() - stat.st_ctime > 2:  # a file this fresh could change again within one tick of its clock
        memo.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(memo, content.hexdigest())
    return content.hexdigest()


def cached(kind: str, cache_key: Any, make: Callable[[Path], None]) -> Path:
    """The cache's folder for `cache_key`. One process fills it through `make`; the others wait."""
    folder = cache_root() / kind / digest(cache_key)
    if not folder.exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    make(draft)
    return folder
