"""Which fields of a CoNLL sentence hold its words, and which its tags."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from loomtrain.config.schema import Data
from loomtrain.data.location import Location
from loomtrain.data.sources.conll.lines import NO_WORD, NUMBER, Block, Line, counts_up
from loomtrain.data.sources.conll.survey import Survey
from loomtrain.data.sources.row import Row
from loomtrain.errors import UserError

_LAST_FIELD = -1
_EMPTY_FIELD = "_"  # in CoNLL-U


class SentenceReader:
    """Reads the sentences of one file. Training needs their tags, and a prediction does not.

    `known_tags` are those of the model that will predict, or None in training.
    """

    def __init__(self, file: Path, data: Data, known_tags: frozenset[str] | None = None) -> None:
        self._word_column = data.text_column
        self._tag_column = str(data.label_column)
        self._named_word_field = _field_numbered(self._word_column)
        self._named_tag_field = _field_numbered(self._tag_column)
        self._needs_tags = known_tags is None
        self._known_tags = known_tags or frozenset()
        tag_field = _LAST_FIELD if self._named_tag_field is None else self._named_tag_field
        self._survey = Survey(file, tag_field)

    def sentences(self, blocks: Iterable[Block]) -> Iterator[Row]:
        for block in blocks:
            lines = self._survey.without_comments(block)
            if lines:
                location = (block.hashes or block.words)[0].location
                yield Row(location, self._columns(lines, location), columns_known=True)

    def _columns(self, lines: list[Line], location: Location) -> dict[str, list[str]]:
        if not self._needs_tags and self._lacks_tags(lines):
            return {self._word_column: [line.fields[0] for line in lines]}

        width = _common_width(lines)
        is_numbered = self._named_word_field is None and self._survey.is_numbered(lines)
        word_field = self._word_field(width, is_numbered, location)
        tag_field = self._tag_field(width, is_numbered, location)
        if word_field > 0 and counts_up(lines):
            lines = [line for line in lines if not NO_WORD.fullmatch(line.fields[0])]

        words = [line.fields[word_field] for line in lines]
        if tag_field is None:
            self._refuse_tags_as_words(words, location)
            return {self._word_column: words}
        tags = [line.fields[tag_field] for line in lines]
        if not self._needs_tags and set(tags) == {_EMPTY_FIELD}:
            return {self._word_column: words}
        return {self._word_column: words, self._tag_column: tags}

    def _lacks_tags(self, lines: list[Line]) -> bool:
        """Return whether some lines have only a word, and any others a word and a tag."""
        tagged = [line for line in lines if len(line.fields) > 1]
        if len(tagged) == len(lines) or (tagged and self._named_word_field):
            return False
        return all(line.fields[-1] in self._known_tags for line in tagged)

    def _word_field(self, width: int, is_numbered: bool, location: Location) -> int:
        named = self._named_word_field
        if named is not None and named < width:
            return named
        # A run's columns may have names, from a table that it was trained on.
        if named is None and (self._word_column == "text" or not self._needs_tags):
            return 1 if is_numbered else 0
        raise _no_such_field("data.text_column", width, location)

    def _tag_field(self, width: int, is_numbered: bool, location: Location) -> int | None:
        """Return the field of the tags, or None if they are not needed and it is not known."""
        named = self._named_tag_field
        if named is not None and named < width:
            return named
        if self._needs_tags and self._tag_column != "label":
            raise _no_such_field("data.label_column", width, location)

        # After a word's number, the last of many fields is seldom the tag that is meant.
        if named is None and (width == 3 or not is_numbered):
            is_word = not self._needs_tags and self._named_word_field == width - 1
            return None if is_word else width - 1
        if not self._needs_tags:
            return None
        raise _numbered_without_tag(width, location)

    def _refuse_tags_as_words(self, words: list[str], location: Location) -> None:
        """Notice a file that has fewer fields before its words than the run's files had."""
        if self._named_word_field and self._known_tags.issuperset(words):
            raise UserError(
                f"{location} has tags in field {self._word_column}, where the words should be. "
                "Set data.text_column and data.label_column to the numbers of this file's fields."
            )


def _field_numbered(column: str) -> int | None:
    """Return the index of the field that a setting names by its number, from 1."""
    if NUMBER.fullmatch(column) and int(column) > 0:
        return int(column) - 1
    return None


def _common_width(lines: list[Line]) -> int:
    width = len(lines[-1].fields)
    for line in lines:
        if len(line.fields) != width or width < 2:
            expected = f", not {width}" if width > 1 else ""
            raise UserError(
                f"{line.location} has {len(line.fields)} fields{expected}. Give each line a word "
                "and its tag, and end each sentence with an empty line."
            )
    return width


def _no_such_field(key: str, width: int, location: Location) -> UserError:
    return UserError(
        f"{location} has {width} fields without names. Set {key} to a number from 1 to {width}."
    )


def _numbered_without_tag(width: int, location: Location) -> UserError:
    if width == 2:
        return UserError(
            f"{location} numbers its words, and has no field for their tags. Add one. If the "
            "numbers are the words, set data.text_column=1."
        )
    return UserError(
        f"{location} numbers its words, and has {width - 2} fields that could be their tags. Name "
        "the fields by their numbers, as for CoNLL-U: data.text_column=2 data.label_column=4"
    )
