"""Where rows come from: files, a `save_to_disk` folder, or a Hub data set."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources import folders, formats, named
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.sources.readers import suffix_of
from loomtrain.data.sources.row import Row
from loomtrain.errors import UserError, short_list
from loomtrain.specs import named_data
from loomtrain.utils.files import file_digest
from loomtrain.utils.globs import expand
from loomtrain.utils.repositories import NO_COMMITS, Commits
from loomtrain.utils.rng import derive_seed

if TYPE_CHECKING:
    from datasets import Dataset

_PART_BYTES = 1 << 20  # smaller files are cached together, about this much at a time


@dataclass(frozen=True)
class Source:
    """One value of `data.train_dir` or `data.val_dir`, and the rows that it stands for."""

    location: str  # a file, a glob, a folder, `hub:...` or `builtin:...`
    split: str = "train"  # which to take from a folder that has several
    limit: int | None = None  # on its rows
    dialect: Dialect = Dialect()
    held_out: tuple["Source", ...] = ()  # whose files are not read
    number: int = 0  # among the sources of its split
    only: tuple[Path, ...] = ()  # the files, if this is one of another source's `parts`
    keeps_empty_rows: bool = False  # of a table. A prediction answers them; training skips them.
    commits: Commits = NO_COMMITS  # the run's, for a Hub data set

    @property
    def name(self) -> str:
        """The name that its digests are stored under: train, train1, train2 and so on."""
        if self.number == 0:
            return self.split
        return f"{self.split}{self.number}"

    @property
    def unselected(self) -> "Source":
        """The source with all of its rows. It differs from this one only for a `Selection`."""
        return self

    def rows(self, diagnostics: Diagnostics | None = None) -> Iterator[Row]:
        """Yield the rows in order, and report what is odd about them to `diagnostics`."""
        return islice(self._all_rows(diagnostics or Diagnostics()), self.limit)

    def first(self) -> Row:
        for row in self.rows():
            return row
        raise UserError(f"{self.location} has no rows. Name a file that holds data.")

    def parts(self) -> list["Source"]:
        """Return sources that give its rows end to end: a large file each, or several small ones.

        The files of a part are either all plain text, or none is.
        """
        if self.limit is not None or len(self.files) < 2:
            return [self]
        parts = []
        for _, alike in groupby(self.files, self.is_plain_text):
            for files in _in_parts(list(alike)):
                parts.append(replace(self, location=str(files[0]), only=tuple(files)))
        return parts

    def cache_key(self) -> object:
        """Return all that decides the rows: the files' content, not their names or dates."""
        features = None if self.dataset is None else str(self.dataset.features)
        try:
            files = [(suffix_of(file), file.suffix, file_digest(file)) for file in self.files]
        except PermissionError as error:
            raise UserError(
                f"{error.filename} cannot be read: {error.strerror}. Make it readable."
            ) from error
        return [files, features, self.limit, asdict(self.dialect), self.keeps_empty_rows]

    def used_keys(self) -> set[str]:
        """Return the settings that have a say in these rows."""
        keys = {"data.dev_choose_samples"}
        if self.dataset is None and any(self.is_table(file) for file in self.files):
            keys |= {"data.column_names", "data.delimiter", "data.quoting"}
        return keys

    def is_table(self, file: Path) -> bool:
        return formats.is_table(file, self.dialect)

    def is_plain_text(self, file: Path) -> bool:
        return formats.format_of(file, self.dialect) is formats.Format.TEXT

    @cached_property
    def dataset(self) -> "Dataset | None":
        """The data set, if the rows come through `datasets` and not from files that we read."""
        if self.location.startswith(named_data.HUB):
            from loomtrain.data.sources import hub_splits  # `datasets` is slow to load

            return hub_splits.load_from_hub(self.location, self.commits)
        if self.saved_folder:
            return named.load_saved(self.saved_folder)
        return None

    @cached_property
    def saved_folder(self) -> Path | None:
        """The split's folder, if the location was written by `save_to_disk`."""
        return named.find_saved_split(Path(self.location), self.split)

    @cached_property
    def covered_files(self) -> list[Path]:
        """Every file that the location covers, whether or not it is read."""
        if self.location.startswith(named_data.BUILTIN):
            return [named.builtin_file(self.location)]
        path = Path(self.location)
        if path.is_dir():
            return sorted(folders.files_under(path), key=str)
        if path.is_file():
            return [path]
        return folders.matches(self.location)

    @cached_property
    def files(self) -> list[Path]:
        """The files that are read, in order."""
        if self.only:
            return list(self.only)
        if self.dataset is not None:
            return [Path(file["filename"]) for file in self.dataset.cache_files]

        files = self._choose_files()
        for file in files:
            if not file.exists():
                raise UserError(
                    f"{file} links to {file.readlink()}, which is missing. Mend or remove it."
                )
        if not files:
            others = f", only {self.name_files(self.covered_files)}" if self.covered_files else ""
            raise UserError(
                f"{self.location} holds no files of data{others}. "
                "Name a file, a glob or a folder of data."
            )
        return files

    def name_files(self, files: list[Path]) -> str:
        """List some of the covered files for a message, without the folder that all share."""
        root = os.path.commonpath([file.parent for file in self.covered_files]) or "."
        return short_list([os.path.relpath(file, root) for file in files], most=8)

    def _choose_files(self) -> list[Path]:
        path = Path(self.location)
        # A file that the user names by itself is data, even if it is called README.md.
        files = [
            file for file in self.covered_files if file == path or not folders.describes_data(file)
        ]
        not_held_out = [file for file in files if not self._is_held_out(file)]
        if not_held_out:
            files = not_held_out
        if not path.is_dir():
            return files
        supported = [file for file in files if formats.is_supported(file, self.dialect)]
        return folders.files_of_split(path, supported, self.split)

    def _is_held_out(self, file: Path) -> bool:
        if not self._held_out_files or not file.exists():
            return False
        return _identity(file) in self._held_out_files

    @cached_property
    def _held_out_files(self) -> set[tuple[int, int]]:
        identities: set[tuple[int, int]] = set()
        for source in self.held_out:
            # A Hub's files are not among ours, and data that is never scored need not exist.
            if _is_on_disk(source.location):
                identities.update(_identity(file) for file in source.files)
        return identities

    def _all_rows(self, diagnostics: Diagnostics) -> Iterator[Row]:
        if self.dataset is None:
            for file in self.files:
                yield from formats.read_file(file, self.dialect, diagnostics, self.keeps_empty_rows)
            return

        from loomtrain.data.sources import arrow  # pyarrow is slow to load

        yield from arrow.read_dataset(self.location, self.dataset)


def _in_parts(files: list[Path]) -> list[list[Path]]:
    """Group small files, and leave each large one alone.

    A small file's own name and size decide whether it ends a part, so a new file leaves the other
    parts as they are.
    """
    parts: list[list[Path]] = []
    part_has_ended = True
    for file in files:
        size = file.stat().st_size
        if part_has_ended or size >= _PART_BYTES:
            parts.append([])
        parts[-1].append(file)
        part_has_ended = derive_seed(file.name) % _PART_BYTES < size
    return parts


def _is_on_disk(location: str) -> bool:
    return Path(location).exists() or bool(expand(location))


def _identity(file: Path) -> tuple[int, int]:
    """Return what is the same for a file through any link."""
    status = file.stat()
    return status.st_dev, status.st_ino
