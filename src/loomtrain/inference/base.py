"""What every kind of prediction shares: rows in, batches of similar length, answers out.

A row becomes tokens in tasks/inputs/ or data/chat/, as it does for training.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from loomtrain.data import Row, Tokenizer
from loomtrain.data.diagnostics import Diagnostics, Finding
from loomtrain.data.token_cache import Tally
from loomtrain.data.tokenized import NO_TOKENS
from loomtrain.errors import UserError
from loomtrain.inference.request import BATCH_SIZE, Request
from loomtrain.inference.results import Answer
from loomtrain.tasks.cells import is_missing
from loomtrain.tasks.inputs.base import Input
from loomtrain.tasks.labelled.classes import Classes, fits_unnamed_head, names_by_number
from loomtrain.tasks.labelled.own_labels import OwnLabels

_UNLIMITED = 2**20  # tokens, where neither the model nor its tokenizer names a limit
_EMPTY = Finding("empty-row", "{row} has no text, and gets no prediction.")
_NUMBERED = Finding(
    "labels-are-numbers",
    "The labels are numbers, read in the model's order: {names}. "
    "If theirs differs, set data.label_names.",
)


class Predictor(ABC):
    """Answers rows with a `transformers` model. There is a subclass for each kind of head."""

    auto_class: ClassVar[str]  # of `transformers`
    columns: ClassVar[tuple[str, ...]] = ("prediction",)  # all that an answer may have
    batch_tokens: ClassVar[int] = 2048
    batches_in_chunk: ClassVar[int] = 8

    def __init__(self, request: Request, model: Any, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.data = request.config.data
        self.model = model
        self._tokenizer = tokenizer

        self.classes = self._named_classes()
        self.own_labels = OwnLabels(self.data, self.classes, self.rows)
        self.is_causal = not hasattr(model.base_model, "embeddings")
        self.pad_id = getattr(model.config, "pad_token_id", None)
        size = self.data.micro_batch_size
        self.batch_size = BATCH_SIZE if size == "auto" else size

        self.positions = _positions_of(model)
        self.rope_changes_after = _length_where_rope_changes(model)
        tokenizer_limit = tokenizer.hf.model_max_length if tokenizer else _UNLIMITED
        self.longest = min(self.positions, self.data.seq_length or tokenizer_limit)

    @abstractmethod
    def encode(self, rows: list[Row], tally: Tally) -> list[Input]:
        """Tokenize rows that are not empty."""

    @abstractmethod
    def answers(self, rows: list[Row], inputs: list[Input], tally: Tally) -> list[Answer]:
        """Run the model on the inputs of one batch of rows."""

    def is_empty(self, row: Row) -> bool:
        """Tell whether a row has nothing to read in the columns of its input."""
        return has_nothing_in(row, ["input_ids", self.data.text_column])

    def verdict(self, row: Row, row_input: Input, answer: Answer) -> Answer:
        """Return the columns that say how good an answer is. A row without a label gets none."""
        return {}

    def notices(self) -> list[str]:
        """Return what the user must know of how this model is run."""
        return []

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError(
                "The model has no tokenizer, so it cannot read text. "
                "Copy its tokenizer's files into it."
            )
        return self._tokenizer

    @cached_property
    def is_tokenized(self) -> bool:
        """Whether the rows hold token ids. As in training, the first one tells."""
        filled = (row for row in self.rows() if not row.is_empty)
        return bool(next(filled).column("input_ids"))

    def rows(self, diagnostics: Diagnostics | None = None) -> Iterator[Row]:
        for row in self.join_lines(self.request.rows(diagnostics)):
            if row.is_line:
                values = {self.data.text_column: row.values["text"].removesuffix("\n")}
                yield replace(row, values=values, is_line=False, columns_known=True)
            else:
                yield row

    def join_lines(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Return the rows to answer, where one may span several lines of a file."""
        return rows

    def read(self, rows: list[Row], tally: Tally) -> list[Input]:
        """Return each row's input, without tokens if it is empty. Any mistake shows here."""
        filled = [index for index, row in enumerate(rows) if not self.is_empty(row)]
        inputs = [Input([])] * len(rows)
        if filled:
            encoded = self.encode([rows[index] for index in filled], tally)
            for index, row_input in zip(filled, encoded, strict=True):
                self._check_fit(rows[index], row_input)
                inputs[index] = row_input

        tally.diagnostics.findings.pop(NO_TOKENS.code, None)  # here such a row is not skipped
        for row, row_input in zip(rows, inputs, strict=True):
            if not row_input.tokens:
                tally.diagnostics.report(_EMPTY, row.location)
        return inputs

    def predict(self, rows: list[Row], tally: Tally) -> list[Answer]:
        """Return an answer for each row, in order."""
        inputs = self.read(rows, tally)
        answers: list[Answer] = [{"prediction": None} for _ in rows]
        for indices in self.batches(inputs):
            batch_rows = [rows[index] for index in indices]
            batch_answers = self.answers(batch_rows, [inputs[index] for index in indices], tally)
            for index, answer in zip(indices, batch_answers, strict=True):
                answers[index] = answer

        for row, row_input, answer in zip(rows, inputs, answers, strict=True):
            if row_input.tokens:
                answer |= self._verdict_if_any(row, row_input, answer, tally.diagnostics)
        return answers

    def batches(self, inputs: Sequence[Input]) -> Iterator[list[int]]:
        """Group the indices of the inputs that have tokens by length, the longest first."""
        waiting = [index for index, row_input in enumerate(inputs) if row_input.tokens]
        waiting.sort(key=lambda index: len(inputs[index].tokens), reverse=True)
        start = 0
        while start < len(waiting):
            longest = len(inputs[waiting[start]].tokens)
            stop = start + self.rows_in_batch(longest)
            yield waiting[start:stop]
            start = stop

    def rows_in_batch(self, longest: int) -> int:
        if self.pad_id is None:  # a decoder finds a text's end by the pad token
            return 1
        if longest > self.rope_changes_after:
            return 1
        return max(1, min(self.batch_size, self.batch_tokens // longest))

    def arguments(self, inputs: list[Input], pad_left: bool = False) -> dict[str, Tensor]:
        """Return the model's arguments for one batch, each as [inputs, longest]."""
        tokens = [row_input.tokens for row_input in inputs]
        longest = max(len(row) for row in tokens)

        def padded(rows: list[list[int]], value: int) -> Tensor:
            full_rows = []
            for row in rows:
                padding = [value] * (longest - len(row))
                full_rows.append(padding + row if pad_left else row + padding)
            return torch.tensor(full_rows, device=self.model.device)

        arguments = {
            "input_ids": padded(tokens, self.pad_id or 0),
            "attention_mask": padded([[1] * len(row) for row in tokens], 0),
        }
        types = [row_input.types or [0] * len(row_input.tokens) for row_input in inputs]
        if token_types_of(self.model) and any(map(any, types)):
            arguments["token_type_ids"] = padded(types, 0)
        return arguments

    def logits(self, inputs: list[Input]) -> Tensor:
        arguments = self.arguments(inputs)
        logits = self.model(**arguments).logits
        is_nan = logits.isnan().any(dim=-1)
        if is_nan.ndim == 2:  # [inputs, longest], of which nobody reads the padding
            is_nan &= arguments["attention_mask"].bool()
        refuse_nan(is_nan)
        return logits

    def _named_classes(self) -> Classes:
        """Return the head's classes. As in training, `data.label_names` names unnamed ones."""
        id2label = self.model.config.id2label or {}
        classes = tuple(str(id2label[index]) for index in sorted(id2label))
        named = tuple(names_by_number(self.data.label_names).values())
        return named if fits_unnamed_head(named, classes) else classes

    def _check_fit(self, row: Row, row_input: Input) -> None:
        largest_token = max(row_input.tokens, default=0)
        if largest_token >= self.model.get_input_embeddings().num_embeddings:
            raise UserError(
                f"{row.location} has the token {largest_token}, which the model lacks. "
                "Use its own tokenizer."
            )
        largest_type = max(row_input.types or [0])
        if 0 < token_types_of(self.model) <= largest_type:
            raise UserError(
                f"{row.location} has the token type {largest_type}, which the model lacks. "
                "Remove the column token_type_ids, or use the model's own tokenizer."
            )

    def _verdict_if_any(
        self, row: Row, row_input: Input, answer: Answer, diagnostics: Diagnostics
    ) -> Answer:
        """Return the verdict on an answer. A prediction needs no label, so a bad one stops none."""
        try:
            verdict = self.verdict(row, row_input, answer)
        except UserError as error:
            diagnostics.report(_unusable_label(str(error)), row.location)
            return {}
        if verdict and self.own_labels.took_numbers_as_places:
            diagnostics.report(_NUMBERED, row.location, *self.classes)
        return verdict


def refuse_nan(is_nan: Tensor) -> None:
    """Stop if any logit is NaN. Its `argmax` would pass for the first class or token."""
    if is_nan.any():
        raise UserError(
            "The model gives NaN in place of an answer. Try precision=fp32. If that does the same, "
            "its weights are damaged or its training diverged, so use an earlier checkpoint."
        )


def _unusable_label(reason: str) -> Finding:
    """Return the finding for such a row. Of several, the user is told the first one's reason."""
    as_text = reason.replace("{", "{{").replace("}", "}}")
    return Finding("unusable-label", "{row} has a label that cannot be compared. " + as_text)


def has_nothing_in(row: Row, names: Sequence[str]) -> bool:
    """Tell whether all that a row has of these columns are null or blank.

    A row that lacks them all is a mistake, unless it has nothing else either.
    """
    cells = [row.get(name, "") for name in names if row.has_column(name)]
    if not cells:
        return row.is_empty
    return all(is_missing(cell) or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def token_types_of(model: Any) -> int:
    return getattr(model.config, "type_vocab_size", None) or 0


def _length_where_rope_changes(model: Any) -> int:
    """Return the most tokens that leave the model's rotary frequencies as they are.

    `transformers` takes them from a batch's longest row, so a longer one would change the others.
    """
    rope = getattr(model.config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    lengths = [_UNLIMITED]
    for parameters in by_layer_type or [rope]:
        if parameters.get("rope_type") == "longrope":
            lengths.append(parameters["original_max_position_embeddings"])
        elif parameters.get("rope_type") == "dynamic":
            lengths.append(model.config.max_position_embeddings)
    return min(lengths)


def _positions_of(model: Any) -> int:
    """Return how many tokens the model takes. Its class may be any that `transformers` has."""
    positions = getattr(model.config, "max_position_embeddings", None) or _UNLIMITED
    embeddings = getattr(model.base_model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    if padding_index is None:
        return positions
    return positions - (padding_index + 1)  # RoBERTa counts its positions from there
