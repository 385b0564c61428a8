"""Predict each next token."""

import numpy as np

from loomtrain.data import IGNORE, Columns, Rows, Sequence, Source, Tokenizer
from loomtrain.data.token_cache import TokenBlocks
from loomtrain.data.tokenization import token_stream
from loomtrain.tasks.lm_base import PretrainingTask


class CausalLM(PretrainingTask):
    causal = True
    pipeline = "text-generation"
    sparse_labels = False

    def read(self, source: Source) -> Rows:
        self.stop_where_documents_end()
        return super().read(source)

    def token_blocks(self, source: Source, tokenizer: Tokenizer) -> TokenBlocks:
        data, before, eos = self.config.data, tokenizer.metadata["before"], tokenizer.metadata["eos"]
        after = [] if eos is None else [eos]
        stream = token_stream(source, data.text_column, tokenizer, before, after, data.split_special_tokens)
        return TokenBlocks(stream, self.seq_length)

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = row["labels"] if len(row.get("labels", ())) else row["tokens"]
        return [Sequence(row["tokens"], np.append(labels[1:], IGNORE))]
