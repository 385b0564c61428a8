"""Where a sentence's words begin among its tokens."""

import pytest
import tokenizers
import transformers

from loomtrain.data import Location, Row
from loomtrain.tasks.inputs.base import NO_TOKEN
from loomtrain.tasks.inputs.words import first_tokens, words_of

WORDS = ["ab", "cd", "é", "", "abx"]


def byte_level(**settings):
    backend = tokenizers.ByteLevelBPETokenizer(**settings)
    backend.train_from_iterator(["ab ab cd"] * 9, 270)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer)


def test_a_word_has_the_tokens_that_it_has_in_running_text():
    tokenizer = byte_level()
    sentence = first_tokens(tokenizer, WORDS, 20, spaces_begin_words=True)
    pieces = tokenizer.convert_ids_to_tokens(sentence.tokens)
    assert pieces == ["ab", "Ġcd", "Ġ", "Ã", "©", "Ġ", "Ġab", "x"]
    assert sentence.positions.tolist() == [0, 1, 2, NO_TOKEN, 6]


@pytest.mark.parametrize("trim_offsets", [False, True])
def test_a_word_begins_where_word_ids_says(trim_offsets):
    tokenizer = byte_level(add_prefix_space=True, trim_offsets=trim_offsets)
    words = ["émile", "ab", "é", "x", "cd", "é"]
    expected = tokenizer(words, is_split_into_words=True)
    sentence = first_tokens(tokenizer, words, None, spaces_begin_words=True)
    assert sentence.tokens == expected["input_ids"]
    assert sentence.positions.tolist() == [expected.word_ids().index(word) for word in range(6)]


def test_a_stored_run_keeps_its_tags_after_a_lone_space():
    sentence = first_tokens(byte_level(), WORDS, 20, spaces_begin_words=False)
    assert sentence.positions.tolist() == [0, 1, 3, NO_TOKEN, 6]


def test_a_word_whose_start_is_cut_off_on_the_left_has_no_token():
    tokenizer = byte_level()
    tokenizer.truncation_side = "left"
    sentence = first_tokens(tokenizer, WORDS, 4, spaces_begin_words=True)
    assert tokenizer.convert_ids_to_tokens(sentence.tokens) == ["©", "Ġ", "Ġab", "x"]
    assert sentence.positions.tolist() == [NO_TOKEN] * 4 + [2]


def test_words_are_found_with_a_tokenizer_that_gives_no_offsets():
    words = first_tokens(transformers.CanineTokenizer(), ["ab", "c"], 20, spaces_begin_words=True)
    assert words.positions.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("( 1996 )", ["(", "1996", ")"]),
        ("[ 1 , 2 ]", ["[", "1", ",", "2", "]"]),
        ('[ " sic " ]', ["[", '"', "sic", '"', "]"]),
        ("{ }", ["{", "}"]),
        ("(1996)", ["(1996)"]),
        ("[1]", ["[1]"]),
        ("(1,000)", ["(1,000)"]),
        ("(12, 13)", ["(12,", "13)"]),
        ('("Hello, world")', ['("Hello,', 'world")']),
        ("('1996',)", ["1996"]),
        ("['1996']", ["1996"]),
        ('["in", 1996]', ["in", "1996"]),
        ("[]", []),
        ("['(' '1996' ')']", ["(", "1996", ")"]),
        ('[ "a", "b" ]', ["a", "b"]),
        ("('a', 'b')", ["a", "b"]),
    ],
)
def test_a_sentence_in_brackets_is_told_from_a_printed_list(cell, words):
    assert words_of(Row(Location.of_input(1), {"text": cell}), "text") == words
