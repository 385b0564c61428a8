"""A CoNLL file's lines, split into fields and grouped by sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from loomtrain.data.location import Location
from loomtrain.data.sources.row import Row
from loomtrain.errors import UserError

NUMBER = re.compile(r"\d{1,18}")
NO_WORD = re.compile(r"\d++[-.]\d+")  # CoNLL-U's number for a contraction, or for an elided word

_LONGEST_SENTENCE = 1 << 17  # lines


class Line(NamedTuple):
    location: Location
    text: str
    fields: list[str]


class Block(NamedTuple):
    """The lines between two empty ones."""

    hashes: list[Line]  # those at its start that begin with #: comments, or words such as hashtags
    words: list[Line]  # the rest


def blocks(rows: Iterable[Row]) -> Iterator[Block]:
    block = Block([], [])
    for row in rows:
        text = row.values["text"]
        is_between = is_separator(text)
        if (is_between or row.location.starts_file) and any(block):
            yield block
            block = Block([], [])
        if is_between:
            continue

        line = Line(row.location, text, fields_of(text))
        if text.startswith("#") and not block.words:
            block.hashes.append(line)
        else:
            block.words.append(line)
        if len(block.hashes) + len(block.words) > _LONGEST_SENTENCE:
            raise _too_long(block)
    if any(block):
        yield block


def is_separator(text: str) -> bool:
    return not text.strip() or text.startswith("-DOCSTART-")


def fields_of(text: str) -> list[str]:
    text = text.strip(" \t\n")
    separator = "\t" if "\t" in text else " "
    return [field.strip(" ") for field in text.split(separator) if field]


def counts_up(words: list[Line]) -> bool:
    """Return whether the first fields are rising numbers, and other fields follow them."""
    numbers = []
    for line in words:
        first = line.fields[0]
        if len(line.fields) > 1 and NUMBER.fullmatch(first):
            numbers.append(int(first))
        elif not NO_WORD.fullmatch(first):
            return False
    return bool(numbers) and all(one < other for one, other in pairwise(numbers))


def _too_long(block: Block) -> UserError:
    first = (block.hashes or block.words)[0]
    return UserError(
        f"{first.location} begins a sentence of over {_LONGEST_SENTENCE:,} words. Add empty lines."
    )
