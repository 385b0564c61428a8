"""Reading for the tasks that give one answer for each text, or pair of texts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from numpy.typing import ArrayLike

from loomtrain.data import Row, Source
from loomtrain.data.token_cache import Tally, TokenCache
from loomtrain.data.tokenized import TOKEN_COLUMNS
from loomtrain.errors import UserError
from loomtrain.tasks.inputs.texts import TextEncoder, TokenizedTextEncoder
from loomtrain.tasks.reading.options import Options
from loomtrain.tasks.reading.reader import Reader, is_tokenized


@dataclass(frozen=True)
class TextSummary:
    """What is stored with a source's texts. Each task adds what it has learned of the answers."""

    empty_texts: int


Summary = TypeVar("Summary", bound=TextSummary, covariant=True)
Cells = dict[str, ArrayLike]  # of one row of a cache, by column


class Answers(Protocol[Summary]):
    """How one task reads the answers of one source."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Return the source's columns that hold them."""

    @property
    def options(self) -> Options:
        """Return all that `encode` depends on."""

    @property
    def summary_class(self) -> type[Summary]: ...

    def encode(self, row: Row) -> Cells:
        """Return what a row's answer adds to its columns in the cache."""

    def summarize(self, empty_texts: int) -> Summary:
        """Return what was learned from all the rows that were encoded."""


def read_texts(
    reader: Reader, source: Source, answers: Answers[Summary]
) -> tuple[TokenCache, Summary]:
    """Read a source's texts, or their token ids, each with its answer."""
    data = reader.config.data
    if is_tokenized(source):
        cache = _read_token_ids(reader, source, answers)
        reader.tell_of_unread_columns(source, [*answers.columns, *TOKEN_COLUMNS])
    else:
        cache = _read_strings(reader, source, answers)
        text_columns = [data.text_column, data.text_pair_column]
        reader.tell_of_unread_columns(source, [*answers.columns, *text_columns])

    summary = cache.summary(answers.summary_class)
    if summary.empty_texts:
        _tell_of_empty_texts(reader, source, summary.empty_texts, len(cache))
    return cache, summary


def _read_token_ids(reader: Reader, source: Source, answers: Answers[Summary]) -> TokenCache:
    encoder = TokenizedTextEncoder(reader.tokenizer, reader.seq_length, reader.architecture.causal)

    def encode(rows: Iterator[Row], tally: Tally) -> Iterator[Cells]:
        for row, text in encoder.inputs(rows, tally):
            if text.tokens:
                yield {**text.columns(), **answers.encode(row)}
        tally.summary = answers.summarize(empty_texts=0)

    return reader.encode(source, [encoder.options, answers.options], encode)


def _read_strings(reader: Reader, source: Source, answers: Answers[Summary]) -> TokenCache:
    data = reader.config.data
    tokenizer = reader.require_tokenizer(f"{source.location} holds text")
    encoder = TextEncoder(data, tokenizer, reader.seq_length)

    def encode(rows: Iterator[Row], tally: Tally) -> Iterator[Cells]:
        empty_texts = 0
        for row, text in encoder.inputs(rows, tally):
            if not text.tokens:
                raise UserError(f"{row.location} has an empty text. Fill it in or remove the row.")
            if not row.text(data.text_column, "data.text_column").strip():
                empty_texts += 1
            yield {**text.columns(), **answers.encode(row)}
        tally.summary = answers.summarize(empty_texts)

    return reader.encode(source, [encoder.options, answers.options], encode)


def _tell_of_empty_texts(reader: Reader, source: Source, empty: int, texts: int) -> None:
    has_second_texts = bool(reader.config.data.text_pair_column)
    if empty == texts and not has_second_texts and source.split == "train":
        raise UserError(
            f"Every text of {source.location} is empty. "
            "Name the right column with data.text_column."
        )
    reader.findings.tell(
        "empty-texts", f"{empty:,} of the {texts:,} texts of {source.location} are empty."
    )
