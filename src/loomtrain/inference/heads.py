"""Predictions that take one pass: classes, scores, tags and masked tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from loomtrain.data import Row, Source
from loomtrain.data.sources.conll import sentences
from loomtrain.data.sources.readers import suffix_of
from loomtrain.errors import UserError
from loomtrain.inference.base import Answer, Example, Predictor
from loomtrain.tasks.classification import Classification
from loomtrain.tasks.multi_label import MultiLabel
from loomtrain.tasks.regression import Regression
from loomtrain.tasks.text_base import CHARACTERS_A_TOKEN
from loomtrain.tasks.token_classification import TokenClassification, first_tokens, words_of


class Classes(Predictor):
    auto_class = "AutoModelForSequenceClassification"

    def example(self, row: Row) -> Example:
        if row.column("input_ids"):
            return self.from_ids(row)
        columns = {"data.text_column": self.data.text_column, "data.text_pair_column": self.data.text_pair_column}
        texts = [row.text(name, key)[: CHARACTERS_A_TOKEN * self.longest] for key, name in columns.items() if name]
        # As a batch, since alone an empty second text would count as none.
        result = self.tokenizer.hf(*([text] for text in texts), truncation=True, max_length=self.longest)
        self.note_truncated(bool(result.encodings and result.encodings[0].overflowing))
        return Example(result["input_ids"][0], result.get("token_type_ids", [None])[0])

    def answers(self, examples: list[Example]) -> list[Answer]:
        return [self.answer(logits) for logits in self.logits(examples).float().cpu()]

    def answer(self, logits: Any) -> Answer:
        scores, best = logits.softmax(0).tolist(), int(logits.argmax())
        every = dict(zip(self.classes, scores, strict=True))
        return {"prediction": self.classes[best], "probability": scores[best], "probabilities": every}

    def label(self, row: Row) -> Any:
        return Classification.label_of(row, self.data, self.classes)


class ClassSets(Classes):
    def answer(self, logits: Any) -> Answer:
        every = dict(zip(self.classes, logits.sigmoid().tolist(), strict=True))
        chosen = [name for name, logit in zip(self.classes, logits.tolist(), strict=True) if logit > 0]
        return {"prediction": chosen, "probability": [every[name] for name in chosen], "probabilities": every}

    def label(self, row: Row) -> Any:
        return MultiLabel.label_of(row, self.data, self.classes)


class Scores(Classes):
    def answer(self, logits: Any) -> Answer:
        return {"prediction": logits.squeeze(0).tolist()}

    def label(self, row: Row) -> Any:
        label = Regression.label_of(row, self.data, self.classes)
        if label is not None and np.size(label) != len(self.classes):
            raise UserError(f"The model gives {len(self.classes)} scores. Name that many columns in data.label_column.")
        return label

    def compare(self, prediction: Any, label: Any) -> Answer:
        return {"error": np.subtract(prediction, label).tolist()}


class Tags(Predictor):
    auto_class = "AutoModelForTokenClassification"

    def rows(self) -> Iterator[Row]:
        """In any other text file, a line is a sentence."""
        data = self.request.data
        is_conll = isinstance(data, Source) and data.dataset is None and suffix_of(data.files[0]).startswith(".conll")
        return sentences(self.request.rows(), self.data) if is_conll else super().rows()

    def example(self, row: Row) -> Example:
        words = words_of(row, self.data)
        tokens, positions = first_tokens(self.tokenizer.hf, words, self.longest) if words else ([], np.zeros(0))
        self.counts[f"have words without a tag, such as those past {self.longest} tokens"] += bool(
            (positions < 0).any()
        )
        return Example(tokens, detail=positions.tolist())

    def answers(self, examples: list[Example]) -> list[Answer]:
        scores, best = (each.tolist() for each in self.logits(examples).float().softmax(2).max(2))
        return [
            {
                "prediction": [self.classes[tags[at]] if at >= 0 else None for at in example.detail],
                "probability": [own[at] if at >= 0 else None for at in example.detail],
            }
            for example, own, tags in zip(examples, scores, best, strict=True)
        ]

    def label(self, row: Row) -> Any:
        return TokenClassification.label_of(row, self.data, self.classes)


class Masks(Predictor):
    auto_class = "AutoModelForMaskedLM"
    batch_tokens = 512  # each has a logit for the whole vocabulary

    def example(self, row: Row) -> Example:
        hf, text = self.tokenizer.hf, row.text(self.data.text_column, "data.text_column")
        tokens = hf(text[: CHARACTERS_A_TOKEN * self.longest], truncation=True, max_length=self.longest)["input_ids"]
        masks = [position for position, token in enumerate(tokens) if token == hf.mask_token_id]
        if hf.mask_token not in text:
            raise UserError(f"{row.where} has no mask. Write {hf.mask_token} where a token is to be filled in.")
        if len(masks) < text.count(hf.mask_token):
            raise UserError(f"{row.where} has a mask past its first {self.longest} tokens. Shorten it.")
        return Example(tokens, detail=(text, masks))

    def answers(self, examples: list[Example]) -> list[Answer]:
        return [
            self._answer(logits, *each.detail) for logits, each in zip(self.logits(examples), examples, strict=True)
        ]

    def _answer(self, logits: Any, text: str, masks: list[int]) -> Answer:
        hf = self.tokenizer.hf
        scores, best = (each.tolist() for each in logits[masks].float().softmax(1).max(1))
        words = [hf.decode([token]) for token in best]
        first, *rest = text.split(hf.mask_token)
        filled = first + "".join(word.strip() + after for word, after in zip(words, rest, strict=False))
        one = len(masks) == 1
        return {"prediction": words[0] if one else words, "probability": scores[0] if one else scores, "filled": filled}
