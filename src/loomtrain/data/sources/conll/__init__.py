"""CoNLL files: a word and its tags on each line, and an empty line after each sentence.

lines.py    a file's lines, split into fields and grouped by sentence
survey.py   what only the whole file can tell: numbered words, and comments
fields.py   which fields hold the words and the tags
shape.py    whether a text file is CoNLL at all, which only `predict` must ask
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from loomtrain.config.schema import Data
from loomtrain.data.sources.conll.fields import SentenceReader
from loomtrain.data.sources.conll.lines import blocks
from loomtrain.data.sources.conll.shape import is_conll
from loomtrain.data.sources.row import Row


def sentences(rows: Iterable[Row], data: Data) -> Iterator[Row]:
    """Join the lines of text files into sentences. Any other row is passed on as it is.

    A sentence has its words and its tags as lists, in the columns that `data` names.
    """
    for file, own_rows in groupby(rows, _text_file_of):
        if file is None:
            yield from own_rows
        else:
            yield from SentenceReader(Path(file), data).sentences(blocks(own_rows))


def sentences_to_tag(rows: Iterable[Row], data: Data, known_tags: Collection[str]) -> Iterator[Row]:
    """Do as `sentences` does, for a model with those tags. Here a sentence need have no tags.

    The lines of a text file that has a sentence on each are passed on too.
    """
    tags = frozenset(known_tags)
    for file, own_rows in groupby(rows, _text_file_of):
        if file is None or not is_conll(Path(file), tags):
            yield from own_rows
        else:
            yield from SentenceReader(Path(file), data, tags).sentences(blocks(own_rows))


def _text_file_of(row: Row) -> str | None:
    return row.location.path if row.is_line else None
