"""Which files of a folder make up a split.

The names are those that `datasets` knows. Unlike its patterns, these rules ignore letter case,
never train on a file that also names a held-out split, and ask where a corpus merely has a title
with such a word in it.
"""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from loomtrain.data.sources.readers import lines
from loomtrain.errors import UserError, short_list
from loomtrain.utils.globs import expand

HELD_OUT = ("validation", "test")

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_ALTERNATIVES = {split: "|".join(words) for split, words in _WORDS.items()}
_ANY_SPLIT = "|".join(_ALTERNATIVES.values())
_NAMES_SPLIT = {
    split: re.compile(rf"(^|[-._ \d/])({words})($|[-._ \d/])", re.I)
    for split, words in _ALTERNATIVES.items()
}
# Such as test-00000-of-00002.csv, but not the_acid_test.txt.
_NAMES_ONLY_A_SPLIT = re.compile(rf"({_ANY_SPLIT})([-_\d]|of)*(\..*)?", re.I)
_DESCRIBES_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|(config|state|dataset_(infos?|dict))\.json"
    r"|_success|_(common_)?metadata",
    re.I,
)
_CARD_HEADER = re.compile(r"\s*---\n(?P<yaml>.*?)\n---", re.S)


def files_under(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, and through links.

    Hidden files, and folders such as `__pycache__`, are not data.
    """
    seen = set()
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_listing, followlinks=True):
        real_path = Path(parent).resolve()
        if real_path in seen:  # through a link, which may lead in a circle
            subfolders.clear()
            continue
        seen.add(real_path)

        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__")))
        for name in names:
            if not name.startswith("."):
                yield Path(parent, name)


def _refuse_listing(error: OSError) -> None:
    raise UserError(
        f"{error.filename} cannot be listed: {error.strerror}. Make it readable, or move it."
    )


def matches(pattern: str) -> list[Path]:
    """Return the files that a glob matches, in order."""
    return [path for path in expand(pattern) if not path.is_dir()]


def describes_data(path: Path) -> bool:
    """Return whether this is a README, a license or the like, and not data itself."""
    return _DESCRIBES_DATA.fullmatch(path.name) is not None


def split_of(name: str) -> str | None:
    """Return the split that a name such as `wiki.valid.raw` speaks of.

    Of several, a held-out one wins, so that it is never trained on.
    """
    for split in ("test", "validation", "train"):
        if _NAMES_SPLIT[split].search(name):
            return split
    return None


def pick(names: list[str], wanted: str) -> str | None:
    """Choose among the names of splits the one to train on, or else the one to validate on."""
    splits = ("train",) if wanted == "train" else HELD_OUT
    for split in splits:
        for word in _WORDS[split]:
            if word in names:
                return word
    return None


def held_out_among(files: list[Path]) -> list[Path]:
    """Return those of the training files, by their relative paths, that are held-out splits."""
    splits = {file: split_of(file.parent.as_posix()) or split_of(file.name) for file in files}
    held_out = [file for file in files if splits[file] in HELD_OUT]
    if len(held_out) == len(files):  # then the user has chosen them
        return []

    unnamed = [file for file in files if splits[file] is None]
    if _is_corpus(len(unnamed), named=len(files) - len(unnamed)):
        return [file for file in held_out if _NAMES_ONLY_A_SPLIT.fullmatch(file.parts[0])]
    return held_out


def _is_corpus(unnamed: int, named: int) -> bool:
    """Return whether so many files name no split that "test" may be just a word in a title."""
    return unnamed > max(2, named)


def files_of_split(folder: Path, files: list[Path], wanted: str) -> list[Path]:
    """Choose a split's files as the folder's card lists them, or else by their names."""
    listed = _splits_in_card(folder)
    if not listed:
        return _files_named_as_split(folder, files, wanted)

    name = pick(list(listed), wanted)
    if name is None:
        raise UserError(f"{folder}/README.md lists no {wanted} split. Name the files with a glob.")
    chosen = []
    for pattern in listed[name]:
        chosen += matches(_glob_in(folder, pattern))
    return chosen


def _files_named_as_split(folder: Path, files: list[Path], wanted: str) -> list[Path]:
    """Go by the names of the subfolders if any names a split, and else by those of the files."""
    splits = {file: split_of(file.parent.relative_to(folder).as_posix()) for file in files}
    if not any(splits.values()):
        splits = {file: split_of(file.name) for file in files}
    name = pick([split for split in splits.values() if split], wanted)
    unnamed = [file for file in files if splits[file] is None]

    if name is None:
        if unnamed:
            return unnamed
        if wanted != "train" or not files:
            return files  # `datasets` calls any lone split "train"
        present = short_list(file.relative_to(folder) for file in files)
        raise UserError(
            f"{folder} has no {wanted} split, only {present}. "
            f"To use them anyway, name them with a glob: {_glob_in(folder, '**')}"
        )

    chosen = [file for file in files if splits[file] == name]
    alike = [file for file in unnamed if file.suffix == chosen[0].suffix]
    if _is_corpus(len(alike), named=len(files) - len(unnamed)):
        raise UserError(
            f"In {folder}, {chosen[0].relative_to(folder)} is named like the {name} split, but "
            f"{len(alike):,} other files name none. Name the split's own files, or all of them "
            f"with a glob: {_glob_in(folder, '**')}"
        )
    return chosen


def _glob_in(folder: Path, pattern: str) -> str:
    return f"{glob.escape(str(folder))}/{pattern}"


def _splits_in_card(folder: Path) -> dict[str, list[str]]:
    """Return the patterns of each split, from `configs` at the head of a data set's README.md."""
    card = folder / "README.md"
    if not card.is_file():
        return {}
    header = _CARD_HEADER.match("".join(lines(card)))
    if not header or "data_files" not in header["yaml"]:
        return {}
    try:
        subsets = yaml.safe_load(header["yaml"])["configs"]
        return _splits_of_subset(_default_subset(subsets, folder))
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"The configs in {card} cannot be read. Name the data's files with a glob."
        ) from error


def _default_subset(subsets: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
    defaults = [
        subset for subset in subsets if subset.get("default") or subset["config_name"] == "default"
    ]
    candidates = defaults or subsets
    if len(candidates) > 1:
        names = short_list(subset["config_name"] for subset in subsets)
        raise UserError(
            f"{folder} holds several subsets: {names}. Name the folder or the files of one of them."
        )
    return candidates[0]


def _splits_of_subset(subset: dict[str, Any]) -> dict[str, list[str]]:
    entries = _as_list(subset["data_files"])
    if all(isinstance(entry, str) for entry in entries):
        entries = [{"split": "train", "path": entries}]

    data_dir = Path(subset.get("data_dir", ""))
    patterns = {}
    for entry in entries:
        patterns[entry["split"]] = [str(data_dir / path) for path in _as_list(entry["path"])]
    return patterns


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
