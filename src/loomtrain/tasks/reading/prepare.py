"""Reading all of a run's data: its sources are tokenized, divided and mixed."""

from dataclasses import replace

from loomtrain.data import Rows, Source
from loomtrain.data.mixture import Concatenation, Mixture, Weighted, shares_table
from loomtrain.data.sources.megatron import Blend
from loomtrain.data.sources.mistakes import refuse_mistakes
from loomtrain.data.token_stream import TokenBlocks
from loomtrain.errors import UserError
from loomtrain.resolve.sources import has_validation, validation_sources_of
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.held_out import Split, hold_out
from loomtrain.tasks.reading.overlap import read_untrained
from loomtrain.tasks.reading.reader import TASK_NOT_PREPARED, Reader
from loomtrain.tasks.reading.sources import (
    names_tokenizer,
    order_seed,
    sampler_of,
    training_sources,
    validation_sources,
)
from loomtrain.tasks.reading.trained import History, TrainingSet
from loomtrain.utils.files import digest

_LARGEST_EPOCH = 2**63


def prepare_data(reader: Reader, history: History | None = None) -> PreparedData:
    """Read the training and the validation data of the reader's config.

    `history` is given by a command that loads weights, and nothing in it is scored.
    """
    config = reader.config
    _note_trained_tokenizer(reader)
    sources = training_sources(config)
    split = _read_split(reader, sources, history or History())
    train = _mix(reader, sources, split.train)
    if isinstance(train, Mixture | Blend) and not config.scored:
        _tell_of_shares(reader, train)

    data = reader.finish(train, _concatenate(split.validation))
    # There are names but no rows if the run does not validate.
    sets = zip(validation_sources_of(config), split.validation, strict=False)
    named_validation = {name: rows for name, rows in sets if name}
    tolerates_mistakes = config.tolerates_data_mistakes and not config.data.data_prefix
    choices = replace(data.choices, held_out=split.rule, tolerates_mistakes=tolerates_mistakes)
    if history and split.training and not config.scored:
        data = replace(data, trained_keys=split.training.files_of_keys(reader))
    return replace(data, named_validation=named_validation, choices=choices)


def prepare_to_save(reader: Reader) -> PreparedData:
    """Read the one training source whole, for `loomtrain prepare` to write as a data set."""
    config = reader.config
    if isinstance(config.task, dict):  # even one that reads as `classification` does
        raise UserError(TASK_NOT_PREPARED)
    if reader.refusal_to_prepare:
        raise UserError(reader.refusal_to_prepare)
    sources = training_sources(config)
    if len(sources) > 1:
        raise UserError(
            "data.train_dir lists several sources. Prepare each by itself, and list the results."
        )

    refuse_mistakes(sources[0])
    _note_trained_tokenizer(reader)
    reader.findings.used_keys.add("data.val_fraction")  # the run that reads the result obeys it
    [rows] = reader.read(sources)
    return reader.finish(rows, None)


def _note_trained_tokenizer(reader: Reader) -> None:
    if reader.tokenizer and not names_tokenizer(reader.config):
        reader.findings.used_keys.add("data.tokenizer.vocab_size")


def _read_split(reader: Reader, training: list[Source], history: History) -> Split:
    config = reader.config
    validation = validation_sources(config) if has_validation(config) else []
    if config.data.data_prefix:
        return Split(reader.read(training), reader.read(validation))

    if not config.tolerates_data_mistakes:
        for source in (*training, *validation):
            refuse_mistakes(source)

    if not config.data.val_dir:
        reader.findings.used_keys.add("data.val_fraction")
        if config.data.val_fraction and training:
            return hold_out(reader, training, history)

    trained = reader.read(training) if training else []
    whole = TrainingSet(
        tables={source: None for source in training if not reader.is_running_text(source)},
        texts=[rows for rows in trained if isinstance(rows, TokenBlocks)],
    )
    untrained = read_untrained(reader, validation, whole, history) if validation else []
    return Split(trained, untrained, training=whole)


def _mix(reader: Reader, sources: list[Source], parts: list[Rows]) -> Rows | None:
    if not parts:
        return None
    if len(parts) == 1:
        return parts[0]

    entries = reader.config.data.train_dir
    assert isinstance(entries, tuple)
    weighted = []
    for source, rows, entry in zip(sources, parts, entries, strict=True):
        tokens = reader.findings.token_counts.get(source.name)
        weighted.append(Weighted(source.location, rows, entry.weight, tokens))
    mixture = Mixture(weighted, order_seed(reader.config))
    if mixture.epoch_size >= _LARGEST_EPOCH:
        raise UserError(
            "A weight in data.train_dir is too small for its source ever to be read. "
            "Remove that source."
        )
    reader.findings.digests["train_weights"] = digest(mixture.edges)
    return mixture


def _concatenate(parts: list[Rows]) -> Rows | None:
    if not parts:
        return None
    if len(parts) == 1:
        return parts[0]
    return Concatenation(parts)


def _tell_of_shares(reader: Reader, train: Mixture | Blend) -> None:
    trainer = reader.config.trainer
    sampler = sampler_of(reader.config, train)
    steps = sampler.total_steps(trainer.max_steps, trainer.max_epochs)
    reader.findings.tell("source-shares", shares_table(train.sources, sampler.consumed(steps)))
