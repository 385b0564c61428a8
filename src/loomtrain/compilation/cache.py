"""The cache of compiled graphs: zip files that are named by their content, and never change.

Each process compiles in a folder of its own, unpacked from those files. So the cache can be shared,
moved or kept on S3, and no killed process can leave a lock or half a library in it.
"""

import io
import json
import logging
import os
import tempfile
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from loomtrain.utils.files import cache_root, cached, digest
from loomtrain.utils.storage import Folder

logger = logging.getLogger(__name__)

# In a folder that `loomtrain compile` has filled, this file says what it was filled for.
_AHEAD = "compiled-ahead.json"


class GraphCache:
    """The folder of graphs for one `cache_key`, which is what those graphs depend on.

    The key only sorts graphs into folders. The compiler finds them by keys of its own.
    """

    def __init__(self, url: str | None, cache_key: dict[str, Any]) -> None:
        self.root = Folder(url or str(cache_root() / "graphs"))
        # Through JSON, so that it equals a stored key.
        self.cache_key: dict[str, Any] = json.loads(json.dumps(cache_key))
        self.folder = self.root / digest(self.cache_key)[:16]
        self._workspace: tempfile.TemporaryDirectory[str] | None = None
        self._published: set[Path] = set()  # the files of the workspace that the cache has

    def unpack(self) -> Path:
        """Copy the cached graphs into a new folder for this process, and return that folder."""
        self._workspace = tempfile.TemporaryDirectory(prefix="loomtrain-graphs-")
        try:
            for name in self._bundle_names():
                self._unpack_bundle(name)
        except OSError as error:
            logger.info(
                f"The compile cache {self.root} cannot be read ({error}), "
                "so graphs are compiled again."
            )
        self._published = self._workspace_files()
        return self._workspace_path

    def publish(self) -> None:
        """Add what has been compiled since the last call, as one bundle."""
        new_files = self._workspace_files() - self._published
        self._published |= new_files
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as bundle:
            for path in sorted(new_files):
                bundle.write(path, path.relative_to(self._workspace_path))
        content = buffer.getvalue()
        self._write_atomically(_bundle_name(content), content)

    def size(self) -> int:
        """Return the bytes that the bundles take."""
        return sum(len(self.folder.read(name)) for name in self._bundle_names())

    def mark_filled_ahead(self, config_name: str) -> None:
        marker = {"config": config_name, "cache_key": self.cache_key}
        self._write_atomically(_AHEAD, json.dumps(marker).encode())

    def explain_miss(self, config_name: str | None) -> str | None:
        """Say how this run differs from the nearest that was compiled ahead, if any was.

        With a `config_name`, only the runs of that config count.
        """
        keys = self._keys_compiled_ahead(config_name)
        if not keys:
            return None
        fewest_changes = min((self._changes_since(key) for key in keys), key=len)
        reason = "; ".join(fewest_changes)
        if not reason:
            reason = (
                "the cache is incomplete, or loomtrain, the compiler or its settings have changed"
            )
        return f"A graph was not in the cache that was compiled ahead: {reason}."

    def _keys_compiled_ahead(self, config_name: str | None) -> list[dict[str, Any]]:
        keys = []
        for name in self.root.names():
            folder = self.root / name
            if _AHEAD not in folder.names():
                continue
            marker = json.loads(folder.read(_AHEAD))
            if config_name is None or marker["config"] == config_name:
                keys.append(marker["cache_key"])
        return keys

    def _changes_since(self, earlier_key: dict[str, Any]) -> list[str]:
        changes = []
        for name, value in self.cache_key.items():
            earlier_value = earlier_key.get(name)
            if earlier_value != value:
                changes.append(f"{name} was {earlier_value} and is now {value}")
        return changes

    @property
    def _workspace_path(self) -> Path:
        assert self._workspace is not None, "the cache has not been unpacked"
        return Path(self._workspace.name)

    def _workspace_files(self) -> set[Path]:
        paths = self._workspace_path.rglob("*")
        return {path for path in paths if path.is_file() and path.suffix != ".lock"}

    def _bundle_names(self) -> list[str]:
        return [name for name in self.folder.names() if name.endswith(".zip")]

    def _unpack_bundle(self, name: str) -> None:
        source = self.folder
        if not self.folder.is_local:
            # One rank of each node fetches it, and the others wait for that copy.
            source = Folder(str(cached("fetched", name, partial(self._fetch, name))))
        content = source.read(name)
        if _bundle_name(content) == name:
            zipfile.ZipFile(io.BytesIO(content)).extractall(self._workspace_path)
            return

        logger.info(f"{self.folder / name} is corrupt, so its graph is compiled again.")
        with suppress(PermissionError):  # a shared cache may be read-only
            self.folder.remove(name)
        if not self.folder.is_local:
            source.remove()

    def _fetch(self, name: str, into: Path) -> None:
        (into / name).write_bytes(self.folder.read(name))

    def _write_atomically(self, name: str, content: bytes) -> None:
        if not self.folder.is_local:  # an object appears whole by itself
            self.folder.write_bytes(name, content)
            return
        draft = f".{os.urandom(8).hex()}"
        self.folder.write_bytes(draft, content)
        Path(self.folder.url, draft).replace(Path(self.folder.url, name))


def _bundle_name(content: bytes) -> str:
    return f"{xxhash.xxh3_128_hexdigest(content)}.zip"
