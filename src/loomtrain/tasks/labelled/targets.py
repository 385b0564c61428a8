"""A regression's targets: reading them, and choosing the units that they are learned in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loomtrain.data import Location, Row, Rows, Source
from loomtrain.errors import UserError
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.target_scale import TargetScale
from loomtrain.tasks.cells import LABEL_COLUMN, NO_LABEL, as_number, is_total
from loomtrain.tasks.labelled.numbers import (
    COMMA,
    EITHER,
    MARKS,
    POINT,
    is_ambiguous,
    mark_shown_by,
    marks_shown_by,
    number_with,
    plain_text_of,
)
from loomtrain.tasks.labelled.texts import Cells, TextSummary
from loomtrain.tasks.reading.options import Options

_LARGEST_TARGET = 1e15  # whose squares still add up in fp32
# Beyond this many deviations from 0, a head without a bias cannot tell the targets apart.
_FARTHEST = 20


@dataclass(frozen=True)
class TargetOptions(Options):
    label_column: tuple[str, ...]
    decimal_mark: str | None
    usual_mark: str | None = None  # that of the sources before it, if they show one


@dataclass(frozen=True)
class TargetSummary(TextSummary):
    row_of_totals: Location | None
    decimal_marks: list[str]  # that its numbers show
    thousands: str | None  # the first number whose one mark was taken to mark its thousands


class _Suspect(NamedTuple):
    """A row that calls itself a total."""

    location: Location
    targets: np.ndarray
    sums_above: np.ndarray


class TargetReader:
    """Reads the targets of one source's rows."""

    def __init__(self, options: TargetOptions, all_rows: Callable[[], Iterator[Row]]) -> None:
        """It goes through `all_rows` only if some number does not show what its mark is."""
        self._options = options
        self._all_rows = all_rows
        self.marks_seen: set[str] = set()
        self.first_with_thousands: str | None = None

    def targets(self, row: Row) -> list[float]:
        return [self._target(row, column) for column in self._options.label_column]

    def _target(self, row: Row, column: str) -> float:
        value = row.get(column, LABEL_COLUMN)
        text = plain_text_of(value)
        number = self._number(row, column, text) if isinstance(value, str) else as_number(text)
        is_unlabelled = value == NO_LABEL and row.column(column) in row.class_names
        if number is not None and abs(number) < _LARGEST_TARGET and not is_unlabelled:
            return number

        if isinstance(value, list):
            fix = "For several targets, give data.label_column a list of columns."
        elif mark_shown_by(text) and number is None:
            fix = "That does not suit data.decimal_mark. Correct one of the two."
        else:
            fix = "Write a plain number such as -1234.5, or remove the row."
        raise UserError(f"{row.location} has {text[:40]!r} in {column!r}. {fix}")

    def _number(self, row: Row, column: str, text: str) -> float | None:
        setting = self._options.decimal_mark
        if setting == EITHER:
            return as_number(text)
        if setting:
            return number_with(text, setting)
        if not is_ambiguous(text):
            mark = mark_shown_by(text)
            if mark:
                self.marks_seen.add(mark)
            return number_with(text, mark or POINT)

        marks = self._marks_of_source
        if len(marks) > 1 or (not marks and MARKS[COMMA] in text):
            readings = f"{number_with(text, POINT):g} or {number_with(text, COMMA):g}"
            raise UserError(
                f"{row.location} has {text} in {column!r}, which is {readings}, and the other "
                "numbers do not tell which. Set data.decimal_mark to point or to comma."
            )
        [mark] = marks or [POINT]
        if MARKS[mark] not in text and self.first_with_thousands is None:
            self.first_with_thousands = text
        return number_with(text, mark)

    @cached_property
    def _marks_of_source(self) -> set[str]:
        marks = marks_shown_by(self._all_texts())
        usual_mark = self._options.usual_mark
        return marks or ({usual_mark} if usual_mark else set())

    def _all_texts(self) -> Iterator[str]:
        for row in self._all_rows():
            for name in self._options.label_column:
                column = row.column(name)
                if column and isinstance(row.values[column], str):
                    yield plain_text_of(row.values[column])


class TargetAnswers:
    """Reads the targets of each row of one source, and looks out for a spreadsheet's totals."""

    summary_class = TargetSummary

    def __init__(self, options: TargetOptions, source: Source) -> None:
        self.columns = options.label_column
        self.options = options
        # The trained and the held-out rows of a file must be read alike.
        self._reader = TargetReader(options, source.unselected.rows)
        self._sums = np.zeros(len(self.columns))
        self._suspects: list[_Suspect] = []
        self._ends_with_suspect = False

    def encode(self, row: Row) -> Cells:
        targets = np.array(self._reader.targets(row))
        self._ends_with_suspect = is_total(row)
        if self._ends_with_suspect:
            self._suspects.append(_Suspect(row.location, targets, self._sums))
        self._sums = self._sums + targets
        return {"values": targets}

    def summarize(self, empty_texts: int) -> TargetSummary:
        reader = self._reader
        marks = sorted(reader.marks_seen)
        return TargetSummary(empty_texts, self._row_of_totals(), marks, reader.first_with_thousands)

    def _row_of_totals(self) -> Location | None:
        """Return the first row of totals.

        A text may well be the word "total". So such a row counts only if it is the last, or if
        its targets are the sums of the rows above it or of those below it.
        """
        for location, targets, sums_above in self._suspects:
            sums_below = self._sums - sums_above - targets
            is_sum = _is_near(targets, sums_above) or _is_near(targets, sums_below)
            if is_sum and targets.any():
                return location
        if self._ends_with_suspect:
            return self._suspects[-1].location
        return None


def _is_near(targets: np.ndarray, sums: np.ndarray) -> bool:
    return np.allclose(targets, sums, rtol=0.01, atol=0)


def fit_scale(
    rows: Rows, columns: tuple[str, ...], architecture: Architecture, trains: bool
) -> TargetScale:
    """Return the units in which a new head learns these rows' targets."""
    targets = np.empty((len(rows), len(columns)), np.float64)
    for index in range(len(rows)):
        targets[index] = rows[index]["values"]
    means = targets.mean(0)
    deviations = targets.std(0)
    is_constant = np.ptp(targets, axis=0) == 0
    deviations[is_constant] = 0  # rather than the rounding error of such a column's mean

    # A decoder's head has no bias, so an export could not add the mean again.
    if architecture.causal:
        if trains:
            _refuse_far_targets(columns, means, deviations, architecture)
        deviations = _divisors_without_centering(means, deviations)
        means = np.zeros_like(means)
    deviations[deviations == 0] = 1
    return TargetScale(columns, tuple(means.tolist()), tuple(deviations.tolist()))


def _refuse_far_targets(
    columns: tuple[str, ...], means: np.ndarray, deviations: np.ndarray, architecture: Architecture
) -> None:
    for column, mean, deviation in zip(columns, means, deviations, strict=True):
        if deviation and abs(mean) > _FARTHEST * deviation:
            raise UserError(
                f"The targets in {column!r} lie within about {deviation:,.3g} of {mean:,.7g}. "
                f"A {architecture.model_type} model's head has no bias, so it cannot learn such "
                f"small differences. Subtract {mean:,.7g} from them, or use an encoder."
            )


def _divisors_without_centering(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Return the geometric mean of the targets' size and their spread.

    Divided by their size, they would differ too little to be learned. Divided by their spread,
    they would lie far from a new head's outputs.
    """
    sizes = np.hypot(means, deviations)
    return np.where(deviations > 0, np.sqrt(sizes * deviations), sizes)
