"""Predict each next token."""

import numpy as np

from loomtrain.data.batch import IGNORE, Sequence
from loomtrain.data.encode import token_stream
from loomtrain.data.source import Source
from loomtrain.data.store import Blocks, Columns
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.tasks.language import LanguageTask


class CausalLM(LanguageTask):
    narrow = False

    def blocks(self, source: Source, tokenizer: Tokenizer) -> Blocks:
        before, eos = tokenizer.facts["before"], tokenizer.facts["eos"]
        stream = token_stream(source, self.config.data.text_column, tokenizer, before, [] if eos is None else [eos])
        return Blocks(stream, self.seq_length)

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = row["labels"] if len(row.get("labels", ())) else row["tokens"]
        return [Sequence(row["tokens"], np.append(labels[1:], IGNORE))]
