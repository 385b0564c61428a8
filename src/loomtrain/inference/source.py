"""Opening the file to predict on."""

import logging
from dataclasses import replace

from loomtrain.config import Config
from loomtrain.data import Source
from loomtrain.data.chat.prompts import INPUT_COLUMNS
from loomtrain.data.sources.csv import SUFFIXES, Dialect
from loomtrain.data.sources.listing import file_notices
from loomtrain.data.sources.readers import suffix_of
from loomtrain.errors import UserError, short_list
from loomtrain.tasks.inputs.words import WORD_COLUMNS
from loomtrain.tasks.reading.sources import source_at

logger = logging.getLogger(__name__)


def source_to_predict(config: Config, location: str) -> Source:
    """Open the rows as training would, but for keeping the empty ones."""
    source = source_at(config, location, "test", config.data.dev_choose_samples)
    source = _in_own_dialect(replace(source, keeps_empty_rows=True), config)
    source.first()  # which raises now if it cannot be read
    for notice in file_notices(source):
        logger.info(notice.text)
    return source


def _in_own_dialect(as_inherited: Source, config: Config) -> Source:
    """Drop the run's delimiter and column names, which describe the run's own files.

    They hold only where this file has no usable header, and they fit it.
    """
    data = config.data
    given = config.origin.request.keys if config.origin.request else set()
    given_dialect = Dialect(
        data.column_names if "data.column_names" in given else None,
        data.delimiter if "data.delimiter" in given else None,
        data.quoting if "data.quoting" in given else None,
    )
    if given_dialect == as_inherited.dialect or as_inherited.dataset is not None:
        return as_inherited

    as_given = replace(as_inherited, dialect=given_dialect)
    is_table = suffix_of(as_given.files[0]) in SUFFIXES
    has_header = is_table and _has_input(as_given, data.text_column)
    if has_header or not _has_input(as_inherited, data.text_column):
        return as_given

    takes_column_names = as_inherited.dialect.columns != given_dialect.columns
    if takes_column_names and "data.column_names" in as_inherited.used_keys():
        names = short_list(data.column_names or ())
        logger.info(f"{as_inherited.location} is read with the run's data.column_names: {names}.")
    return as_inherited


def _has_input(source: Source, text_column: str) -> bool:
    usual = (*WORD_COLUMNS, *INPUT_COLUMNS) if text_column == "text" else ()
    try:
        return source.first().column(text_column, *usual) is not None
    except UserError:
        return False
