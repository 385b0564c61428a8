"""From tokens back to exactly the text that they spell."""

import os

from loomtrain.data import Tokenizer


def text_after(tokenizer: Tokenizer, context: list[int], tokens: list[int]) -> str:
    """Decode tokens after those before them: alone, the first may lose the space before it."""
    before = _decode(tokenizer, context)
    whole = _decode(tokenizer, context + tokens)
    shared = os.path.commonprefix([before, whole])  # noqa: RUF071 (these are no paths)
    return whole.removeprefix(shared)


def _decode(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return tokenizer.hf.decode(tokens, clean_up_tokenization_spaces=False)
