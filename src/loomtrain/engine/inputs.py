"""Downloading, tokenizing and checking. It is done before the ranks connect, or a collective would time out."""

from dataclasses import dataclass
from pathlib import Path

from loomtrain import models
from loomtrain.checkpoint.hf.load import Pretrained, match_pretrained
from loomtrain.checkpoint.nxdt.resume import Position, converted, is_nxdt, position_of
from loomtrain.config import Config
from loomtrain.config.derive import architecture_of, has_validation, tokenizer_source_of
from loomtrain.config.registry import task_class
from loomtrain.data import Rows, Source, Tokenizer
from loomtrain.data.sampler import Shuffle
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.token_cache import Subset
from loomtrain.data.tokenization import documents
from loomtrain.data.tokenizer import load_bpe, load_tokenizer, train_tokenizer, with_chat_template
from loomtrain.errors import UserError
from loomtrain.models.lora import Lora
from loomtrain.tasks.base import Task
from loomtrain.utils.rng import derive_seed


@dataclass(frozen=True)
class Inputs:
    """Small enough to hand to each rank: it names files in the cache."""

    task: Task
    train: Rows | None
    validation: Rows | None
    pretrained: Pretrained | None
    position: Position | None = None  # set where the checkpoint to start from is NxDT's, and so is in `pretrained`


def gather_inputs(config: Config) -> Inputs:
    data, task = config.data, new_task(config)
    train = task.read(source_of(config, "train")) if data.train_dir or data.data_prefix else None
    validation = None
    if data.val_dir or data.data_prefix:
        validation = task.read(source_of(config, "validation")) if has_validation(config) else None
    elif data.val_fraction and train:
        train, validation = _hold_out(train, config)
    if lora := lora_of(task):
        models.create(task.architecture, task.head, lora)  # refuses targets that it lacks

    source, named, position, pretrained = config.model.pretrained, config.exp_manager.resume_from_checkpoint, None, None
    if named and is_nxdt(named):
        source = named
        position = Position(0, 0) if config.model.weight_init_only else position_of(named, data.global_batch_size)
    if source:
        if is_nxdt(source):
            source = str(converted(source, architecture_of(config, task.architecture.vocab_size)))
        pretrained = match_pretrained(source, models.create(task.architecture, task.head), task.keeps_head)
        task.notices += filter(None, [pretrained.notice])
    return Inputs(task, train, validation, pretrained, position)


def new_task(config: Config) -> Task:
    """With its tokenizer, which may decide the vocabulary's size. It has read no data yet."""
    tokenizer = tokenizer_of(config)
    architecture = architecture_of(config, tokenizer.metadata["size"] if tokenizer else None)
    return task_class(config)(config, architecture, tokenizer)


def lora_of(task: Task) -> Lora | None:
    if not (peft := task.config.model_alignment_strategy.peft):
        return None
    dropout = peft.lora_dropout if task.config.model.dropout is None else task.config.model.dropout
    targets = peft.target_modules or task.architecture.family.lora_targets
    return Lora(peft.lora_rank, peft.lora_alpha, dropout, peft.lora_bias, targets)


def source_of(config: Config, split: str) -> Source:
    data = config.data
    location = data.train_dir if split == "train" else data.val_dir
    dialect = Dialect(data.column_names, data.delimiter, data.quoting)
    return Source(location or "", split, data.dev_choose_samples, dialect)


def tokenizer_of(config: Config) -> Tokenizer | None:
    tokenizer, template = _plain_tokenizer(config), config.data.chat_template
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
