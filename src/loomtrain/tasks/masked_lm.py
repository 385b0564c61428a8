"""Predict hidden tokens from both sides."""

from functools import cached_property

import numpy as np

from loomtrain import streams
from loomtrain.data.batch import IGNORE, Sequence
from loomtrain.data.encode import token_stream
from loomtrain.data.source import Source
from loomtrain.data.store import Blocks, Columns, Rows
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError
from loomtrain.tasks.language import LanguageTask


class MaskedLM(LanguageTask):
    def read(self, source: Source) -> Rows:
        mask = self._facts["mask"]
        if mask is None or mask >= self.architecture.vocab_size:
            raise UserError("The tokenizer has no mask token that the model knows. Set data.tokenizer.type to its own.")
        return super().read(source)

    def blocks(self, source: Source, tokenizer: Tokenizer) -> Blocks:
        before, after = tokenizer.facts["before"], tokenizer.facts["after"]
        stream = token_stream(source, self.config.data.text_column, tokenizer, [], after)
        return Blocks(stream, self.seq_length, tuple(before), tuple(after))

    @cached_property
    def _facts(self) -> dict:
        return self.needed_tokenizer("task=masked_lm needs a mask token").facts

    @cached_property
    def _ordinary(self) -> np.ndarray:
        return np.setdiff1d(np.arange(min(self._facts["size"], self.architecture.vocab_size)), self._facts["special"])

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        """Of the chosen tokens 80% become the mask, 10% another token, and 10% stay."""
        tokens, random = row["tokens"], streams.stream("mask", *key)
        choice, fate = random.random((2, len(tokens)))
        chosen = (choice < self.config.data.mask_probability) & ~np.isin(tokens, self._facts["special"])
        others = random.choice(self._ordinary, len(tokens))
        shown = np.select([chosen & (fate < 0.8), chosen & (fate < 0.9)], [self._facts["mask"], others], tokens)
        return [Sequence(shown, np.where(chosen, tokens, IGNORE), row.get("types"))]

    def most_targets(self, sequences: int) -> int:
        """Eight deviations above the mean. More would only cost a graph."""
        mean = self.config.data.mask_probability * sequences * self.seq_length
        return round(mean + 8 * mean**0.5 + 8)

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        return super().metrics(sums) | {"accuracy": sums[2] / sums[1]}
