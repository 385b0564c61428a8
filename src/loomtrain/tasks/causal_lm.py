"""Predict each next token."""

import numpy as np

from loomtrain.data import IGNORE, Columns, Sequence, Source, Tokenizer
from loomtrain.data.token_cache import TokenBlocks
from loomtrain.data.tokenization import token_stream
from loomtrain.tasks.lm_base import PretrainingTask


class CausalLM(PretrainingTask):
    causal = True
    pipeline = "text-generation"
    sparse_labels = False

    def token_blocks(self, source: Source, tokenizer: Tokenizer) -> TokenBlocks:
        before, eos = tokenizer.metadata["before"], tokenizer.metadata["eos"]
        stream = token_stream(source, self.config.data.text_column, tokenizer, before, [] if eos is None else [eos])
        return TokenBlocks(stream, self.seq_length)

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = row["labels"] if len(row.get("labels", ())) else row["tokens"]
        return [Sequence(row["tokens"], np.append(labels[1:], IGNORE))]
