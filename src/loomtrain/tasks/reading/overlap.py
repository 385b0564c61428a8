"""Leaving out of `data.val_dir` whatever is trained on, or was before."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from loomtrain.config import Config
from loomtrain.data import Rows, Source
from loomtrain.data.keys import found_among
from loomtrain.data.passages import keys_for_comparing, untrained_spans
from loomtrain.data.sources.selection import Selection
from loomtrain.data.token_stream import TokenBlocks, excerpts
from loomtrain.errors import UserError
from loomtrain.tasks.reading.reader import Reader
from loomtrain.tasks.reading.row_keys import RowKeys
from loomtrain.tasks.reading.trained import History, TrainingSet


def read_untrained(
    reader: Reader, sources: list[Source], training: TrainingSet, history: History
) -> list[Rows]:
    """Read validation sources, without what is in `training` or in the weights' `history`."""
    reader.findings.used_keys.add("data.score_trained_rows")
    if history.is_whole:
        training = TrainingSet(tables={}, texts=[])
    selected = _without_trained_rows(reader, sources, list(training.tables), history)
    validation = reader.read(selected)

    earlier_keys = history.passage_keys(reader.config)
    for number, rows in enumerate(validation):
        if isinstance(rows, TokenBlocks) and (training.texts or earlier_keys):
            keys = chain(keys_for_comparing([text.cache for text in training.texts]), earlier_keys)
            validation[number] = _untrained_text(reader, sources[number], rows, keys)
    return validation


def excerpt_blocks(
    reader: Reader, source: Source, blocks: TokenBlocks, spans: np.ndarray
) -> TokenBlocks:
    """Return blocks of only those spans of the text, which then go by the source's name.

    `spans` has the start and the stop of each, as (spans, 2).
    """
    stream = excerpts(blocks.cache, spans)
    reader.findings.note_tokens(source, stream.stats)
    return replace(blocks, cache=stream)


def _without_trained_rows(
    reader: Reader, sources: list[Source], trained_tables: list[Source], history: History
) -> list[Source]:
    row_keys = RowKeys.for_training(reader, trained_tables) if trained_tables else RowKeys(reader)
    trained_keys = [row_keys.of(source) for source in trained_tables]

    def without_them(source: Source) -> Source:
        is_trained = history.has_rows_of(reader, source)
        if trained_keys:
            is_in_training = found_among(row_keys.of(source), trained_keys)
            is_trained = is_in_training if is_trained is None else is_trained | is_in_training
        return source if is_trained is None else _untrained_rows(reader, source, is_trained)

    return [
        source if reader.is_running_text(source) else without_them(source) for source in sources
    ]


def _untrained_rows(reader: Reader, source: Source, is_trained: np.ndarray) -> Source:
    if not is_trained.any():
        return source
    overlap = (
        f"{is_trained.sum():,} of the {len(is_trained):,} rows of {source.location} "
        "have the input of a training row"
    )
    if not leaves_out(reader, overlap, something_is_left=not is_trained.all()):
        return source
    return Selection(
        source.location,
        source.split,
        number=source.number,
        whole=source,
        join_lines=reader.join_lines,
        chosen=~is_trained,
    )


def _untrained_text(
    reader: Reader, source: Source, blocks: TokenBlocks, trained_keys: Iterable[np.ndarray]
) -> TokenBlocks:
    spans = untrained_spans(blocks.cache, trained_keys)
    tokens = blocks.cache.stats.tokens
    untrained_tokens = int(np.diff(spans).sum())
    if untrained_tokens == tokens:
        return blocks
    overlap = (
        f"{tokens - untrained_tokens:,} of the {tokens:,} tokens of {source.location} are in "
        "documents or passages that the training text has too"
    )
    if not leaves_out(reader, overlap, something_is_left=untrained_tokens >= blocks.inner_length):
        return blocks
    return excerpt_blocks(reader, source, blocks, spans)


def leaves_out(reader: Reader, overlap: str, something_is_left: bool) -> bool:
    """Tell the user of the overlap, and return whether it is left out of the validation."""
    if reader.config.data.score_trained_rows:
        reader.findings.tell(
            "trained-rows-scored",
            f"{overlap}. They are scored too, so the scores are not those of unseen data.",
        )
        return False
    if not something_is_left:
        raise UserError(
            f"{overlap}, which leaves nothing to validate on. {_other_validation(reader.config)} "
            "To score it all the same, set data.score_trained_rows=true."
        )
    reader.findings.tell(
        "trained-rows-not-scored",
        f"{overlap}, and are not scored. To score them too, set data.score_trained_rows=true.",
    )
    return True


def _other_validation(config: Config) -> str:
    if config.scored:
        return "Name other data as data.val_dir."
    if config.data.val_dir:
        return (
            "Name other data as data.val_dir, or hold out a part with data.val_dir=null "
            "data.val_fraction=0.1."
        )
    return "Name other data as data.val_dir, or do without validation with data.val_fraction=0."
