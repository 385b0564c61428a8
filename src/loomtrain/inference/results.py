"""The ranks' answers joined to their rows, and what the user is told of them at the end."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loomtrain.data.diagnostics import Diagnostics

Answer = dict[str, Any]  # the columns that a row gains


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, which one rank has answered."""

    rows: list[dict[str, Any]]
    answers: list[Answer]
    columns: tuple[str, ...]  # all that an answer of this model may have
    classes: tuple[str, ...]  # those among its `probabilities`
    diagnostics: Diagnostics
    truncated: int  # rows
    longest: int  # the tokens that those were cut to
    notices: list[str]  # on the model; only the first chunk has them


class Results:
    def __init__(self, for_table: bool) -> None:
        self.rows = 0
        self._for_table = for_table
        self._diagnostics = Diagnostics()
        self._truncated: Counter[int] = Counter()  # rows, by the length that they were cut to
        self._verdicts: Counter[bool | None] = Counter()  # None for a row without a label
        self._renamed: dict[str, str] = {}

    def add(self, chunk: Chunk) -> list[dict[str, Any]]:
        """Count a chunk in, and return its rows with their answers."""
        self.rows += len(chunk.rows)
        self._diagnostics.include(chunk.diagnostics)
        self._truncated += Counter({chunk.longest: chunk.truncated})
        self._verdicts.update(answer.get("correct") for answer in chunk.answers)

        columns = chunk.columns
        answers = chunk.answers
        if self._for_table:
            columns += tuple(_column_of(name) for name in chunk.classes)
            answers = [_with_a_column_for_each_class(answer) for answer in answers]
        pairs = zip(chunk.rows, answers, strict=True)
        return [self._out_of_the_way(row, columns) | answer for row, answer in pairs]

    def remarks(self, source_name: str) -> Iterator[str]:
        for notice in self._diagnostics.notices(source_name):
            yield notice.text
        for longest, count in self._truncated.items():
            yield f"{count:,} of the {self.rows:,} rows were truncated to {longest} tokens."
        for name, new_name in self._renamed.items():
            yield f"The input's column {name} is kept as {new_name}."
        wrong = self._verdicts[False]
        labelled = self._verdicts[True] + wrong
        if labelled:
            yield (
                f"{wrong:,} of the {labelled:,} rows with a label are wrong: "
                "see the column `correct`."
            )

    def _out_of_the_way(self, row: dict[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
        """Rename those of a row's columns that have the name of one of ours."""
        renamed = dict(row)
        for name in filter(row.__contains__, columns):
            new_name = f"input_{name}"
            while new_name in renamed:
                new_name = f"input_{new_name}"
            renamed[new_name] = renamed.pop(name)
            self._renamed[name] = new_name
        return renamed


def _column_of(class_name: str) -> str:
    return f"probability_{class_name}"


def _with_a_column_for_each_class(answer: Answer) -> Answer:
    spread = dict(answer)
    for name, probability in spread.pop("probabilities", {}).items():
        spread[_column_of(name)] = probability
    return spread
