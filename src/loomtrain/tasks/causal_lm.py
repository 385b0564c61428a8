"""Predict each next token."""

import numpy as np

from loomtrain.data import IGNORE, Columns, Rows, Sequence, Source, Tokenizer
from loomtrain.data.token_stream import TokenBlocks, token_stream
from loomtrain.tasks.lm_base import PretrainingTask, by_document


class CausalLM(PretrainingTask):
    causal = True
    pipeline = "text-generation"
    sparse_labels = False

    def read(self, source: Source) -> Rows:
        rows = super().read(source)
        self.stop_where_documents_end()  # now that the vocabulary has grown, if it does
        return rows

    def token_blocks(self, source: Source, tokenizer: Tokenizer) -> TokenBlocks:
        data, before, eos = self.config.data, tokenizer.metadata["before"], tokenizer.metadata["eos"]
        after = [] if eos is None else [eos]
        stream = token_stream(source, data.text_column, tokenizer, before, after, data.split_special_tokens, eos)
        return TokenBlocks(stream, self.seq_length, self.packs)

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = row["labels"] if len(row.get("labels", ())) else row["tokens"]
        documents = by_document(row, Sequence(row["tokens"], labels))
        return [Sequence(each.tokens, np.append(each.labels[1:], IGNORE)) for each in documents]
