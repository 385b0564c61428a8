"""The input of a tagger: a sentence's tokens, and where among them each word begins."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from loomtrain.config.schema import Data
from loomtrain.data import IGNORE, Row, Tokenizer
from loomtrain.data.diagnostics import Finding
from loomtrain.data.token_cache import Tally
from loomtrain.data.tokenized import Cut, read_tokenized
from loomtrain.data.tokenizer_info import HfTokenizer
from loomtrain.data.windows import Frame
from loomtrain.errors import UserError
from loomtrain.tasks.cells import as_list, list_in
from loomtrain.tasks.inputs.base import CHARACTERS_A_TOKEN, NO_TOKEN, Input, cut_for
from loomtrain.tasks.reading.options import Options, tokenizer_key

WORD_COLUMNS = ("tokens", "words")

_WORD_WITHOUT_TOKEN = Finding(
    "word-without-token", "{row} has a word without a token of its own, which is not tagged."
)
# In a sentence, a space sets a bracket off from the next word: ( 1996 ). A printed list has none
# there, or else a quoted word follows it at once.
_OPENS_WITH_BRACKET_WORD = re.compile(r"""\s*+(?:[({]\s|\[\s++(?!["']\S))""")


@dataclass(frozen=True)
class WordOptions(Options):
    limit: int
    tokenizer_key: str | None
    text_column: str
    split_long_rows: bool
    split_special_tokens: bool
    spaces_begin_words: bool
    read_numpy_lists: bool


@dataclass(frozen=True)
class TokenizedWordOptions(Options):
    limit: int
    causal: bool
    cut: Cut
    split_long_rows: bool


class WordEncoder:
    """Encodes rows of words. An input has a position for each word."""

    def __init__(self, data: Data, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self.options = WordOptions(
            limit=limit,
            tokenizer_key=tokenizer_key(tokenizer),
            text_column=data.text_column,
            split_long_rows=data.split_long_rows,
            split_special_tokens=data.split_special_tokens,
            spaces_begin_words=data.spaces_begin_words,
            read_numpy_lists=data.read_numpy_lists,
        )

    def inputs(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, Input]]:
        """Yield each row with its input, which is whole if long rows are divided."""
        tokenizer = self._tokenizer
        options = self.options
        truncate_at = None if options.split_long_rows else options.limit
        frame = tokenizer.info.before + tokenizer.info.after
        for row in rows:
            words = words_of(row, options.text_column, options.read_numpy_lists)
            sentence = first_tokens(tokenizer.hf, words, truncate_at, options.spaces_begin_words)
            self._note_lost_words(row, sentence, len(sentence.tokens) == truncate_at, tally)
            tally.diagnostics.count_control_tokens(tokenizer.control_tokens, sentence.tokens, frame)
            yield row, sentence

    def frame(self, sentence: Input) -> Frame:
        """Return the special tokens that each window of a long row repeats."""
        return Frame.of(np.array(sentence.tokens), self._tokenizer)

    def _note_lost_words(self, row: Row, sentence: Input, is_full: bool, tally: Tally) -> None:
        has_token = sentence.positions != NO_TOKEN
        if self._tokenizer.hf.truncation_side == "left":
            has_token = has_token[::-1]
        if is_full and len(has_token) and not has_token[-1]:
            tally.truncated += 1
            has_token = np.trim_zeros(has_token, "b")
        if not has_token.all():
            tally.diagnostics.report(_WORD_WITHOUT_TOKEN, row.location)


class TokenizedWordEncoder:
    """Encodes rows that hold token ids. Any token may have a tag, so an input has all positions."""

    def __init__(self, data: Data, tokenizer: Tokenizer | None, limit: int, causal: bool) -> None:
        cut = cut_for(tokenizer, causal)
        self.options = TokenizedWordOptions(limit, causal, cut, data.split_long_rows)

    def inputs(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, Input]]:
        """Yield each row with its input, which is whole if long rows are divided."""
        for row in rows:
            columns = read_tokenized(row, tally, self._truncate_at, cut=self.options.cut)
            sentence = Input.of_columns(columns)
            yield row, replace(sentence, positions=np.arange(len(sentence.tokens)))

    def tags(self, row: Row) -> list[int]:
        """Return the row's `labels`, for the tokens that its input has."""
        row.get("labels", "data.train_dir")  # refuses a row without them
        columns = read_tokenized(row, Tally(), self._truncate_at, labels=True, cut=self.options.cut)
        if "labels" in columns:
            return columns["labels"].tolist()
        return [IGNORE] * len(columns.get("tokens", ()))

    def frame(self, sentence: Input) -> Frame:
        """Return the special tokens that each window of a long row repeats."""
        return Frame() if self.options.causal else Frame(1, 1)

    @property
    def _truncate_at(self) -> int | None:
        return None if self.options.split_long_rows else self.options.limit


def word_column(row: Row, text_column: str) -> str:
    """Return the column of words. By default, `tokens` or `words` goes before a `text` string."""
    if text_column != "text" or isinstance(row.values.get("text"), list):
        return text_column
    return row.column(*WORD_COLUMNS) or text_column


def words_of(row: Row, text_column: str, reads_numpy_lists: bool = True) -> list[str]:
    column = word_column(row, text_column)
    value = row.get(column, "data.text_column")
    if isinstance(value, str):
        words = _printed_words(row, column, value, reads_numpy_lists)
    else:
        words = as_list(value)
    if words is None:
        return row.text(column, "data.text_column").split()
    return [_as_text(word, row, column) for word in words]


def _printed_words(
    row: Row, column: str, text: str, reads_numpy_lists: bool
) -> list[object] | None:
    """Return the words of a printed list, or None for a sentence, even one such as (1996)."""
    if _OPENS_WITH_BRACKET_WORD.match(text):
        return None
    has_quoted_word = "'" in text or '"' in text
    words = list_in(row, column, text, reads_numpy_lists and has_quoted_word)
    if not words:
        return words

    # A tuple of one word is printed with a comma after it.
    is_quotation = len(words) == 1 and text.rstrip().endswith(('")', "')"))
    return words if has_quoted_word and not is_quotation else None


def _as_text(word: object, row: Row, column: str) -> str:
    if type(word) is str and word.isascii():  # the usual case, which needs no check
        return word
    return Row(row.location, {column: word}).text(column, "")  # it refuses what is no text


def first_tokens(
    tokenizer: HfTokenizer, words: list[str], limit: int | None, spaces_begin_words: bool
) -> Input:
    """Tokenize a sentence, up to `limit` tokens if there is one, and find where its words begin.

    The words are joined by spaces: alone, a word may get other tokens than in running text.
    """
    text = " ".join(words)
    if limit is not None and tokenizer.truncation_side == "right":
        text = text[: CHARACTERS_A_TOKEN * limit]
    # At the start, it is cut only once its words are found: the rest of one is no beginning.
    cuts_start = limit is not None and tokenizer.truncation_side == "left"
    end_limit = None if cuts_start else limit
    encoding = tokenizer(
        text,
        truncation=end_limit is not None,
        max_length=end_limit,
        return_special_tokens_mask=True,
        return_offsets_mapping=tokenizer.is_fast,
        verbose=False,  # it would warn of a row that is longer than the model's positions
    )
    tokens = encoding["input_ids"]
    text_positions = np.flatnonzero(np.equal(encoding["special_tokens_mask"], 0))

    if tokenizer.is_fast:
        offsets = encoding["offset_mapping"]
        positions = _by_offsets(words, text, text_positions, offsets)
        if spaces_begin_words:
            positions = _at_lone_spaces(positions, text, offsets, encoding.word_ids())
    else:
        special_tokens = len(tokens) - len(text_positions)
        room = None if end_limit is None else end_limit - special_tokens
        positions = _by_counting(tokenizer, words, text, text_positions, room)

    sentence = Input(tokens, positions=positions)
    if limit is not None and len(tokens) > limit:
        return _without(sentence, text_positions[: len(tokens) - limit])
    return sentence


def _without(sentence: Input, dropped: np.ndarray) -> Input:
    """Return a sentence without its first text tokens, which are at the `dropped` positions."""
    tokens = np.delete(sentence.tokens, dropped).tolist()
    is_kept = sentence.positions > dropped.max(initial=NO_TOKEN)
    return Input(tokens, positions=np.where(is_kept, sentence.positions - len(dropped), NO_TOKEN))


def _at_lone_spaces(
    positions: np.ndarray, text: str, offsets: list[tuple[int, int]], word_ids: list[int | None]
) -> np.ndarray:
    """Move each word's position to the token before it, if that is only the word's own space.

    `transformers` counts such a token to the word, so taggers that were trained with it answer
    there.
    """
    moved = positions.copy()
    for word in np.flatnonzero(positions > 0):
        before = positions[word] - 1
        start, end = offsets[before]
        if word_ids[before] == word_ids[before + 1] and not text[start:end].strip():
            moved[word] = before
    return moved


def _by_offsets(
    words: list[str], text: str, text_positions: np.ndarray, offsets: list[tuple[int, int]]
) -> np.ndarray:
    positions = np.full(len(words), NO_TOKEN)
    word_ends = np.cumsum([len(word) + 1 for word in words], dtype=int) - 1
    for position in text_positions[::-1]:  # so that a word's first token is written last
        start, end = offsets[position]
        # A token may begin with the space before its word, or be only that.
        piece = text[start:end].lstrip()
        if piece:
            word = word_ends.searchsorted(end - len(piece), "right")
            positions[word] = position
    return positions


def _by_counting(
    tokenizer: HfTokenizer,
    words: list[str],
    text: str,
    text_positions: np.ndarray,
    room: int | None,
) -> np.ndarray:
    """Find the words by counting their tokens, for a slow tokenizer, which gives no offsets."""
    positions = np.full(len(words), NO_TOKEN)
    counted = 0
    for index, whole_word in enumerate(words):
        word = whole_word[: len(text)]
        in_running_text = f" {word}" if index else word
        counted += len(tokenizer.tokenize(in_running_text))
        own_tokens = len(tokenizer.tokenize(word))
        first = counted - own_tokens
        if first >= len(text_positions):
            break
        if own_tokens:
            positions[index] = text_positions[first]

    expected = counted if room is None else min(counted, room)
    if expected != len(text_positions):
        raise UserError(
            f"The tokenizer does not tell where the words of {text[:60]!r} begin. Use a fast one."
        )
    return positions
