"""Predictions at single tokens: a tag for each word of a row, or a token for each of its masks."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loomtrain.data import Row
from loomtrain.data.sources.conll import sentences_to_tag
from loomtrain.data.token_cache import Tally
from loomtrain.data.windows import Frame
from loomtrain.inference.base import Predictor, has_nothing_in
from loomtrain.inference.results import Answer
from loomtrain.tasks.inputs.base import Input
from loomtrain.tasks.inputs.masks import MaskEncoder
from loomtrain.tasks.inputs.words import WORD_COLUMNS, TokenizedWordEncoder, WordEncoder
from loomtrain.tasks.labelled.tagged_rows import SentenceEncoder


class Choice(NamedTuple):
    """The likeliest of a head's outputs at one position."""

    output: int
    probability: float


class _Window(NamedTuple):
    input: Input
    choices: list[Choice | None]  # its row's, to be filled in
    numbers: np.ndarray  # of its positions among those


class AtPositions(Predictor):
    """Reads the head at each of an input's `positions`. A long row is read in windows."""

    @abstractmethod
    def frame(self, row_input: Input) -> Frame:
        """Return the special tokens that each window repeats."""

    @abstractmethod
    def answer(self, row: Row, choices: list[Choice | None]) -> Answer:
        """Return a row's answer. A word that has no token has no choice."""

    def answers(self, rows: list[Row], inputs: list[Input], tally: Tally) -> list[Answer]:
        choices_by_row = []
        windows = []
        for row_input in inputs:
            choices: list[Choice | None] = [None] * len(row_input.positions)
            choices_by_row.append(choices)
            for part, numbers in row_input.in_windows(self.longest, self.frame(row_input)):
                windows.append(_Window(part, choices, numbers))
        for indices in self.batches([window.input for window in windows]):
            self._choose([windows[index] for index in indices])
        return [self.answer(row, found) for row, found in zip(rows, choices_by_row, strict=True)]

    def _choose(self, windows: list[_Window]) -> None:
        """Run one batch of windows, and fill in their rows' choices."""
        batch_logits = self.logits([window.input for window in windows])
        for window, logits in zip(windows, batch_logits, strict=True):
            best = logits[window.input.positions.tolist()].float().softmax(1).max(1)
            found = map(Choice, best.indices.tolist(), best.values.tolist())
            for number, choice in zip(window.numbers, found, strict=True):
                window.choices[number] = choice


class Tags(AtPositions):
    auto_class = "AutoModelForTokenClassification"
    columns = ("prediction", "probability", "correct")

    @cached_property
    def _encoder(self) -> SentenceEncoder:
        if self.is_tokenized:
            return TokenizedWordEncoder(self.data, self._tokenizer, self.longest, self.is_causal)
        return WordEncoder(self.data, self.tokenizer, self.longest)

    def join_lines(self, rows: Iterator[Row]) -> Iterator[Row]:
        return sentences_to_tag(rows, self.data, self.classes)

    def is_empty(self, row: Row) -> bool:
        usual = WORD_COLUMNS if self.data.text_column == "text" else ()
        return has_nothing_in(row, ["input_ids", self.data.text_column, *usual])

    def encode(self, rows: list[Row], tally: Tally) -> list[Input]:
        sentences = [sentence for _, sentence in self._encoder.inputs(rows, tally)]
        return [sentence if len(sentence.positions) else Input([]) for sentence in sentences]

    def frame(self, row_input: Input) -> Frame:
        return self._encoder.frame(row_input)

    def answer(self, row: Row, choices: list[Choice | None]) -> Answer:
        return {
            "prediction": [self.classes[choice.output] if choice else None for choice in choices],
            "probability": [choice.probability if choice else None for choice in choices],
        }

    def verdict(self, row: Row, row_input: Input, answer: Answer) -> Answer:
        tags = self.own_labels.tags_of(row, row_input, self._encoder)
        if tags is None:
            return {}
        return {"correct": all(answer["prediction"][word] == tag for word, tag in tags.items())}


class Masks(AtPositions):
    auto_class = "AutoModelForMaskedLM"
    columns = ("prediction", "probability", "filled")
    batch_tokens = 512  # each has a logit for the whole vocabulary

    @cached_property
    def _encoder(self) -> MaskEncoder:
        return MaskEncoder(self.data, self.tokenizer)

    def encode(self, rows: list[Row], tally: Tally) -> list[Input]:
        return [text for _, text in self._encoder.inputs(rows, tally)]

    def frame(self, row_input: Input) -> Frame:
        return Frame.of(np.array(row_input.tokens), self.tokenizer)

    def answer(self, row: Row, choices: list[Choice | None]) -> Answer:
        best = [choice for choice in choices if choice]  # as every mask has one
        words = [self.tokenizer.hf.decode([choice.output]) for choice in best]
        probabilities = [choice.probability for choice in best]

        start, *after_masks = self._encoder.text_of(row).split(self._encoder.mask)
        rest = [word.strip() + after for word, after in zip(words, after_masks, strict=False)]
        filled = "".join([start, *rest])

        if len(words) == 1:
            return {"prediction": words[0], "probability": probabilities[0], "filled": filled}
        return {"prediction": words, "probability": probabilities, "filled": filled}
