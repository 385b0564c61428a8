"""Whether the files that a config names as its data and its tokenizer are there."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from loomtrain.config.schema import Config
from loomtrain.config.values import shown
from loomtrain.resolve.sources import train_sources_of, validation_sources_of
from loomtrain.specs import named_data
from loomtrain.utils.globs import expand


def data_problems(
    config: Config, needed: Literal["train_dir", "val_dir", ""] = "train_dir"
) -> Iterator[str]:
    """Yield the problems with the data. `needed` names the setting that the command requires."""
    data = config.data
    prefixes = [entry for entry in data.data_prefix or () if isinstance(entry, str)]
    if prefixes:
        yield from _megatron_problems(config, prefixes)
    yield from _tokenizer_problems(config)

    # Where training data is enough, a part of it can be held out and scored.
    has_what_is_needed = prefixes or data.train_dir or (needed == "val_dir" and data.val_dir)
    if needed and not has_what_is_needed:
        yield f"data.{needed} is not set. Name a file, a folder or hub:NAME:SPLIT."

    # Scoring reads the training data too, to leave out the rows that were trained on.
    hint = ""
    if needed == "val_dir" and data.val_dir:
        hint = " To score data.val_dir without it, add data.train_dir=null."
    for source in train_sources_of(config):
        for problem in _source_problems("data.train_dir", source.location):
            yield problem + hint
    if config.trainer.limit_val_batches > 0:
        for location in validation_sources_of(config).values():
            yield from _source_problems("data.val_dir", location)


def _megatron_problems(config: Config, prefixes: list[str]) -> Iterator[str]:
    for prefix in prefixes:
        for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
            if not path.is_file():
                yield (
                    f"data.data_prefix names {path}, which does not exist. "
                    "Give the path without .bin or .idx."
                )
    if config.data.train_dir or config.data.val_dir:
        yield "data.data_prefix and data.train_dir or val_dir are both set. Set one kind to null."


def _tokenizer_problems(config: Config) -> Iterator[str]:
    tokenizer = config.data.tokenizer
    if tokenizer.vocab_file or tokenizer.merge_file:
        files = {"vocab_file": tokenizer.vocab_file, "merge_file": tokenizer.merge_file}
        for name, file in files.items():
            if file is None or not Path(file).is_file():
                yield (
                    f"data.tokenizer.{name}={shown(file)} does not exist. "
                    "Name both of GPT-2's files."
                )

    if tokenizer.type is None:
        return
    is_a_path = Path(tokenizer.type).is_absolute() or tokenizer.type.endswith(".model")
    if is_a_path and not Path(tokenizer.type).exists():
        yield (
            f"data.tokenizer.type={tokenizer.type} does not exist. "
            "Name a folder, a .model file or a Hub name."
        )


def _source_problems(key: str, location: str) -> Iterator[str]:
    if named_data.is_named(location):
        return
    path = Path(location)
    if not path.exists() and not expand(location):
        yield (
            f"{key}={location} does not exist. Check the path; a Hub set is written hub:NAME:SPLIT."
        )
    elif path.is_file() and path.stat().st_size == 0:
        yield f"{key}={location} is empty. Name a file that holds data."
