"""The input of a masked language model, for a text that has its masks already."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from loomtrain.config.schema import Data
from loomtrain.data import Row, Tokenizer
from loomtrain.data.chat.control_tokens import ControlTokens, marked_as_text
from loomtrain.data.token_cache import Tally
from loomtrain.errors import UserError
from loomtrain.tasks.inputs.base import Input


class MaskEncoder:
    """Gives a text the tokens of a document in training, and finds the masks among them."""

    def __init__(self, data: Data, tokenizer: Tokenizer) -> None:
        if tokenizer.info.mask is None:
            raise UserError("The model's tokenizer has no mask token. Give it its own tokenizer.")
        self._data = data
        self._tokenizer = tokenizer
        self._controls = ControlTokens(tokenizer)
        self.mask: str = tokenizer.hf.mask_token

    def inputs(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, Input]]:
        """Yield each row with its input."""
        info = self._tokenizer.info
        for row in rows:
            text = self.text_of(row)
            if self._data.split_special_tokens:
                text = self._controls.pattern.sub(self._as_text, text)
            tokens = [*info.before, *self._controls.encode(text), *info.after]
            positions = np.flatnonzero(np.array(tokens) == info.mask)
            if not len(positions):
                raise UserError(
                    f"{row.location} has no mask. "
                    f"Write {self.mask} where a token is to be filled in."
                )
            yield row, Input(tokens, positions=positions)

    def text_of(self, row: Row) -> str:
        return row.text(self._data.text_column, "data.text_column")

    def _as_text(self, control: re.Match[str]) -> str:
        name = control.group()
        return name if name == self.mask else marked_as_text(name)
