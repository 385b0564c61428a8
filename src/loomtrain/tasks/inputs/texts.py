"""The input of a head that gives one answer for each text, or pair of texts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from loomtrain.config.schema import Data
from loomtrain.data import Row, Tokenizer
from loomtrain.data.token_cache import Tally
from loomtrain.data.tokenization import groups
from loomtrain.data.tokenized import Cut, read_tokenized
from loomtrain.tasks.inputs.base import Input, cut_for, within_reach
from loomtrain.tasks.reading.options import Options, tokenizer_key

# A row counts as no fewer characters. It waits with all its columns until its group is tokenized.
_SMALLEST_ROW = 4096


@dataclass(frozen=True)
class TextOptions(Options):
    limit: int
    tokenizer_key: str | None
    text_column: str
    text_pair_column: str | None
    split_special_tokens: bool


@dataclass(frozen=True)
class TokenizedTextOptions(Options):
    limit: int
    cut: Cut


class EncodedText(NamedTuple):
    input: Input
    is_truncated: bool


class _RowTexts(NamedTuple):
    row: Row
    texts: list[str]

    def size(self) -> int:
        return max(_SMALLEST_ROW, sum(len(text) for text in self.texts))


class TextEncoder:
    """Encodes rows of texts."""

    def __init__(self, data: Data, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self.options = TextOptions(
            limit=limit,
            tokenizer_key=tokenizer_key(tokenizer),
            text_column=data.text_column,
            text_pair_column=data.text_pair_column,
            split_special_tokens=data.split_special_tokens,
        )

    def inputs(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, Input]]:
        """Yield each row with its input."""
        tokenizer = self._tokenizer
        # The special tokens that the tokenizer adds were not spelled out by any text.
        any_texts = ["a", "a"] if self.options.text_pair_column else ["a"]
        frame = tokenizer.hf(*any_texts)["input_ids"]

        for group in groups(map(self._texts_of, rows), _RowTexts.size):
            encoded = encode_texts(tokenizer, [texts for _, texts in group], self.options.limit)
            for (row, _), (text, is_truncated) in zip(group, encoded, strict=True):
                if is_truncated:
                    tally.truncated += 1
                tally.diagnostics.count_control_tokens(tokenizer.control_tokens, text.tokens, frame)
                yield row, text

    def _texts_of(self, row: Row) -> _RowTexts:
        texts = [row.text(self.options.text_column, "data.text_column")]
        if self.options.text_pair_column:
            texts.append(row.text(self.options.text_pair_column, "data.text_pair_column"))
        return _RowTexts(row, texts)


class TokenizedTextEncoder:
    """Encodes rows that hold the token ids of their texts."""

    def __init__(self, tokenizer: Tokenizer | None, limit: int, causal: bool) -> None:
        self.options = TokenizedTextOptions(limit, cut_for(tokenizer, causal))

    def inputs(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, Input]]:
        """Yield each row with its input. One that is all padding has no tokens."""
        for row in rows:
            columns = read_tokenized(row, tally, self.options.limit, cut=self.options.cut)
            yield row, Input.of_columns(columns)


def encode_texts(tokenizer: Tokenizer, examples: list[list[str]], limit: int) -> list[EncodedText]:
    """Tokenize examples that are all one text, or all two, and truncate each to `limit` tokens."""
    examples = [[within_reach(text, limit, tokenizer) for text in texts] for texts in examples]
    # They go as a batch even if there is only one, since alone an empty second text counts as none.
    columns = [list(column) for column in zip(*examples, strict=True)]
    batch = tokenizer.hf(*columns, truncation=True, max_length=limit)

    encoded = []
    for index, texts in enumerate(examples):
        tokens = batch["input_ids"][index]
        types = batch["token_type_ids"][index] if "token_type_ids" in batch else None
        if batch.encodings:
            is_truncated = bool(batch.encodings[index].overflowing)
        else:  # a slow tokenizer does not say
            is_truncated = len(tokens) == limit and _whole_length(tokenizer, texts) > limit
        encoded.append(EncodedText(Input(tokens, types), is_truncated))
    return encoded


def _whole_length(tokenizer: Tokenizer, texts: list[str]) -> int:
    return len(tokenizer.hf(*texts, verbose=False)["input_ids"])
