"""Predictions for a whole text: its class, its set of classes, or its scores."""

from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from loomtrain.data import Row
from loomtrain.data.token_cache import Tally
from loomtrain.inference.base import Predictor, has_nothing_in
from loomtrain.inference.results import Answer
from loomtrain.tasks.cells import is_missing
from loomtrain.tasks.inputs.base import Input
from loomtrain.tasks.inputs.texts import TextEncoder, TokenizedTextEncoder


class Classes(Predictor):
    auto_class = "AutoModelForSequenceClassification"
    columns: ClassVar[tuple[str, ...]] = ("prediction", "probability", "probabilities", "correct")

    @cached_property
    def _encoder(self) -> TextEncoder | TokenizedTextEncoder:
        if self.is_tokenized:
            return TokenizedTextEncoder(self._tokenizer, self.longest, self.is_causal)
        return TextEncoder(self.data, self.tokenizer, self.longest)

    def notices(self) -> list[str]:
        if not self.request.has_own_task or self.model.config.problem_type:
            return []
        return [
            "The model was trained by a task of its own, and its outputs are read as one choice "
            "among classes. If they mean something else, set problem_type in its config.json: "
            "multi_label_classification for a yes or no each, or regression for plain numbers."
        ]

    def is_empty(self, row: Row) -> bool:
        pair_column = self.data.text_pair_column
        if not pair_column or row.column("input_ids"):
            return super().is_empty(row)
        # One text of a pair may be blank, as in training. With a null, there is no pair.
        pair = [self.data.text_column, pair_column]
        has_null = any(row.has_column(name) and is_missing(row.get(name, "")) for name in pair)
        return has_null or has_nothing_in(row, pair)

    def encode(self, rows: list[Row], tally: Tally) -> list[Input]:
        return [text for _, text in self._encoder.inputs(rows, tally)]

    def answers(self, rows: list[Row], inputs: list[Input], tally: Tally) -> list[Answer]:
        return [self.answer(logits) for logits in self.logits(inputs).float().cpu()]

    def answer(self, logits: Tensor) -> Answer:
        """Return one text's answer from its logits, which are [classes]."""
        probabilities = logits.softmax(0).tolist()
        best = int(logits.argmax())
        return {
            "prediction": self.classes[best],
            "probability": probabilities[best],
            "probabilities": dict(zip(self.classes, probabilities, strict=True)),
        }

    def verdict(self, row: Row, row_input: Input, answer: Answer) -> Answer:
        label = self.own_labels.class_of(row)
        return {} if label is None else {"correct": answer["prediction"] == label}


class ClassSets(Classes):
    def answer(self, logits: Tensor) -> Answer:
        probabilities = dict(zip(self.classes, logits.sigmoid().tolist(), strict=True))
        chosen = []
        for name, logit in zip(self.classes, logits.tolist(), strict=True):
            if logit > 0:
                chosen.append(name)
        return {
            "prediction": chosen,
            "probability": [probabilities[name] for name in chosen],
            "probabilities": probabilities,
        }

    def verdict(self, row: Row, row_input: Input, answer: Answer) -> Answer:
        labels = self.own_labels.classes_of(row)
        return {} if labels is None else {"correct": answer["prediction"] == labels}


class Scores(Classes):
    columns = ("prediction", "error")

    def notices(self) -> list[str]:
        return []

    def answer(self, logits: Tensor) -> Answer:
        return {"prediction": logits.squeeze(0).tolist()}  # a lone score is a number, not a list

    def verdict(self, row: Row, row_input: Input, answer: Answer) -> Answer:
        targets = self.own_labels.targets_of(row)
        if targets is None:
            return {}
        return {"error": np.subtract(answer["prediction"], np.squeeze(targets)).tolist()}
