"""Data that is named rather than listed as files: `builtin:` and `save_to_disk`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from loomtrain.data.sources import folders
from loomtrain.errors import UserError, short_list
from loomtrain.specs import named_data
from loomtrain.utils.files import cached

if TYPE_CHECKING:
    from datasets import Dataset

_BUILTIN_LINES = 4000  # few enough for a small model to learn much of them in a minute


def find_saved_split(folder: Path, split: str) -> Path | None:
    """Return the `save_to_disk` folder to read for a split, or None if this is no such folder."""
    index = folder / "dataset_dict.json"
    if not index.is_file():
        return folder if (folder / "state.json").is_file() else None

    splits = json.loads(index.read_bytes())["splits"]
    name = folders.pick(splits, split)
    if name is None:
        raise UserError(
            f"{folder} has no {split} split. Name one of its folders: {short_list(splits)}."
        )
    return folder / name


def load_saved(folder: Path) -> "Dataset":
    from datasets import load_from_disk

    try:
        return load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"{folder} cannot be read ({error}). Write it again with save_to_disk."
        ) from error


def builtin_file(location: str) -> Path:
    """Return a text file made from the documentation that comes with Python."""
    if location != named_data.PYTHON_DOCS:
        raise UserError(f"{location} is not built in. Use {named_data.PYTHON_DOCS}.")

    from pydoc_data.topics import topics

    distinct_topics = dict.fromkeys(topics.values())
    lines = "\n".join(distinct_topics).split("\n")
    text = "\n".join(lines[:_BUILTIN_LINES])

    def write(folder: Path) -> None:
        (folder / "python_docs.txt").write_text(text, encoding="utf-8")

    return cached("builtin", text, write) / "python_docs.txt"
