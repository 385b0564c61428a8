"""Whether a text file that is to be tagged has a word on each line, or a sentence."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from loomtrain.data.sources.conll.lines import NO_WORD, NUMBER, fields_of, is_separator
from loomtrain.data.sources.formats import CONLL_SUFFIXES
from loomtrain.data.sources.readers import lines, suffix_of
from loomtrain.errors import UserError

_NEARLY_ALL = 0.75  # of a file's lines


@dataclass
class _Shape:
    """Counts of a file's lines, other than empty ones and those that begin with #."""

    widths: Counter[int] = field(default_factory=Counter)  # by their number of fields
    tagged: int = 0  # that end in one of the model's tags
    tabular: int = 0  # that have a tab, or begin with a number
    blocks: int = 0  # runs of them between empty lines


def is_conll(file: Path, known_tags: frozenset[str]) -> bool:
    """Tell by the file's name, or else by all of its lines. Refuse one that may be either."""
    if suffix_of(file) in CONLL_SUFFIXES:
        return True
    shape = _shape_of(file, known_tags)
    total = shape.widths.total()
    if 2 * shape.tagged > total:
        return True
    if total <= shape.blocks:  # no two lines could make a sentence
        return False

    is_even = len(shape.widths) == 1
    has_fields = shape.widths[1] == total or shape.tabular == total
    has_sentences = shape.blocks > 1
    if is_even and has_fields and has_sentences:
        return True
    if is_even and (has_fields or has_sentences):
        raise _ambiguous(file)
    if has_sentences and shape.widths[1] > _NEARLY_ALL * total:
        raise _ambiguous(file)
    return False


def _shape_of(file: Path, known_tags: frozenset[str]) -> _Shape:
    # A part of speech such as "." also ends the lines of a tokenized text.
    telling_tags = {tag for tag in known_tags if any(map(str.isalnum, tag))}
    shape = _Shape()
    is_in_block = False
    for text in lines(file):
        if is_separator(text):
            is_in_block = False
            continue
        if text.startswith("#"):
            continue
        if not is_in_block:
            shape.blocks += 1
            is_in_block = True

        first, *others = fields_of(text)
        shape.widths[1 + len(others)] += 1
        if others and others[-1] in telling_tags:
            shape.tagged += 1
        if "\t" in text or NUMBER.fullmatch(first) or NO_WORD.fullmatch(first):
            shape.tabular += 1
    return shape


def _ambiguous(file: Path) -> UserError:
    return UserError(
        f"{file} may have a word on each line, or a sentence. If a word, rename it to .conll. If a "
        "sentence, save it as a .csv or .jsonl file with a column of texts."
    )
