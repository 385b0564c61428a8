"""From tokens back to exactly the text that they spell."""

import os

from loomtrain.data import Tokenizer

_SPACES = ("\u2581", "\u0120", " ", "<0x20>")  # as the pieces of a vocabulary spell one
_NEAR = 32  # characters that can bear on a text's first token


def answer_to(tokenizer: Tokenizer, prompt: list[int], tokens: list[int]) -> str:
    """Decode what a model wrote after a prompt. It begins with a space only if it wrote one."""
    text = text_after(tokenizer, prompt, tokens)
    if not text.startswith(" "):
        return text
    [last_piece, first_piece] = tokenizer.hf.convert_ids_to_tokens([prompt[-1], tokens[0]])
    if not str(first_piece).startswith(_SPACES):  # as in WordPiece, the decoder has put it there
        return text[1:]
    if prompt[-1] not in tokenizer.control_tokens:
        return text
    # SentencePiece may begin any text after a control token with a space, as it does the first.
    [without_space] = tokenizer.encode([last_piece + text[1:_NEAR]])
    return text[1:] if without_space[:2] == [prompt[-1], tokens[0]] else text


def text_after(tokenizer: Tokenizer, context: list[int], tokens: list[int]) -> str:
    """Decode tokens after those before them: alone, the first may lose the space before it."""
    before = _decode(tokenizer, context)
    whole = _decode(tokenizer, context + tokens)
    shared = os.path.commonprefix([before, whole])  # noqa: RUF071 (these are no paths)
    return whole.removeprefix(shared)


def _decode(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return tokenizer.hf.decode(tokens, clean_up_tokenization_spaces=False)
