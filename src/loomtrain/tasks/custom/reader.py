"""Reading for a user's task: its `example` is called on each row, checked, and cached."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from loomtrain.config import Config
from loomtrain.config.values import to_plain
from loomtrain.data import IGNORE, Columns, Row, Rows, Sequence, Source, Tokenizer
from loomtrain.data.diagnostics import Finding
from loomtrain.data.token_cache import Tally
from loomtrain.errors import UserError, short_list, suggest
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.resolve.code import code_digest
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.custom.task import CustomTask, TaskContext, WatchedSettings
from loomtrain.tasks.custom.users_code import construct, users_code
from loomtrain.tasks.labelled.pooling import Pooling
from loomtrain.tasks.labelled.reader import LabelledReader
from loomtrain.tasks.reading import row_inputs
from loomtrain.tasks.reading.options import Options, tokenizer_key
from loomtrain.utils.files import digest, file_digest

_SKIPPED = Finding("skipped-by-task", "{row} is skipped by the task.")
_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
_ROWS_IN_KEY = 64
_LARGEST_ID = 2**31 - 1  # that the cache can hold
# The settings under `data` that only say which rows are used and how they are batched.
_NOT_ABOUT_EXAMPLES = (
    "train_dir",
    "val_dir",
    "val_fraction",
    "score_trained_rows",
    "shuffle",
    "global_batch_size",
    "micro_batch_size",
)


@dataclass(frozen=True)
class CustomOptions(Options):
    """Nobody can know all that a user's code depends on, so these hold whatever it well might."""

    limit: int
    tokenizer_key: str | None
    pooling: Pooling
    code: str  # a digest, like the two below
    settings: str
    first_examples: str  # so that the key also follows any library that the task calls


class CustomReader(LabelledReader):
    rows_have_answers = True

    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        tokenizer: Tokenizer | None,
        task_class: type[CustomTask],
    ) -> None:
        super().__init__(config, architecture, tokenizer)
        pooling = Pooling.of(architecture)
        if self.padding.new_pad_id is not None:
            pooling = replace(pooling, pad_id=self.padding.new_pad_id)
        settings = WatchedSettings(config.data)
        self.context = TaskContext(
            config, architecture, self.tokenizer, self.seq_length, pooling, settings
        )
        self.users_task = construct(task_class, config, self.context)

        self._name = task_class.__name__
        self.sequences_in_example = self.users_task.sequences_in_example
        self.labels_are_tokens = self.head is Head.LM
        self._outputs = None if self.head is Head.LM else self._named_outputs()

    def row_input(self, row: Row) -> bytes | None:
        return super().row_input(row) or row_inputs.prompt_in(row)

    def read(self, sources: list[Source]) -> list[Rows]:
        return [self._read_source(source) for source in sources]

    def needs(self) -> ModelNeeds:
        needs = super().needs()
        if self._outputs is None:
            return needs
        keeps_head = self.architecture.labels == self._outputs
        return replace(
            needs, labels=self._outputs, problem_type=self._problem_type(), keeps_head=keeps_head
        )

    def _problem_type(self) -> str | None:
        """Return what the exported config.json says of the head's logits."""
        declared = self.users_task.problem_type
        if declared not in (None, *_PROBLEM_TYPES):
            fix = suggest(str(declared), _PROBLEM_TYPES)
            raise UserError(f"{self._name}.problem_type is {declared!r}. {fix}")
        if declared or self.head is not Head.CLASSIFICATION:
            return declared
        # Only its loss knows what the logits of a task with targets mean, so they stay as they are.
        chooses_class = not self.users_task.target_size and len(self._outputs or ()) > 1
        return "single_label_classification" if chooses_class else "regression"

    def _named_outputs(self) -> tuple[str, ...]:
        declared = self.users_task.outputs
        names = () if isinstance(declared, str) else tuple(str(name) for name in declared)
        if not names or len(set(names)) < len(names):
            raise UserError(
                f'{self._name} must name each logit of its head, as in: outputs = ["bad", "good"]'
            )
        return names

    def _read_source(self, source: Source) -> Rows:
        cache = self.encode(source, [self._options(source)], self._encode_rows)
        if not len(cache):
            raise UserError(f"{self._name}.example gave None for every row of {source.location}.")
        return cache

    def _options(self, source: Source) -> CustomOptions:
        data_settings = {
            name: value
            for name, value in to_plain(self.config.data).items()
            if name not in _NOT_ABOUT_EXAMPLES
        }
        first_examples = []
        for row in islice(source.rows(), _ROWS_IN_KEY):
            columns = self._encode_row(row) or {}
            first_examples.append([values.tolist() for values in columns.values()])
        return CustomOptions(
            limit=self.seq_length,
            tokenizer_key=tokenizer_key(self.tokenizer),
            pooling=self.context.pooling,
            code=digest([code_digest(self.config), _class_files(type(self.users_task))]),
            settings=digest([to_plain(self.config.task), data_settings]),
            first_examples=digest(first_examples),
        )

    def _encode_rows(self, rows: Iterator[Row], tally: Tally) -> Iterator[Columns]:
        truncated_before = self.context.truncated_texts
        for row in rows:
            columns = self._encode_row(row)
            if columns:
                yield columns
            else:
                tally.diagnostics.report(_SKIPPED, row.location)
        tally.truncated = self.context.truncated_texts - truncated_before
        # They are stored, since a later run calls `example` only on the first rows.
        tally.diagnostics.use(*self.context.settings.keys_read)

    def _encode_row(self, row: Row) -> Columns | None:
        method = f"{self._name}.example"

        def describe_failure() -> str:
            columns = short_list(row.values, 12)
            return f"{method} failed on {row.location}, which has the columns {columns}"

        with users_code(describe_failure):
            example = self.users_task.example(dict(row.values))
        if example is None:
            return None

        parts = list(example) if isinstance(example, list | tuple) else [example]
        are_sequences = all(isinstance(part, Sequence) for part in parts)
        if are_sequences and len(parts) != self.sequences_in_example:
            raise UserError(
                f"{method} gave {len(parts)} sequences for {row.location}. "
                "Set sequences_in_example to match."
            )
        for part in parts:
            problem = self._problem_with(part)
            if problem:
                raise UserError(f"For {row.location}, {method} gave {problem}")
        return _as_columns(parts)

    def _problem_with(self, sequence: object) -> str | None:
        """Say what is wrong with one sequence of an example, in words that follow "gave"."""
        if not isinstance(sequence, Sequence):
            return f"a {type(sequence).__name__}. Return a Sequence, a list of them, or None."
        tokens = np.asarray(sequence.tokens)
        labels = np.asarray(sequence.labels)
        types = tokens if sequence.types is None else np.asarray(sequence.types)

        if tokens.ndim != 1 or not 0 < len(tokens) <= self.seq_length:
            return (
                f"tokens in the shape {list(tokens.shape)}. "
                f"Give a list of 1 to self.seq_length={self.seq_length}."
            )
        has_other_fields = sequence.positions is not None or sequence.number != 0
        if has_other_fields or not tokens.shape == labels.shape == types.shape:
            return (
                "a sequence without one label for each token, or with fields other than labels, "
                "types and targets."
            )
        real_labels = labels[labels != IGNORE]
        if not (_are_ids(tokens) and _are_ids(real_labels) and _are_ids(types)):
            return (
                "tokens or labels that are not whole numbers from 0 up. "
                "Put other numbers in its targets."
            )
        if self.head is Head.CLASSIFICATION and len(real_labels) != 1:
            return (
                f"{len(real_labels)} labels, but this head gives one answer for a sequence. "
                "Make it with self.text()."
            )
        return self._problem_with_targets(sequence, len(real_labels))

    def _problem_with_targets(self, sequence: Sequence, labels: int) -> str | None:
        targets = np.asarray([] if sequence.targets is None else sequence.targets)
        if targets.size != labels * self.users_task.target_size:
            return (
                f"{targets.size} targets for {labels} labels. "
                "Set target_size to the number for each label."
            )
        are_numbers = targets.dtype.kind in "iufb"
        if not are_numbers or not np.isfinite(targets).all():
            return "targets that are not finite numbers."
        return None


def _are_ids(values: np.ndarray) -> bool:
    are_integers = values.dtype.kind in "iu"
    return are_integers and bool(((values >= 0) & (values <= _LARGEST_ID)).all())


def _as_columns(sequences: list[Sequence]) -> Columns:
    """Put an example's sequences end to end. `CustomObjective.sequences` undoes this."""
    types = []
    targets = [np.zeros(0)]
    for sequence in sequences:
        zeros = np.zeros(len(sequence.tokens), int)
        types.append(zeros if sequence.types is None else sequence.types)
        if sequence.targets is not None:
            targets.append(np.ravel(sequence.targets))
    return {
        "tokens": np.concatenate([sequence.tokens for sequence in sequences]),
        "labels": np.concatenate([sequence.labels for sequence in sequences]),
        "types": np.concatenate(types),
        "lengths": np.array([len(sequence.tokens) for sequence in sequences]),
        "values": np.concatenate(targets).astype(np.float32),
    }


def _class_files(task_class: type[CustomTask]) -> list[str]:
    """Return a digest of each file that defines the class or a base of it, up to `CustomTask`."""
    ancestors = task_class.__mro__
    classes = ancestors[: ancestors.index(CustomTask) + 1]
    return [file_digest(Path(inspect.getfile(ancestor))) for ancestor in classes]
