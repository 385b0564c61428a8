"""A config's sources, its tokenizer, and the order of its training rows."""

from dataclasses import replace
from pathlib import Path

from loomtrain.config import Config
from loomtrain.data import Rows, Source, Tokenizer
from loomtrain.data.mixture import Mixture
from loomtrain.data.sampler import Sampler
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.tokenization import documents
from loomtrain.data.tokenizer import (
    load_bpe,
    load_tokenizer,
    train_tokenizer,
    with_chat_template,
    with_splittable_controls,
)
from loomtrain.errors import UserError
from loomtrain.resolve.sources import tokenizer_source_of, train_sources_of, validation_sources_of
from loomtrain.tasks.reading.reader import is_tokenized
from loomtrain.utils.hub import model_source


def training_sources(config: Config) -> list[Source]:
    if config.data.data_prefix:
        return [Source("", "train")]  # Megatron's reader finds its files itself
    locations = [source.location for source in train_sources_of(config)]
    held_out = tuple(validation_sources(config))
    return _sources(config, locations, "train", config.data.dev_choose_samples, held_out)


def validation_sources(config: Config) -> list[Source]:
    if config.data.data_prefix:
        return [Source("", "validation")]
    locations = list(validation_sources_of(config).values())
    limit = config.data.dev_choose_samples if config.limits_validation_rows else None
    return _sources(config, locations, "validation", limit, held_out=())


def _sources(
    config: Config,
    locations: list[str],
    split: str,
    limit: int | None,
    held_out: tuple[Source, ...],
) -> list[Source]:
    return [
        replace(source_at(config, location, split, limit), held_out=held_out, number=number)
        for number, location in enumerate(locations)
    ]


def source_at(config: Config, location: str, split: str, limit: int | None) -> Source:
    """Return the rows at a location, as the config describes its files. Every command uses this."""
    data = config.data
    dialect = Dialect(data.column_names, data.delimiter, data.quoting)
    return Source(location, split, limit, dialect, commits=config.commits)


def order_seed(config: Config) -> int | None:
    """Return the seed that shuffles the training rows, or None if they keep their own order."""
    return config.seed if config.data.shuffle else None


def sampler_of(config: Config, rows: Rows | None) -> Sampler:
    """Return the order in which a run trains on these rows. With none, it has one made-up row."""
    batch_size = config.data.global_batch_size
    if isinstance(rows, Mixture):
        return Sampler(rows.epoch_size, batch_size, None, draw=rows.draw)
    size = len(rows) if rows else 1
    return Sampler(size, batch_size, order_seed(config))


def tokenizer_of(config: Config) -> Tokenizer | None:
    """Load the run's tokenizer, or train one if the config asks for that."""
    tokenizer = _plain_tokenizer(config)
    return with_data_settings(tokenizer, config) if tokenizer else None


def with_data_settings(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """Return a tokenizer as the settings under `data` change it, for training or for `predict`."""
    if config.data.tokenizer.truncation_side:
        tokenizer = tokenizer.with_settings(truncation_side=config.data.tokenizer.truncation_side)
    if config.data.split_special_tokens:
        tokenizer = with_splittable_controls(tokenizer)
    if config.data.chat_template:
        tokenizer = with_chat_template(tokenizer, config.data.chat_template)
    return tokenizer


def names_tokenizer(config: Config) -> bool:
    """Tell whether the config says where a tokenizer is, so that none is trained."""
    return bool(tokenizer_source_of(config) or config.data.tokenizer.vocab_file)


def _plain_tokenizer(config: Config) -> Tokenizer | None:
    settings = config.data.tokenizer
    if settings.vocab_file and settings.merge_file:
        return load_bpe(Path(settings.vocab_file), Path(settings.merge_file))

    name = tokenizer_source_of(config)
    if not name:
        return _trained_tokenizer(config)
    tokenizer = load_tokenizer(model_source(name, config.commits))
    if tokenizer is None and settings.type:
        raise UserError(
            f"data.tokenizer.type={settings.type} holds no tokenizer. Name a model that has one."
        )
    return tokenizer


def _trained_tokenizer(config: Config) -> Tokenizer | None:
    vocab_size = config.data.tokenizer.vocab_size
    if not vocab_size or config.data.data_prefix:
        return None
    sources = training_sources(config)
    if not sources or any(is_tokenized(source) for source in sources):
        return None

    column = config.data.text_column
    shares = [source.share for source in train_sources_of(config)]
    texts = [(text for text, _ in documents(source.rows(), column)) for source in sources]
    cache_key = [[source.cache_key() for source in sources], shares, column]
    return train_tokenizer(list(zip(texts, shares, strict=True)), cache_key, vocab_size)
