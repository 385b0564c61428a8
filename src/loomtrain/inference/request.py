"""What `predict` is asked: which model, how to read the rows for it, and where to run it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loomtrain.config import Config
from loomtrain.config.interpolation import literal
from loomtrain.config.overrides import parse_request
from loomtrain.config.run_settings import RunSettings
from loomtrain.data import Location, Row, Source
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.sources.listing import file_notices
from loomtrain.data.sources.readers import suffix_of
from loomtrain.errors import UserError, short_list
from loomtrain.inference.weights import find_weights
from loomtrain.resolve.load import load_request
from loomtrain.run.stored import prompt_form_missing_from
from loomtrain.utils.hub import ModelSource

logger = logging.getLogger(__name__)

# Only these keys of `data` are taken from the run's config. A stranger's may name code, and the
# run's own data may be gone.
_INHERITED = (
    "text_column",
    "text_pair_column",
    "label_column",
    "label_names",
    "label_delimiter",
    "column_names",
    "delimiter",
    "quoting",
    "chat_template_kwargs",
    "always_add_bos",
    "split_special_tokens",
    "split_long_rows",
)
# The keys and sections that an override may usefully set.
_OBEYED = (
    *(f"data.{name}" for name in _INHERITED),
    "data.chat_template",
    "data.seq_length",
    "data.micro_batch_size",
    "data.dev_choose_samples",
    "trainer.accelerator",
    "trainer.devices",
    "parallel",
    "distributed_strategy",
    "precision",
    "seed",
)
BATCH_SIZE = 16
PROMPT_FORMS = "text", "instruction", "messages"


@dataclass(frozen=True)
class Options:
    """How a model generates text."""

    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    prompt_form: str | None = None  # how a plain text is asked


@dataclass(frozen=True)
class Request:
    model: ModelSource
    config: Config
    data: Source | list[Row]
    options: Options

    def rows(self, diagnostics: Diagnostics | None = None) -> Iterator[Row]:
        return self.data.rows(diagnostics) if isinstance(self.data, Source) else iter(self.data)


def make_request(
    source: str,
    data: str | Sequence[Any],
    overrides: Sequence[str],
    options: Options,
    scratch: Path,
) -> Request:
    """Check what the user has given, and find the model and the rows."""
    if options.max_new_tokens < 1 or not options.temperature >= 0:  # which also refuses NaN
        raise UserError("--max-new-tokens must be at least 1, and --temperature at least 0.")
    if options.prompt_form not in (None, *PROMPT_FORMS):
        raise UserError(
            f"--prompt-form {options.prompt_form} is not known. Use {', '.join(PROMPT_FORMS)}."
        )

    weights = find_weights(source, scratch)
    config = _config_for(weights.trained, overrides)
    rows = _source_for(data, config) if isinstance(data, str) else _rows_of(data, config)
    logger.info(f"Predicting with {weights.name}.")
    if isinstance(rows, Source):
        for notice in file_notices(rows):
            logger.info(notice.text)

    if not options.prompt_form:
        options = replace(options, prompt_form=prompt_form_missing_from(source))
    return Request(weights.model, config, rows, options)


def _config_for(trained: RunSettings | None, overrides: Sequence[str]) -> Config:
    inherited = {}
    if trained:
        inherited = {name: trained.values[f"data.{name}"] for name in _INHERITED}
    data = literal(inherited) | {"micro_batch_size": BATCH_SIZE}
    request = parse_request({"data": data}, overrides)
    config = load_request(request, check=lambda config: ())

    idle_keys = [override.key for override in request.overrides if not _is_obeyed(override.key)]
    if idle_keys:
        logger.info(f"These keys have no effect on predictions: {', '.join(idle_keys)}.")
    return config


def _is_obeyed(key: str) -> bool:
    return any(key == obeyed or key.startswith(f"{obeyed}.") for obeyed in _OBEYED)


def _source_for(location: str, config: Config) -> Source:
    """Open the rows to predict on.

    The run's delimiter and column names describe its own files. So they hold only where this
    file has no usable header, and they fit it.
    """
    data = config.data
    given = config.origin.request.keys if config.origin.request else set()
    inherited_dialect = Dialect(data.column_names, data.delimiter, data.quoting)
    given_dialect = Dialect(
        data.column_names if "data.column_names" in given else None,
        data.delimiter if "data.delimiter" in given else None,
        data.quoting if "data.quoting" in given else None,
    )
    as_given = Source(location, "test", data.dev_choose_samples, given_dialect)
    as_inherited = replace(as_given, dialect=inherited_dialect)

    is_table = as_given.dataset is None and suffix_of(as_given.files[0]) in (".csv", ".tsv")
    has_header = is_table and _has_column(as_given, data.text_column)
    if has_header or not _has_column(as_inherited, data.text_column):
        as_given.first()  # which raises now if it cannot be read
        return as_given

    takes_column_names = inherited_dialect.columns != given_dialect.columns
    if takes_column_names and "data.column_names" in as_inherited.used_keys():
        names = short_list(data.column_names or ())
        logger.info(f"{location} is read with the run's data.column_names: {names}.")
    return as_inherited


def _has_column(source: Source, name: str) -> bool:
    try:
        return source.first().column(name) is not None
    except UserError:
        return False


def _rows_of(items: Sequence[Any], config: Config) -> list[Row]:
    """Make rows of texts, pairs of texts, or mappings of columns."""
    columns = [config.data.text_column]
    wanted = "one text, unless you set data.text_pair_column"
    if config.data.text_pair_column:
        columns.append(config.data.text_pair_column)
        wanted = "a pair of texts"

    rows = []
    for number, item in enumerate(items, 1):
        if isinstance(item, dict):
            values = item
        else:
            texts = [item] if isinstance(item, str) else item
            if not isinstance(texts, tuple | list) or len(texts) != len(columns):
                raise UserError(f"Input {number} does not suit this model, which takes {wanted}.")
            values = dict(zip(columns, texts, strict=True))
        rows.append(Row(Location.of_input(number), values, columns_known=True))
    return rows
