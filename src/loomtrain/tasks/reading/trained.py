"""What weights have been trained on, as the keys of rows and of passages.

A run keeps these, so that none of its rows is scored later: not after its files have moved or
changed, and not by a run that begins from its weights.

A file is named TASK.KIND.DIGEST. It holds the run's common prompt, or -1, and then the keys. Only
the same task's count, since a model that has read a text has not learned its label.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash

from loomtrain.config import Config
from loomtrain.data import Source
from loomtrain.data.keys import KEY_TYPE, found_among, mapped
from loomtrain.data.passages import keys_for_comparing
from loomtrain.data.token_stream import TokenBlocks
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.tasks.reading.reader import Reader
from loomtrain.tasks.reading.row_keys import RowKeys
from loomtrain.utils.files import cached, digest

_NO_PROMPT = -1
_MOST_TOKENS = 1 << 28  # beyond this, one more pass over the data would hold up the start

_Kind = Literal["rows", "passages"]


@dataclass(frozen=True)
class History:
    """What a run's weights had been trained on before this command."""

    files: tuple[Path, ...] = ()
    # They are only scored, and the files tell all. Today's training data then has no say.
    is_whole: bool = False

    def has_rows_of(self, reader: Reader, source: Source) -> np.ndarray | None:
        """Return for each row of a table whether it was trained on, or None if no row was."""
        is_trained = None
        for values in self._read(reader.config, "rows"):
            common_prompt = None if values[0] == _NO_PROMPT else int(values[0])
            is_found = found_among(RowKeys(reader, common_prompt).of(source), [values[1:]])
            is_trained = is_found if is_trained is None else is_trained | is_found
        return is_trained

    def passage_keys(self, config: Config) -> list[np.ndarray]:
        return [values[1:] for values in self._read(config, "passages")]

    def share_of_text_in(self, earlier: "History", config: Config) -> float:
        """Return the share of its passages that the earlier history has too."""
        own = self.passage_keys(config)
        if not own:
            return 0.0
        return float(found_among(np.concatenate(own), earlier.passage_keys(config)).mean())

    def _read(self, config: Config, kind: _Kind) -> Iterator[np.ndarray]:
        for path in self.files:
            if path.name.startswith(_prefix(config, kind)):
                yield mapped(path)


def is_file_of_keys(path: Path) -> bool:
    """Return whether a file can be read as keys. It may be a stranger's, or be cut short."""
    if path.is_symlink() or not path.is_file():
        return False
    size = path.stat().st_size
    return size > 0 and size % KEY_TYPE.itemsize == 0


@dataclass(frozen=True)
class TrainingSet:
    """The training sources, as far as a run trains on them."""

    tables: dict[Source, np.ndarray | None]  # each with which of its rows; None for all
    texts: list[TokenBlocks]
    row_keys: RowKeys | None = None  # if they have been made already

    def files_of_keys(self, reader: Reader) -> tuple[Path, ...]:
        """Put the keys into the cache, and return their files. Very large data has none."""
        findings = reader.findings
        if sum(findings.token_counts.values()) > _MOST_TOKENS:
            return ()
        files = []
        if self.tables:
            row_keys = self.row_keys or RowKeys.for_training(reader, list(self.tables))
            keys = [_chosen(row_keys.of(source), rows) for source, rows in self.tables.items()]
            files.append(_stored(reader.config, "rows", keys, row_keys.common_prompt))
        if self.texts:
            passages = keys_for_comparing([text.cache for text in self.texts])
            files.append(_stored(reader.config, "passages", passages, common_prompt=None))
        return tuple(files)


def _chosen(keys: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return np.array(keys) if rows is None else keys[rows]  # a copy, since a map keeps its file open


def _stored(
    config: Config, kind: _Kind, keys: Iterable[np.ndarray], common_prompt: int | None
) -> Path:
    first = _NO_PROMPT if common_prompt is None else common_prompt
    distinct = np.unique(np.concatenate([np.array(part) for part in keys]))
    content = np.append(first, distinct).astype(KEY_TYPE).tobytes()
    name = _prefix(config, kind) + xxhash.xxh3_64_hexdigest(content)
    return cached("trained", [name], partial(_write, name, content)) / name


def _write(name: str, content: bytes, folder: Path) -> None:
    (folder / name).write_bytes(content)


def _prefix(config: Config, kind: _Kind) -> str:
    task = digest(task_spec_of(config).name)[:8]  # a user's task may have any name
    return f"{task}.{kind}."
