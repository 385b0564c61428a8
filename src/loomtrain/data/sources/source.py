"""Where rows come from: files, a `save_to_disk` folder, or a Hub data set."""

import glob
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from loomtrain.data.sources import readers
from loomtrain.data.sources.csv import Dialect, read_delimited
from loomtrain.data.sources.readers import Row
from loomtrain.errors import UserError, short_list
from loomtrain.utils.files import cached, file_digest

_SPLIT_NAMES = {"train": ["train"], "validation": ["validation", "valid", "val", "dev", "test"]}
_TEXT_SUFFIXES = ("", ".txt", ".text", ".raw", ".md", ".rst", ".tokens", ".train", ".valid", ".test")
_READERS = dict.fromkeys((".json", ".jsonl", ".ndjson"), readers.read_json) | {".parquet": readers.read_parquet}


@dataclass(frozen=True)
class Source:
    location: str
    split: str = "train"  # which to take from a saved DatasetDict
    limit: int | None = None
    dialect: Dialect = Dialect()

    def rows(self) -> Iterator[Row]:
        return islice(self._rows(), self.limit)

    def first(self) -> Row:
        for row in self.rows():
            return row
        raise UserError(f"{self.location} has no rows. Name a file that holds data.")

    def cache_key(self) -> Any:
        """All that decides the rows, for a cache key: content, not names or dates."""
        dataset = self.dataset
        files = self._files if dataset is None else [Path(file["filename"]) for file in dataset.cache_files]
        names = None if dataset is None else str(dataset.features)
        return [[(file.suffix, file_digest(file)) for file in files], names, self.limit, vars(self.dialect)]

    def used_keys(self) -> set[str]:
        """The settings that have a say in these rows."""
        tables = self.dataset is None and any(map(self._is_table, self._files))
        return {"data.dev_choose_samples", *["data.column_names", "data.delimiter", "data.quoting"] * tables}

    def notices(self) -> list[str]:
        """Which files are read, where the location does not say."""
        if self.dataset is not None or self.location.startswith("builtin:") or Path(self.location).is_file():
            return []
        return [f"Read from {self.location}: {short_list(file.name for file in self._files)}."]

    def corrections(self) -> list[str]:
        """How these rows may differ from those that version 0.1 read."""
        return []

    def _is_table(self, file: Path) -> bool:
        suffix = file.suffix.lower()
        declared = bool(self.dialect.columns or self.dialect.delimiter)
        return suffix in (".csv", ".tsv") or (declared and suffix not in _READERS)

    def class_names(self, column: str) -> list[str] | None:
        """The names of a `ClassLabel` column."""
        if self.dataset is not None:
            return getattr(self.dataset.features.get(column), "names", None)
        return readers.parquet_class_names(self._files[0], column) if self._files[0].suffix == ".parquet" else None

    @cached_property
    def dataset(self) -> Any:
        """The `datasets.Dataset`, if it is one."""
        if self.location.startswith("hub:"):
            return _from_hub(self.location)
        folder = Path(self.location)
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            found = [name for name in _SPLIT_NAMES[self.split] if name in splits]
            if not found:
                raise UserError(f"{folder} has no {self.split} split. Name one of its folders: {short_list(splits)}.")
            return replace(self, location=str(folder / found[0])).dataset
        if not (folder / "state.json").is_file():
            return None
        from datasets import load_from_disk

        try:
            return load_from_disk(str(folder))
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise UserError(f"{folder} cannot be read ({error}). Write it again with save_to_disk.") from error

    @cached_property
    def _files(self) -> list[Path]:
        if self.location.startswith("builtin:"):
            return [_builtin(self.location)]
        path = Path(self.location)
        pattern = f"{glob.escape(self.location)}/*" if path.is_dir() else self.location
        found = [path] if path.is_file() else map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
        if files := [file for file in found if file.is_file()]:
            return files
        raise UserError(f"{self.location} holds no files. Name a file, a glob or a save_to_disk folder.")

    def _rows(self) -> Iterator[Row]:
        if self.dataset is not None:
            yield from readers.read_tables(self.location, self.dataset.with_format("arrow").iter(readers.ROWS_AT_ONCE))
            return
        for file in self._files:
            suffix = file.suffix.lower()
            if suffix in _READERS:
                yield from _READERS[suffix](file)
            elif self._is_table(file):
                yield from read_delimited(file, self.dialect)
            elif suffix in _TEXT_SUFFIXES or suffix[1:].isdigit():
                yield from readers.read_text(file)
            else:
                raise UserError(f"{file} has an unsupported file type. Save it as .txt, .csv, .jsonl or .parquet.")


def _from_hub(location: str) -> Any:
    parts = location.split(":")[1:]
    if len(parts) not in (2, 3) or not all(parts):
        raise UserError(f"{location} does not name a Hub data set. Write hub:NAME:SPLIT or hub:NAME:SUBSET:SPLIT.")
    if "[" in parts[-1] or "]" in parts[-1]:
        raise UserError(f"{location} slices a split. Name all of it, and keep its start with data.dev_choose_samples.")
    from datasets import load_dataset

    try:
        return load_dataset(*parts[:-1], split=parts[-1])
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{location} did not load ({reason}). Check the name, or name a local file.") from error


def _builtin(location: str) -> Path:
    if location != "builtin:python_docs":
        raise UserError(f"{location} is not built in. Use builtin:python_docs.")
    from pydoc_data.topics import topics

    # Few enough for a small model to learn much of them in a minute.
    text = "\n".join("\n".join(dict.fromkeys(topics.values())).split("\n")[:4000])

    def write(folder: Path) -> None:
        (folder / "python_docs.txt").write_text(text, encoding="utf-8")

    return cached("builtin", text, write) / "python_docs.txt"
