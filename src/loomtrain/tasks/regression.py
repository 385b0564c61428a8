"""One or more numbers for each text, or pair of texts, learned by their squared error."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from loomtrain.config.schema import Data
from loomtrain.data import Columns, MicroBatch, Row, Rows, Sequence, Source
from loomtrain.errors import UserError
from loomtrain.tasks.base import Loss, Metric
from loomtrain.tasks.labels import Classes, as_number, is_total, is_unnamed, label_columns
from loomtrain.tasks.text_base import TextTask, answered
from loomtrain.utils.lazy import torch
from loomtrain.utils.transfer import to_device

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LARGEST = 1e15  # whose squares still add up in fp32
_FAR = 20  # a new head starts near 0, and takes long to reach targets of this size
_ROUNDING = 1e-6  # a variance below this share of the mean square is lost in fp32 sums


class Regression(TextTask):
    metrics: ClassVar = {
        "mae": Metric("mean absolute error", "min"),
        "pearson": Metric("Pearson's r", "max"),
        "r2": Metric("R squared", "max"),
    }
    center: np.ndarray  # near the targets' mean: sums of squares around 0 would lose their variance to rounding

    def read(self, source: Source) -> Rows:
        columns = label_columns(source.first(), self.config.data)
        totals: list[str] = []

        def label(row: Row) -> dict[str, Any]:  # the cache holds int32, so it gets the bits
            totals.extend([row.where] * (not totals and is_total(row)))
            return {"values": np.array([_target(row, column) for column in columns], "<f4").view("<i4")}

        cache = self.read_texts(source, columns, label, lambda: {"totals": totals})
        self.notices += [f"{where} looks like a row of totals. If so, remove it." for where in cache.metadata["totals"]]
        if not self.target_size and len(cache):
            self._predict(columns)
            sample = np.stack([cache[index]["values"] for index in range(0, len(cache), len(cache) // 1000 + 1)])
            self.center, size = sample.view("<f4").mean(0), np.abs(sample.view("<f4")).mean(0).max()
            if size > _FAR and not self.keeps_head:
                self.notices.append(
                    f"The targets of {source.location} have a size of about {size:.3g}, and a new head starts near 0. "
                    "It learns sooner if you scale them to about 1."
                )
        return cache

    def _predict(self, columns: Classes) -> None:
        models = self.architecture.labels
        self.keeps_head = len(models) == len(columns) and (len(models) == 1 or models == columns or is_unnamed(models))
        self.architecture = self.architecture.with_labels(columns, "regression")
        self.target_size, self.center = len(columns), np.zeros(len(columns), np.float32)
        self.sum_shapes = dict.fromkeys(("absolute", "squared", "x", "y", "xx", "yy", "xy"), (len(columns),))

    def infer_shapes(self, sources: dict[str, Source], read: Callable[[Source], Any]) -> None:
        given = self.config.data.label_column
        self._predict((given,) if isinstance(given, str) else given)

    @classmethod
    def label_of(cls, row: Row, data: Data, classes: Classes) -> float | list[float] | None:
        columns = label_columns(row, data)
        if not all(row.column(column) and row.get(column, "data.label_column") != "" for column in columns):
            return None
        values = [_target(row, column) for column in columns]
        return values if len(values) > 1 else values[0]

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        return [answered(self.architecture, row, targets=row["values"].view("<f4"))]

    def loss(self, outputs: torch.Tensor, batch: MicroBatch) -> Loss:
        assert batch.targets is not None
        errors, center = outputs.float() - batch.targets, to_device(self.center, outputs.device)
        x, y, squared = outputs.detach().float() - center, batch.targets - center, errors.square()
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        return Loss.of(batch, squared.mean(1), absolute=errors.abs(), squared=squared, **moments)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        """Of several targets, the mean of each one's score. One that constant values leave undefined is 0."""
        mean = {name: each / loss.count for name, each in loss.sums.items()}

        def variance(name: str) -> np.ndarray:
            spread = mean[2 * name] - mean[name] ** 2
            return np.where(spread > _ROUNDING * mean[2 * name], spread, np.inf)

        pearson = (mean["xy"] - mean["x"] * mean["y"]) / np.sqrt(variance("x") * variance("y"))
        r2 = (1 - mean["squared"] / variance("y")) * np.isfinite(variance("y"))
        return {"mae": mean["absolute"].mean(), "pearson": pearson.clip(-1, 1).mean(), "r2": r2.mean()}


def _target(row: Row, column: str) -> float:
    value = row.get(column, "data.label_column")
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if _THOUSANDS.fullmatch(text):
        readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise UserError(f"{row.where} has {text} in {column!r}, which is {readings}. Write it as one of those.")
    number = None if value == -1 and row.column(column) in row.class_names else as_number(text)  # -1: no label
    if number is None or abs(number) >= _LARGEST:
        fix = "Write a plain number such as -1234.5, or remove the row."
        if isinstance(value, list):
            fix = "For several targets, give data.label_column a list of columns."
        raise UserError(f"{row.where} has {text[:40]!r} in {column!r}. {fix}")
    return number
