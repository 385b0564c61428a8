"""Rows to tokens, once for each content: what every task's reading has in common."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from numpy.typing import ArrayLike

from loomtrain.data.sources.row import Row
from loomtrain.data.sources.source import Source
from loomtrain.data.token_cache import Tally, TokenCache, write_token_cache
from loomtrain.utils import console
from loomtrain.utils.files import cached

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Encode = Callable[[Iterator[Row], Tally], Iterable[Mapping[str, ArrayLike]]]

SECONDS_BETWEEN_REPORTS = 10  # of progress, where there is no terminal for a bar

_FORMAT = 4  # raise it when the same rows would be encoded or stored differently
_ROWS_BETWEEN_UPDATES = 1024  # of the progress bar
_TEXT_AT_ONCE = 1 << 15  # characters of a text file that are handed on together
# So much goes to the tokenizer's threads together.
_GROUP_CHARACTERS = 1 << 21
_GROUP_ROWS = 4096


class DocumentPart(NamedTuple):
    text: str
    ends_document: bool


def encoded(source: Source, cache_key: object, encode: Encode) -> TokenCache:
    """Return the source's rows as `encode` makes them, from the cache if they are there.

    `cache_key` is everything that `encode` depends on besides the rows.
    """

    def write(folder: Path) -> None:
        tally = Tally()
        write_token_cache(folder, encode(_read_with_progress(source, tally), tally), tally)

    return TokenCache(cached("tokens", [_FORMAT, source.cache_key(), cache_key], write))


def _read_with_progress(source: Source, tally: Tally) -> Iterator[Row]:
    title = console.printable(f"Reading {source.location}")
    with console.progress_bar() as bar:
        progress = bar.add_task(title, total=None, note="")
        last_report = time.monotonic()
        for count, row in enumerate(source.rows(tally.diagnostics)):
            if count % _ROWS_BETWEEN_UPDATES == 0:
                bar.update(progress, note=f"{count:,} rows")
                is_due = time.monotonic() > last_report + SECONDS_BETWEEN_REPORTS
                if is_due and not console.has_terminal():
                    logger.info(f"{title}: {count:,} rows so far")
                    last_report = time.monotonic()
            if not row.is_line:
                tally.has_columns = True
            yield row


def groups(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Gather texts into groups that keep the tokenizer's threads busy. `size` is in characters."""
    group = []
    characters = 0
    for item in items:
        group.append(item)
        characters += size(item)
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_ROWS:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def documents(rows: Iterable[Row], column: str) -> Iterator[DocumentPart]:
    """Yield the text in `column`. A row is one document, and so is a whole plain text file.

    Such a file comes in several parts if it is long.
    """
    lines: list[str] = []  # of the current file, not yet handed on
    characters = 0
    for row in rows:
        text = row.values["text"] if row.is_line else row.text(column, "data.text_column")
        continues_file = row.is_line and not row.location.starts_file
        if lines and (not continues_file or _is_full(characters, next_line=text)):
            yield DocumentPart("".join(lines), ends_document=not continues_file)
            lines = []
            characters = 0

        if row.is_line:
            lines.append(text)
            characters += len(text)
        elif text.strip():
            yield DocumentPart(text, ends_document=True)
    if lines:
        yield DocumentPart("".join(lines), ends_document=True)


def _is_full(characters: int, next_line: str) -> bool:
    """Return whether a part ends here. It takes the blank lines after it along, up to a limit."""
    if characters >= _GROUP_CHARACTERS:
        return True
    return characters >= _TEXT_AT_ONCE and bool(next_line.strip())
