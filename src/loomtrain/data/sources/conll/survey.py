"""What one sentence of a CoNLL file leaves open, and the whole file settles."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.location import Location
from loomtrain.data.sources.conll.lines import Block, Line, blocks, counts_up
from loomtrain.data.sources.readers import read_text
from loomtrain.errors import UserError

_SETTING = re.compile(r"#\s?\S+ = ")  # as in CoNLL-U's `# text = ...`
_USUAL_COMMENT = re.compile(r"#\s?(id|newdoc|newpar|begin|end)\b")
_ENTITY_TAG = re.compile(r"O|[BIESLUM]([-_].+)?|.+[-_][BIESLUM]")


@dataclass
class _Counts:
    """They leave out each line that may be a comment."""

    widths: Counter[int] = field(default_factory=Counter)  # of lines, by their number of fields
    tags: set[str] = field(default_factory=set)
    numbered: int = 0  # sentences
    unnumbered: int = 0
    first_unnumbered: Location | None = None


class Survey:
    """Answers questions about one file. It reads the file only if one of them needs that."""

    def __init__(self, file: Path, tag_field: int) -> None:
        self._file = file
        self._tag_field = tag_field

    def is_numbered(self, words: list[Line]) -> bool:
        """Return whether a sentence's first fields number its words, and are not the words."""
        if not counts_up(words):
            return False
        counts = self._counts
        if counts.numbered <= counts.unnumbered:
            return False
        if counts.first_unnumbered:
            raise UserError(
                f"Most sentences of {self._file} seem to number their words, but not that at line "
                f"{counts.first_unnumbered.line}. Set data.text_column=2 if the first field is a "
                "word's number, or data.text_column=1 if it is the word."
            )
        return True

    def without_comments(self, block: Block) -> list[Line]:
        """Return a sentence's lines from its first word on."""
        for index, line in enumerate(block.hashes):
            if not self._is_comment(line, block.words):
                return block.hashes[index:] + block.words
        return block.words

    def _is_comment(self, line: Line, words: list[Line]) -> bool:
        if _SETTING.match(line.text):
            return True
        width = len(words[-1].fields) if words else self._usual_width
        if width and len(line.fields) != width:
            return True
        if len(line.fields) == 1:  # in a file without tags
            return False
        if "\t" not in line.text and words and "\t" in words[0].text.strip():
            return True
        if counts_up(words) and self._counts.numbered > self._counts.unnumbered:
            return True
        return not self._has_tag(line)

    def _has_tag(self, line: Line) -> bool:
        """Return whether a line that begins with #, and has a word's fields, is a tagged word."""
        tag = self._tag_of(line)
        if _ENTITY_TAG.fullmatch(tag) or tag in self._counts.tags:
            return True
        if _USUAL_COMMENT.match(line.text):
            return False
        if line.fields[0] != "#":  # a hashtag
            return True
        if self._has_only_entity_tags:
            return False
        raise UserError(
            f"{line.location} may be a comment, or the word # with the tag {tag[:40]!r}, which no "
            "other word has. If it is a comment, remove it. If it is a word, put a space before it."
        )

    def _tag_of(self, line: Line) -> str:
        return line.fields[min(self._tag_field, len(line.fields) - 1)]  # or its last field

    @cached_property
    def _usual_width(self) -> int | None:
        widths = self._counts.widths
        return max(widths, key=widths.__getitem__, default=None)

    @cached_property
    def _has_only_entity_tags(self) -> bool:
        return all(_ENTITY_TAG.fullmatch(tag) for tag in self._counts.tags)

    @cached_property
    def _counts(self) -> _Counts:
        counts = _Counts()
        for _, words in blocks(read_text(self._file, Diagnostics())):
            counts.widths.update(len(line.fields) for line in words)
            counts.tags.update(self._tag_of(line) for line in words)
            if words and not counts_up(words):
                counts.unnumbered += 1
                counts.first_unnumbered = counts.first_unnumbered or words[0].location
            elif len(words) > 1:  # a lone number may as well be a word
                counts.numbered += 1
        return counts
