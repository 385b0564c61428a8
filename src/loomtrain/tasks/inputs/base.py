"""What the model reads of one row."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from loomtrain.data import Columns, Tokenizer
from loomtrain.data.tokenized import Cut
from loomtrain.data.windows import Frame, windows_of

# Far more than any token has. Text past this cannot reach the model, so it is not tokenized.
CHARACTERS_A_TOKEN = 256
NO_TOKEN = -1  # the position of a word that was truncated, or has no token of its own


@dataclass(frozen=True)
class Input:
    tokens: list[int]
    types: list[int] | None = None  # None if the row has none
    # Where a head that answers at single tokens is read: at each word, or at each mask.
    positions: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @classmethod
    def of_columns(cls, columns: Columns) -> "Input":
        """Return the input of a row that came tokenized. Without columns, it has no tokens."""
        if not columns:
            return cls([])
        types = columns["types"].tolist() if "types" in columns else None
        return cls(columns["tokens"].tolist(), types)

    def columns(self) -> Columns:
        """Return the tokens and their types as the cache holds them."""
        columns = {"tokens": np.array(self.tokens)}
        if self.types is not None:
            columns["types"] = np.array(self.types)
        return columns

    def in_windows(self, limit: int, frame: Frame) -> Iterator[tuple["Input", np.ndarray]]:
        """Yield overlapping parts of up to `limit` tokens, with the positions that each answers.

        Those are given by their numbers in `positions`. Each has exactly one part, unless it is
        NO_TOKEN, and a part that would have none is left out.
        """
        numbers = np.flatnonzero(self.positions != NO_TOKEN)
        positions = self.positions[numbers]
        columns = self.columns()
        for window in windows_of(len(self.tokens), limit, frame, overlap=True):
            own = window.own_among(positions)
            if own.start == own.stop:
                continue
            part = Input.of_columns({name: row[window.indices] for name, row in columns.items()})
            yield Input(part.tokens, part.types, window.locate(positions[own])), numbers[own]


def within_reach(text: str, limit: int, tokenizer: Tokenizer) -> str:
    """Return as much of a text as could be left when it is truncated to `limit` tokens."""
    characters = CHARACTERS_A_TOKEN * limit
    if tokenizer.hf.truncation_side == "left":
        return text[-characters:]
    return text[:characters]


def cut_for(tokenizer: Tokenizer | None, causal: bool) -> Cut:
    """Return how token ids are truncated: as the tokenizer would truncate their text."""
    if tokenizer and tokenizer.settings.get("truncation_side") == "left":
        return Cut(at_start=True, keeps_frame=bool(tokenizer.info.before))
    return Cut(keeps_frame=not causal)


def for_labelled_texts(tokenizer: Tokenizer, split_special: bool, token_types: int) -> Tokenizer:
    """Return the tokenizer with the settings by which a classifier's texts are encoded.

    An export carries them, so that `transformers` gives its model the same input.
    """
    settings: dict[str, object] = {}
    if split_special:
        settings["split_special_tokens"] = True
    if token_types == 1:  # such a model has no embedding for the type of a second text
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    return tokenizer.with_settings(**settings) if settings else tokenizer
