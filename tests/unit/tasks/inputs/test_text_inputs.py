"""Which part of a long text a classifier reads."""

import pytest

from loomtrain.data.tokenizer import load_tokenizer
from loomtrain.tasks.inputs.texts import encode_texts


@pytest.mark.parametrize(("side", "tokens"), [("right", [2, 6, 7, 3]), ("left", [2, 8, 9, 3])])
def test_a_very_long_text_is_cut_on_the_tokenizers_side(zoo, side, tokens):
    tokenizer = load_tokenizer(zoo.folder("bert_classes")).with_settings(truncation_side=side)
    [(text, is_truncated)] = encode_texts(tokenizer, [["w1 w2 " + "w9 " * 2000 + "w3 w4"]], 4)
    assert (text.tokens, is_truncated) == (tokens, True)
