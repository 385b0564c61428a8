"""Where a config's data and its tokenizer come from."""

import re
from typing import NamedTuple

from loomtrain.config.schema import Config
from loomtrain.errors import UserError
from loomtrain.utils.hub import ModelSource, model_source

_ONE_TO_THREE_NUMBERS = re.compile(r"\d+(\.\d+)?( *[,/] *\d+(\.\d+)?){0,2}")


class SourceShare(NamedTuple):
    """One source of a mixture. The shares of all sources sum to 1."""

    location: str
    share: float


class SplitShares(NamedTuple):
    """The shares of Megatron documents in each split. What is left over is not read."""

    train: float
    validation: float


def train_sources_of(config: Config) -> list[SourceShare]:
    """Return the sources that `data.train_dir` names."""
    sources = config.data.train_dir
    if not sources:
        return []
    if isinstance(sources, str):
        return [SourceShare(sources, 1.0)]
    total = sum(source.weight for source in sources)
    return [SourceShare(source.path, source.weight / total) for source in sources]


def validation_sources_of(config: Config) -> dict[str, str]:
    """Return the sources that `data.val_dir` names, by name. A lone source has the empty name."""
    sources = config.data.val_dir
    if not sources:
        return {}
    if isinstance(sources, str):
        return {"": sources}
    return sources


def blend_of(config: Config) -> list[SourceShare]:
    """Return the Megatron prefixes that `data.data_prefix` names."""
    entries = config.data.data_prefix or ()
    if len(entries) == 1:
        entries = (1.0, *entries)

    weights = [entry for entry in entries[0::2] if isinstance(entry, float)]
    prefixes = [entry for entry in entries[1::2] if isinstance(entry, str)]
    alternates = len(entries) == 2 * len(weights) == 2 * len(prefixes)
    if not alternates:
        raise UserError(
            f"data.data_prefix={list(entries)} must alternate weights and paths. "
            "Write [0.7, a, 0.3, b]."
        )

    total = sum(weights)
    return [
        SourceShare(prefix, weight / total)
        for prefix, weight in zip(prefixes, weights, strict=True)
    ]


def splits_of(config: Config) -> SplitShares:
    """Return the shares that `data.splits_string` gives."""
    text = config.data.splits_string
    mistake = f"data.splits_string={text} must be one to three numbers, such as 980,10,10."
    if not _ONE_TO_THREE_NUMBERS.fullmatch(text):
        raise UserError(mistake)

    weights = [float(number) for number in re.split("[,/]", text)]
    train, *held_out = weights
    if train == 0:
        raise UserError(mistake)
    validation = held_out[0] if held_out else 0.0
    total = sum(weights)
    return SplitShares(train / total, validation / total)


def has_validation_data(config: Config) -> bool:
    data = config.data
    if data.data_prefix:
        return splits_of(config).validation > 0
    return bool(data.val_dir or data.val_fraction)


def has_validation(config: Config) -> bool:
    """Return whether the run validates: it has the data, and may read some of it."""
    return has_validation_data(config) and bool(config.trainer.limit_val_batches)


def pretrained_of(config: Config) -> ModelSource | None:
    """Return the folder, or the commit on the Hub, that `model.pretrained` stands for."""
    name = config.model.pretrained
    return model_source(name, config.commits) if name else None


def tokenizer_source_of(config: Config) -> str | None:
    return config.data.tokenizer.type or config.model.pretrained
