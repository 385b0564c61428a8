"""A config's tokenizer, task, and training and validation rows."""

from pathlib import Path

from loomtrain.config import Config
from loomtrain.config.derive import architecture_of, has_validation, tokenizer_source_of
from loomtrain.config.registry import task_class
from loomtrain.data.sampler import Shuffle
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.sources.source import Source
from loomtrain.data.token_cache import Rows, Subset
from loomtrain.data.tokenization import documents
from loomtrain.data.tokenizer import (
    Tokenizer,
    load_bpe,
    load_tokenizer,
    train_tokenizer,
    with_chat_template,
    with_splittable_controls,
)
from loomtrain.errors import UserError
from loomtrain.tasks.base import Task
from loomtrain.utils.rng import derive_seed


def new_task(config: Config) -> Task:
    """With its tokenizer, which may decide the vocabulary's size. It has read no data yet."""
    tokenizer = tokenizer_of(config)
    architecture = architecture_of(config, tokenizer.metadata["size"] if tokenizer else None)
    task = task_class(config)(config, architecture, tokenizer)
    if tokenizer and not (tokenizer_source_of(config) or config.data.tokenizer.vocab_file):
        task.used_keys.add("data.tokenizer.vocab_size")
    return task


def read_data(task: Task) -> tuple[Rows | None, Rows | None]:
    """The training and the validation rows."""
    config, data = task.config, task.config.data
    train = task.read(source_of(config, "train")) if data.train_dir or data.data_prefix else None
    if data.val_dir or data.data_prefix:
        return train, task.read(source_of(config, "validation")) if has_validation(config) else None
    task.used_keys.add("data.val_fraction")
    return _hold_out(train, config) if data.val_fraction and train else (train, None)


def source_of(config: Config, split: str) -> Source:
    data = config.data
    location = data.train_dir if split == "train" else data.val_dir
    dialect = Dialect(data.column_names, data.delimiter, data.quoting)
    held_out = source_of(config, "validation") if split == "train" and data.val_dir else None
    return Source(location or "", split, data.dev_choose_samples, dialect, held_out)


def tokenizer_of(config: Config) -> Tokenizer | None:
    tokenizer, template = _plain_tokenizer(config), config.data.chat_template
    if tokenizer and config.data.split_special_tokens:
        tokenizer = with_splittable_controls(tokenizer)
    return with_chat_template(tokenizer, template) if tokenizer and template else tokenizer


def _plain_tokenizer(config: Config) -> Tokenizer | None:
    settings, name = config.data.tokenizer, tokenizer_source_of(config)
    if settings.vocab_file and settings.merge_file:
        return load_bpe(Path(settings.vocab_file), Path(settings.merge_file))
    if name and (tokenizer := load_tokenizer(name)):
        return tokenizer
    if settings.type:
        raise UserError(f"data.tokenizer.type={settings.type} holds no tokenizer. Name a model that has one.")
    source, column = source_of(config, "train"), config.data.text_column
    if name or not settings.vocab_size or not source.location or source.first().column("input_ids"):
        return None
    texts = (text for text, _ in documents(source.rows(), column))
    return train_tokenizer(texts, [source.cache_key(), column], settings.vocab_size)


def _hold_out(rows: Rows, config: Config) -> tuple[Rows, Rows]:
    held = max(1, round(len(rows) * config.data.val_fraction))
    if held >= len(rows):
        raise UserError(f"data.val_fraction={config.data.val_fraction} holds out all {len(rows)} examples. Lower it.")
    # Rows that are trained on in their own order keep it, and the last ones are held out.
    shuffle = Shuffle(len(rows), derive_seed(config.seed, "held out")) if config.data.shuffle else range(len(rows))
    return Subset(rows, shuffle, range(len(rows) - held)), Subset(rows, shuffle, range(len(rows) - held, len(rows)))
