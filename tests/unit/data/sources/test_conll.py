"""CoNLL files, as training and `predict` read them."""

import gzip
from pathlib import Path

import pytest

from loomtrain import UserError
from loomtrain.config.schema import Data
from loomtrain.data import Source
from loomtrain.data.sources import conll

KNOWN_TAGS = ("O", "B-PER", "I-PER", ".")
ADA = ["ada", "king"], ["B-PER", "I-PER"]
TEA = ["tea", "time"], ["O", "O"]
TAGGED = "ada B-PER\nking I-PER\n\ntea O\ntime O\n"
UNTAGGED = "ada\nking\n\ntea\ntime\n"
CONLLU = {"text_column": "2", "label_column": "4"}


def trained_on(content, **columns):
    Path("a.conll").write_text(content)
    rows = conll.sentences(Source("a.conll").rows(), Data(**columns))
    return [tuple(row.values.values()) for row in rows]


def to_tag(name, content, **columns):
    Path(name).write_text(content)
    return rows_to_tag(name, **columns)


def rows_to_tag(location, **columns):
    rows = conll.sentences_to_tag(Source(location).rows(), Data(**columns), KNOWN_TAGS)
    return [tuple(row.values.values()) for row in rows]


class TestNumberedWords:
    @pytest.mark.parametrize("numbers", ["0101", "1212", "1234", "1313"])
    def test_are_read_from_the_second_field(self, numbers):
        content = "{}\tada\tB-PER\n{}\tking\tI-PER\n\n{}\ttea\tO\n{}\ttime\tO\n".format(*numbers)
        assert trained_on(content) == [ADA, TEA]

    def test_include_a_first_sentence_of_one_word(self):
        assert trained_on("1 hi O\n\n1 ada B-PER\n2 king I-PER\n") == [(["hi"], ["O"]), ADA]

    def test_need_only_the_field_of_the_tags_if_there_are_several(self):
        content = "0 ada B-PER _\n1-2 kings _ _\n1 king I-PER _\n"
        assert trained_on(content, label_column="3") == [ADA]

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("0 ada NNP B-PER\n1 king NNP I-PER\n", "2 fields that could be their tags"),
            ("0 ada\n1 king\n", "no field for their tags"),
            ("1 a O\n2 b O\n\n1 c O\n2 d O\n\n1 e O\nx f O\n", "but not that at line 7"),
        ],
    )
    def test_are_refused_where_the_fields_are_in_doubt(self, content, message):
        with pytest.raises(UserError, match=message):
            trained_on(content)


class TestNumbersThatAreWords:
    @pytest.mark.parametrize("place", [0, 1])
    def test_may_make_a_whole_sentence(self, place):
        blocks = ["ada NNP B-PER\nking NNP I-PER\n"]
        blocks.insert(place, "1 CD O\n2 CD O\n")
        assert trained_on("\n".join(blocks))[place] == (["1", "2"], ["O", "O"])

    def test_may_begin_the_only_sentence(self):
        assert trained_on("1 CD O\n2 CD O\ngo VB O\n") == [(["1", "2", "go"], ["O"] * 3)]

    def test_stay_if_another_field_is_read(self):
        content = "won win O\n2-1 score O\n"
        assert trained_on(content, text_column="2") == [(["win", "score"], ["O", "O"])]


class TestAFirstLineWithAHash:
    @pytest.mark.parametrize(
        ("word", "tag"), [("#id", "O"), ("#id", "B-TAG"), ("#", "O"), ("#fun", "HT")]
    )
    def test_is_a_word_if_it_has_a_tag(self, word, tag):
        assert trained_on(f"{word} {tag}\ntea O\n") == [([word, "tea"], [tag, "O"])]

    def test_is_a_word_if_a_later_sentence_has_its_tag(self):
        assert trained_on("# SYM\nten CD\n\n+ SYM\n")[0] == (["#", "ten"], ["SYM", "CD"])

    @pytest.mark.parametrize(
        "comment", ["# sent", "# 17", "#id 17", "# text = O", "#", "# a\n# b", "#end document\n"]
    )
    def test_is_a_comment_if_it_has_none(self, comment):
        assert trained_on(f"{comment}\n{TAGGED}") == [ADA, TEA]

    def test_is_a_comment_if_it_lacks_the_words_tabs(self):
        assert trained_on("# sent\ntea\tNN\n") == [(["tea"], ["NN"])]

    def test_is_a_comment_above_numbered_words(self):
        assert trained_on("# take O\n1 ada B-PER\n2 king I-PER\n") == [ADA]

    def test_is_refused_if_it_may_be_either(self):
        with pytest.raises(UserError, match="line 1 may be a comment, or the word #"):
            trained_on("# SYM\nten CD\n")

    def test_is_a_word_after_a_space_as_that_message_says(self):
        assert trained_on(" # SYM\nten CD\n") == [(["#", "ten"], ["SYM", "CD"])]


def test_training_refuses_a_file_without_tags():
    with pytest.raises(UserError, match="line 1 has 1 fields"):
        trained_on(UNTAGGED)


@pytest.mark.parametrize("name", ["a.conll", "a.bio", "eng.testa", "test.txt", "a.dev", "part"])
class TestUnderAnyName:
    def test_tagged_sentences_are_those_of_training(self, name):
        assert to_tag(name, TAGGED) == [ADA, TEA]

    def test_untagged_sentences_have_only_words(self, name):
        assert to_tag(name, UNTAGGED) == [ADA[:1], TEA[:1]]

    def test_numbered_words_need_no_tags(self, name):
        assert to_tag(name, "1 ada\n2 king\n\n1 tea\n2 time\n") == [ADA[:1], TEA[:1]]


class TestAFileToTag:
    def test_keeps_its_hashtags_and_drops_its_comments(self):
        assert to_tag("a.conll", "# sent 1\n#id\ntea\n") == [(["#id", "tea"],)]

    def test_may_lack_some_tags(self):
        assert to_tag("a.txt", "ada B-PER\nking\n\ntea O\ntime O\n") == [ADA[:1], TEA]

    @pytest.mark.parametrize("content", ["ada\nking", "1 ada\n2 king", "1 ada _ _\n2 king _ _"])
    def test_need_not_have_all_fields_of_the_runs_files(self, content):
        assert to_tag("a.conll", content, **CONLLU) == [ADA[:1]]

    def test_is_refused_if_the_runs_field_of_words_holds_its_tags(self):
        with pytest.raises(UserError, match="has tags in field 2"):
            to_tag("a.conll", TAGGED, **CONLLU)

    def test_suits_a_run_that_was_trained_on_named_columns(self):
        assert to_tag("a.conll", TAGGED, text_column="tokens", label_column="ner") == [ADA, TEA]

    @pytest.mark.parametrize(
        "content",
        ["ada king\ntea time\n", "ada king\nhi\n\ntea\n", "tea is hot .\nso am I .\n", "a\n\nb\n"],
    )
    def test_may_have_a_sentence_on_each_line(self, content):
        assert to_tag("a.txt", content) == [(line,) for line in content.splitlines(keepends=True)]

    @pytest.mark.parametrize(
        "content", ["ada\nking\n", "ada NNP\nking NNP\n\ntea NN\n", "a\nb\nNew York\n\nc\nd\n"]
    )
    def test_is_refused_if_it_may_have_either(self, content):
        with pytest.raises(UserError, match="a word on each line, or a sentence"):
            to_tag("a.txt", content)

    def test_is_judged_apart_from_the_others_in_its_folder(self):
        Path("set").mkdir()
        Path("set/a.txt").write_text("tea is hot\n")
        Path("set/b.txt.gz").write_bytes(gzip.compress(TAGGED.encode()))
        assert rows_to_tag("set") == [("tea is hot\n",), ADA, TEA]
