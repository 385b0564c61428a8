"""Which curves the report draws, and their points, from the records of metrics.jsonl."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from loomtrain.run.records import Record, is_validation
from loomtrain.utils.arithmetic import ceil_div

_MOST_POINTS = 400  # on a curve; beyond that, each point stands for several steps
_SMOOTHED_SHARE = 0.025  # of a run's steps, on each side of a point
_FEWEST_TO_SMOOTH = 20  # steps

_LOSS = "reduced_train_loss"
_OTHER_TITLES = {"lr": "Learning rate", "tokens_per_second": "Tokens per second"}


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class Curve:
    """A metric by step. If it is smoothed, its `raw` values are drawn faintly behind it."""

    points: list[Point]
    raw: tuple[Point, ...] = ()


Curves = dict[str, Curve]  # of one chart, by name


def run_curves(records: list[Record]) -> dict[str, Curves]:
    """Group a run's curves by chart. All losses share one, and so do a metric's named sets."""
    charts: dict[str, Curves] = {}
    for title, curve in _training_curves(records, loss_title="Loss").items():
        charts[title] = {"training": curve}
    for key in score_keys(records):
        metric, _, set_name = key.partition("/")
        title = "Loss" if metric == "val_loss" else metric
        name = f"validation: {set_name}" if set_name else "validation"
        charts.setdefault(title, {})[name] = _mean_curve(records, key)
    return charts


def sweep_curves(records_by_run: Mapping[str, list[Record]]) -> dict[str, Curves]:
    """Make a chart of each metric, with a curve for each run."""
    charts: dict[str, Curves] = {}
    for name, records in records_by_run.items():
        curves = _training_curves(records, loss_title="Training loss")
        for key in score_keys(records):
            curves[key] = _mean_curve(records, key)
        for title, curve in curves.items():
            charts.setdefault(title, {})[name] = curve
    return charts


def score_keys(records: list[Record]) -> list[str]:
    """List the validations' metrics in the order of their first appearance."""
    seen: Record = {}
    for record in records:
        if is_validation(record):
            seen |= record
    return [key for key in seen if key.startswith("val_") and not key.startswith("val_samples")]


def _training_curves(records: list[Record], loss_title: str) -> dict[str, Curve]:
    curves = {
        loss_title: _loss_curve(records),
        # The norm is there to show spikes, which a mean would hide.
        "Gradient norm": Curve(_thinned(_values(records, "gradient_norm"), _highest)),
    }
    for key, title in _OTHER_TITLES.items():
        curves[title] = _mean_curve(records, key)
    return curves


def _loss_curve(records: list[Record]) -> Curve:
    losses = _values(records, _LOSS)
    if len(losses) < _FEWEST_TO_SMOOTH:
        return Curve(losses)
    smoothed = _smoothed(_thinned(losses, _mean))
    return Curve(smoothed, raw=tuple(_thinned(losses, _highest)))


def _mean_curve(records: list[Record], key: str) -> Curve:
    return Curve(_thinned(_values(records, key), _mean))


def _values(records: list[Record], key: str) -> list[Point]:
    """Return a metric by step. Steps at which it is missing or was not finite are left out."""
    points = []
    for record in records:
        if record.get(key) is not None:
            points.append(Point(record["global_step"], record[key]))
    return points


def _thinned(points: list[Point], merge: Callable[[list[Point]], Point]) -> list[Point]:
    """Merge neighbouring points, if there are more than a chart can show."""
    if len(points) <= _MOST_POINTS:
        return points
    size = ceil_div(len(points), _MOST_POINTS)
    return [merge(points[first : first + size]) for first in range(0, len(points), size)]


def _smoothed(points: list[Point]) -> list[Point]:
    """Replace each value by the mean of those around it.

    The window is centred, so the curve does not lag behind the validation's as a running mean
    would. It narrows towards the start, where the loss falls steeply.
    """
    widest = max(2, round(_SMOOTHED_SHARE * len(points)))
    smoothed = []
    for index, point in enumerate(points):
        reach = min(widest, index)
        window = points[index - reach : index + reach + 1]
        smoothed.append(Point(point.x, _mean(window).y))
    return smoothed


def _mean(points: list[Point]) -> Point:
    step = fmean(point.x for point in points)
    value = fmean(point.y for point in points)
    return Point(step, value)


def _highest(points: list[Point]) -> Point:
    return max(points, key=lambda point: point.y)
