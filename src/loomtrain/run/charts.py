"""The geometry of the report's charts: from steps and values to places in an SVG picture."""

import colorsys
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from loomtrain.run.curves import Curves, Point

WIDTH = 540
HEIGHT = 290
# The plot lies within these. Around it is room for the labels. In SVG, y grows downwards.
LEFT = 84
RIGHT = 510
TOP = 12
BOTTOM = 244

_MOST_DOTS = 40  # a curve of so few points shows each
_MOST_TICKS = 6
_FEWEST_STEPS = 4  # on the axis, so that its ticks are whole steps


@dataclass(frozen=True)
class Marker:
    """Dashed vertical lines at some steps, such as those of restarts."""

    name: str
    colour: str
    steps: list[int]


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[Point]  # in the picture
    faint_points: list[Point]  # the values before smoothing, if it is smoothed

    @property
    def dots(self) -> list[Point]:
        if self.faint_points or len(self.points) > _MOST_DOTS:
            return []
        return self.points


class Tick(NamedTuple):
    place: float
    label: str


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the places from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[Tick]:
        spacing = _round_up((self.high - self.low) / _MOST_TICKS)
        first = math.ceil(self.low / spacing)
        last = math.floor(self.high / spacing)
        values = [multiple * spacing for multiple in range(first, last + 1)]
        return [Tick(self.place(value), _label(value)) for value in values]


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    lines: list[Line]
    markers: list[Marker]


def lay_out(curves_by_title: dict[str, Curves], markers: list[Marker]) -> list[Chart]:
    """Make a chart for each title that has any point.

    All charts span the same steps, and a name has the same colour in all.
    """
    colours: dict[str, str] = {}
    steps: list[float] = [_FEWEST_STEPS]
    for curves in curves_by_title.values():
        for name, curve in curves.items():
            colours.setdefault(name, _colour(len(colours)))
            steps += [point.x for point in (*curve.points, *curve.raw)]
    for marker in markers:
        steps += marker.steps
    x_axis = Axis(0, max(steps), LEFT, RIGHT)

    charts = []
    for title, curves in curves_by_title.items():
        drawn = {name: curve for name, curve in curves.items() if curve.points}
        if not drawn:
            continue
        y_axis = _y_axis(drawn)
        lines = []
        for name, curve in drawn.items():
            places = _places(curve.points, x_axis, y_axis)
            faint_places = _places(curve.raw, x_axis, y_axis)
            lines.append(Line(name, colours[name], places, faint_places))
        charts.append(Chart(title, x_axis, y_axis, lines, markers))
    return charts


def _places(points: Iterable[Point], x_axis: Axis, y_axis: Axis) -> list[Point]:
    return [Point(x_axis.place(step), y_axis.place(value)) for step, value in points]


def _y_axis(curves: Curves) -> Axis:
    values = []
    for curve in curves.values():
        values += [point.y for point in (*curve.points, *curve.raw)]
    low = min(values)
    high = max(values)
    if high - low <= 1e-3 * abs(high):  # a flat curve needs a range too
        margin = abs(high) / 10 or 1
        low -= margin
        high += margin
    return Axis(low, high, BOTTOM, TOP)


def _round_up(spacing: float) -> float:
    """Return the next number that is 1, 2 or 5 times a power of ten."""
    power_of_ten = 10.0 ** math.floor(math.log10(spacing))
    for factor in (1, 2, 5):
        if factor * power_of_ten >= spacing:
            return factor * power_of_ten
    return 10 * power_of_ten


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.6g}"


def _colour(number: int) -> str:
    # Hues that are a golden angle apart stay distinct, however many there are.
    hue = (0.59 + 0.382 * number) % 1
    channels = colorsys.hls_to_rgb(hue, 0.45, 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
