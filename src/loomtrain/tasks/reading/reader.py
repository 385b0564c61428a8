"""The half of a task that reads: from sources to rows of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from loomtrain.config import Config
from loomtrain.data import Row, Rows, Source, Tokenizer
from loomtrain.data.lengths import ExampleLengths
from loomtrain.data.sources.listing import file_notices
from loomtrain.data.sources.row import UNNAMED
from loomtrain.data.token_cache import TokenCache
from loomtrain.data.tokenization import Encode, encoded
from loomtrain.errors import UserError, short_list
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.resolve.lengths import block_length_of, given_seq_length, seq_length_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.prepared import Lengths, PreparedData
from loomtrain.tasks.reading import row_inputs
from loomtrain.tasks.reading.findings import Findings
from loomtrain.tasks.reading.options import Options
from loomtrain.tasks.reading.vocabulary import VocabularyFit

TASK_NOT_PREPARED = "This task's data is not prepared: give it to `loomtrain train` as it is."
FORMAT_NOT_PREPARED = (
    "Fine-tuning and Megatron data are not prepared: give them to `loomtrain train` as they are."
)

_LONGEST_COLUMN_NAME = 40  # characters that a notice shows


class Reader(ABC):
    """Tokenizes one run's sources into the cache, and finds out what they need of the model.

    prepare.py hands it the training sources first and the validation sources after them, and
    then asks for the result. It changes neither the architecture nor the tokenizer that it got.
    """

    # Why `loomtrain prepare` cannot write its rows as a data set, or None if it can.
    refusal_to_prepare: str | None = TASK_NOT_PREPARED
    # Whether rows with one input can be different examples, as many poems for one request are.
    rows_have_answers = False
    labels_are_tokens = True  # of a cache's column `labels`
    sequences_in_example = 1

    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None
    ) -> None:
        self.config = config
        self.architecture = architecture
        self.tokenizer = tokenizer
        self.seq_length = seq_length_of(config, architecture)  # no more is read of an example
        self.block_length = block_length_of(config, architecture)  # of running text
        self.findings = Findings()
        self.vocabulary = VocabularyFit(config, architecture.vocab_size, tokenizer)

    @abstractmethod
    def read(self, sources: list[Source]) -> list[Rows]:
        """Return each source's examples. Whatever is learned from the data comes from them all."""

    def needs(self) -> ModelNeeds:
        """Return what the data that was read asks of the model."""
        return ModelNeeds(
            min_vocab_size=self.vocabulary.size,
            largest_token=self.vocabulary.largest_trained_token,
        )

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        """Return the result, given the rows as the run uses them: divided and mixed."""
        lengths = Lengths(
            limit=self.seq_length,
            block=self.block_length,
            is_given=bool(given_seq_length(self.config)),
            examples=self.findings.example_lengths,
        )
        return PreparedData(
            lengths=lengths,
            tokenizer=self.tokenizer,
            train=train,
            validation=validation,
            needs=self.needs(),
            digests=dict(self.findings.digests),
            used_keys=frozenset(self.findings.used_keys),
            notices=(*self.findings.notices, *self.vocabulary.notices()),
        )

    # How rows are held out: see held_out.py.

    def is_running_text(self, source: Source) -> bool:
        """Tell whether the source is cut into blocks.

        Any other source is a table, in which each row makes its own examples.
        """
        return False

    def join_lines(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Return a table's rows as they are held out, where one may span several lines."""
        return rows

    def row_input(self, row: Row) -> bytes | None:
        """Return what makes two rows the same example, or None if the row has no such thing."""
        return row_inputs.tokens_in(row) or row_inputs.texts_in(row, self.config.data)

    # For `plan` and `compile`, which read as little as they can.

    cuts_blocks = False  # whether text has examples of one length, which is known unread

    def sources_for_shapes(self, sources: list[Source]) -> list[Source]:
        """Return which of these sources must be read to know the shapes of model and batches."""
        return []

    def assume_shapes(self, unread: list[Source]) -> None:
        """Take from the config what the sources that were read have not settled."""
        return

    # For subclasses.

    def require_tokenizer(self, reason: str) -> Tokenizer:
        return require_tokenizer(self.tokenizer, reason)

    def encode(self, source: Source, options: list[Options], encode: Encode) -> TokenCache:
        """Put the rows through `encode`, unless the cache has them. Each result is an example.

        `options` hold all that `encode` depends on.
        """
        cache = encoded(source, [part.cache_key() for part in options], encode)
        if len(cache) and self.sequences_in_example > 1:
            self.findings.note_lengths(ExampleLengths.of_sequences(cache))
        elif len(cache):
            self.findings.note_lengths(ExampleLengths.of_rows(cache))
        self.take_in(cache, source)
        for part in options:
            self.findings.used_keys |= part.used_keys()
        return cache

    def take_in(self, cache: TokenCache, source: Source) -> None:
        """Check a source's tokens against the model, and note what the run must know of them."""
        stats = cache.stats
        largest_label = stats.largest_label if self.labels_are_tokens else 0
        self.vocabulary.include(max(stats.largest_token, largest_label), source)
        token_types = self.architecture.token_types
        if 0 < token_types <= stats.largest_type:
            raise UserError(
                f"{source.location} has the token type {stats.largest_type}, but the model has "
                f"only {token_types}. Remove the column token_type_ids, or use the model's own "
                "tokenizer."
            )

        if source.split != "train" or not self.config.scored:  # `evaluate` does not train on it
            self._tell_of_long_rows(cache, source)
            self.findings.pass_on(cache.diagnostics.notices(source.location))
            self._tell_of_control_tokens(cache, source)
            self.findings.pass_on(file_notices(source))
        self.findings.used_keys |= source.used_keys() | cache.diagnostics.used_keys
        self.findings.note_tokens(source, stats)

    def tell_of_unread_columns(self, source: Source, read: list[str | None]) -> None:
        first_row = source.first()
        if first_row.is_line or source.split != "train" or self.config.scored:
            return
        read_columns = {first_row.column(name) for name in read if name}
        unread = [
            name[:_LONGEST_COLUMN_NAME]
            for name, value in first_row.values.items()
            if name not in read_columns and not name.startswith(UNNAMED) and value is not None
        ]
        if unread:
            self.findings.tell(
                "unread-columns",
                f"These columns of {source.location} are not read: {short_list(unread)}.",
            )

    def _tell_of_long_rows(self, cache: TokenCache, source: Source) -> None:
        stats = cache.stats
        all_rows = f"the {stats.examples:,} rows of {source.location}"
        if stats.truncated:
            self.findings.tell(
                "rows-truncated",
                f"{stats.truncated:,} of {all_rows} were truncated to {self.seq_length} tokens.",
            )
        if stats.divided:
            self.findings.tell(
                "rows-divided",
                f"{stats.divided:,} of {all_rows} were divided into parts of up to "
                f"{self.seq_length} tokens.",
            )

    def _tell_of_control_tokens(self, cache: TokenCache, source: Source) -> None:
        spelled_out = cache.diagnostics.control_tokens
        if not spelled_out:
            return
        counts = short_list(f"{count:,} of {name}" for name, count in spelled_out.items())
        if self.config.data.split_special_tokens:
            fix = "This tokenizer cannot read them as text: if they are not meant, remove them."
        else:
            fix = "To read them as text, set data.split_special_tokens=true."
        self.findings.tell(
            "control-tokens",
            f"The texts of {source.location} spell out control tokens, which the model gets as "
            f"such: {counts}. {fix}",
        )


def require_tokenizer(tokenizer: Tokenizer | None, reason: str) -> Tokenizer:
    if tokenizer is None:
        raise UserError(
            f"{reason}, and there is no tokenizer. Set data.tokenizer.type to a Hub name, a folder "
            "or a SentencePiece .model file, or data.tokenizer.vocab_size to train one."
        )
    return tokenizer


def is_tokenized(source: Source) -> bool:
    """Tell whether the source's rows hold token ids, and not text."""
    return bool(source.first().column("input_ids"))
