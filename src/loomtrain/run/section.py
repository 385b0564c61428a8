"""A table of the report, as its makers hand it to the page."""

from dataclasses import dataclass, field

Table = list[list[str]]  # the header first


@dataclass(frozen=True)
class Section:
    """A table under its title."""

    title: str
    table: Table
    # How dark each cell is, from 0 to 1. The header and each row's name have no entry.
    shades: list[list[float]] = field(default_factory=list)
    holds_texts: bool = False  # which wrap, and are aligned on the left
