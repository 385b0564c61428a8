"""A folder on a disk or in an object store, through fsspec, with checksums and retries."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import xxhash

from loomtrain.errors import UserError
from loomtrain.utils.direct_writer import DirectWriter
from loomtrain.utils.fencing import Fence
from loomtrain.utils.files import sync

T = TypeVar("T")
Checksum = dict[str, Any]  # a file's size and checksum

_WAITS = (0.5, 1, 2, 4, 8)  # seconds between tries
_LASTING_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EFBIG,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
)
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")  # s3fs lets their errors through
_READ_SIZE = 16 * 2**20
_PARALLEL_DELETES = 16


def retried(action: Callable[[], T]) -> T:
    """Try again after an I/O error, unless waiting cannot help."""
    for wait in _WAITS:
        try:
            return action()
        except OSError as error:
            is_refused = isinstance(error, FileNotFoundError | PermissionError)
            if is_refused or error.errno in _LASTING_ERRORS:
                raise
            time.sleep(wait)
    return action()


@dataclass(frozen=True)
class Folder:
    """Checkpoints go through this, so that a disk and S3 need no code of their own."""

    url: str
    # A training job's, which is asked before each change here or in a subfolder.
    fence: Fence = field(default_factory=Fence, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url.rstrip('/')}/{name}", self.fence)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @contextmanager
    def _access(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """Yield the file system, and the path in it of that name."""
        protocol = "file" if self.is_local else self.url.partition("://")[0]
        try:
            system = fsspec.filesystem(protocol)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"{self.url} cannot be opened ({error}). For S3, install the `s3` extra."
            ) from error
        system.invalidate_cache()  # other ranks write here too
        try:
            yield system, (self / name).url.rstrip("/")
        except Exception as error:
            if type(error).__module__.startswith(_NETWORK_LIBRARIES):
                raise OSError(str(error)) from error
            raise

    def _with_retries(self, name: str, action: Callable[[Any, str], T]) -> T:
        def once() -> T:
            with self._access(name) as (system, path):
                return action(system, path)

        return retried(once)

    def names(self) -> list[str]:
        try:
            paths = self._with_retries("", lambda system, path: system.ls(path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def size(self, name: str) -> int:
        return self._with_retries(name, lambda system, path: system.size(path))

    def has(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.size(name) is not None
        return False

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._with_retries(
            name, lambda system, path: system.cat_file(path, start=start, end=stop)
        )

    def write(self, name: str, chunks: Callable[[], Iterable[Any]]) -> Checksum:
        """Write a file. `chunks` gives its bytes, and is called again for each try."""

        def write(system: Any, path: str) -> Checksum:
            # A rank can freeze just after it has asked the fence. So it first makes only a new
            # file, and asks again before it replaces one, which may be its successor's.
            try:
                return self._write_once(system, path, "xb", chunks())
            except (OSError, NotImplementedError) as error:
                if not _refuses_new_file(error):
                    raise
            return self._write_once(system, path, "wb", chunks())

        return self._with_retries(name, write)

    def _write_once(self, system: Any, path: str, mode: str, chunks: Iterable[Any]) -> Checksum:
        self.fence.exit_if_replaced()
        if not self.is_local:
            return self._upload(system.open(path, mode, autocommit=False), chunks)
        Path(self.url).mkdir(parents=True, exist_ok=True)
        with system.open(path, mode) as file:
            writer = DirectWriter(file.fileno())
            checksum = _checksum(chunks, writer.write)
            writer.finish()
        return checksum

    def _upload(self, file: Any, chunks: Iterable[Any]) -> Checksum:
        """Write an object. It appears only if all of it was sent, and this rank is not stale."""
        try:
            with file:
                checksum = _checksum(chunks, file.write)
            self.fence.exit_if_replaced()
            file.commit()
        except BaseException:
            with suppress(Exception):  # the first error is the one to tell
                file.discard()  # or the parts that were sent would be billed
            raise
        return checksum

    def write_bytes(self, name: str, content: bytes) -> Checksum:
        return self.write(name, lambda: [content])

    def checksum(self, name: str) -> Checksum:
        def read(system: Any, path: str) -> Checksum:
            with system.open(path, "rb") as file:
                return _checksum(iter(lambda: file.read(_READ_SIZE), b""))

        return self._with_retries(name, read)

    def remove(self, name: str = "") -> None:
        """Delete a file, or a folder with all that it holds."""

        def remove(system: Any, path: str) -> None:
            self.fence.exit_if_replaced()
            if self.is_local:
                system.rm(path, recursive=True)
            else:
                self._remove_objects(system, system.find(path))

        with suppress(FileNotFoundError):
            self._with_retries(name, remove)

    def remove_files(self, names: Sequence[str]) -> None:
        """Delete some of the folder's files, in no certain order."""

        def remove(system: Any, path: str) -> None:
            self._remove_objects(system, [f"{path}/{name}" for name in names])

        self._with_retries("", remove)

    def _remove_objects(self, system: Any, paths: list[str]) -> None:
        """Delete each by itself. `rm` reads `run[1]` as a pattern, and ignores S3's refusals."""

        def remove(path: str) -> None:
            self.fence.exit_if_replaced()
            with suppress(FileNotFoundError):
                system.rm_file(path)

        with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
            list(pool.map(remove, paths))

    def move(self, target: "Folder") -> None:
        """Rename the folder. On a disk that is atomic and durable; an object store copies."""
        self.fence.exit_if_replaced()
        if self.is_local:
            sync(Path(self.url))
            Path(self.url).rename(target.url)
            for parent in Path(target.url).parents[:2]:
                sync(parent)
            return

        def copy(system: Any, path: str) -> None:
            folder = system.info(path)["name"]  # as the store's listings spell it
            for file in system.find(path):  # `mv` too would read the path as a pattern
                self.fence.exit_if_replaced()
                system.cp_file(file, target.url + file.removeprefix(folder))

        self._with_retries("", copy)
        self.remove()


def _refuses_new_file(error: OSError | NotImplementedError) -> bool:
    """Return whether the file exists, or the store cannot make a write depend on that."""
    if isinstance(error, FileExistsError | NotImplementedError):
        return True
    return error.errno in (errno.EINVAL, errno.ENOSYS)  # s3fs's names for statuses 412 and 501


def _checksum(chunks: Iterable[Any], write: Callable[[Any], Any] | None = None) -> Checksum:
    """Hash and count the chunks, and pass each on to `write`."""
    checksum = xxhash.xxh3_128()
    size = 0
    for chunk in chunks:
        checksum.update(chunk)
        size += len(chunk)
        if write:
            write(chunk)
    return {"bytes": size, "xxh3_128": checksum.hexdigest()}
