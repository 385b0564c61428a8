"""One or more numbers for each text, or pair of texts, learned by their squared error."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from loomtrain.config import Config
from loomtrain.data import Columns, Location, MicroBatch, Rows, Sequence, Source, Tokenizer
from loomtrain.data.transfer import to_device
from loomtrain.errors import UserError
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.specs.data_choices import DataChoices
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.target_scale import TargetScale
from loomtrain.tasks.cells import label_columns
from loomtrain.tasks.labelled.classes import is_unnamed
from loomtrain.tasks.labelled.pooling import Pooling
from loomtrain.tasks.labelled.reader import LabelledReader
from loomtrain.tasks.labelled.targets import TargetAnswers, TargetOptions, TargetSummary, fit_scale
from loomtrain.tasks.labelled.texts import read_texts
from loomtrain.tasks.objective import ExampleKey, Loss, Objective, describe_numbers
from loomtrain.tasks.prepared import LabelStats, PreparedData

_ROWS_FOR_CENTER = 1000
_ROUNDING = 1e-6  # a variance below this share of the mean square is lost in fp32 sums
# The errors, and the moments of the predictions and the targets. x and y are those two around the
# targets' center, and z is the predictions around 0.
_SUMS = ("absolute", "squared", "y", "yy")
_SUMS_BY_ORIGIN = ("x", "xx", "xy")


class RegressionReader(LabelledReader):
    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(config, architecture, tokenizer)
        setting = config.data.label_column
        # The first source that has rows settles both.
        self._columns = (setting,) if isinstance(setting, str) else setting
        self._center: np.ndarray | None = None
        self._usual_mark: str | None = None  # the decimal mark of the first source that shows one

    def read(self, sources: list[Source]) -> list[Rows]:
        return [self._read_source(source) for source in sources]

    def needs(self) -> ModelNeeds:
        return replace(
            super().needs(),
            labels=self._columns,
            problem_type="regression",
            keeps_head=self._suits_pretrained_head(),
        )

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        scale = self._choose_scale(train, validation)
        return replace(
            super().finish(train, validation),
            stats=LabelStats(target_center=self._center),
            choices=DataChoices(target_scale=scale),
        )

    def _read_source(self, source: Source) -> Rows:
        data = self.config.data
        columns = label_columns(source.first(), data.label_column)
        options = TargetOptions(columns, data.decimal_mark, self._usual_mark)
        cache, summary = read_texts(self, source, TargetAnswers(options, source))
        self._note_decimal_marks(summary, source)
        if summary.row_of_totals:
            self._refuse_totals(summary.row_of_totals, source)
        if self._center is None and len(cache):
            self._columns = columns
            stride = len(cache) // _ROWS_FOR_CENTER + 1
            sample = [cache[index]["values"] for index in range(0, len(cache), stride)]
            self._center = np.stack(sample).mean(0)
        return cache

    def _note_decimal_marks(self, summary: TargetSummary, source: Source) -> None:
        if self._usual_mark is None and len(summary.decimal_marks) == 1:
            [self._usual_mark] = summary.decimal_marks
        if summary.thousands:
            digits = summary.thousands.replace(".", "").replace(",", "")
            self.findings.tell(
                "thousands",
                f"In {source.location}, {summary.thousands} is read as {digits}, since other "
                "numbers have the other mark before their decimals. To change that, set "
                "data.decimal_mark.",
            )

    def _refuse_totals(self, location: Location, source: Source) -> None:
        run_began_with_it = self.config.tolerates_data_mistakes and source.split == "train"
        if not run_began_with_it:
            raise UserError(
                f"{location} is a row of totals, not an example. Remove it. "
                "If it is an example after all, move it up."
            )
        self.findings.tell(
            "row-of-totals", f"{location} is a row of totals. Remove it before you begin a new run."
        )

    def _suits_pretrained_head(self) -> bool:
        outputs = self.architecture.labels
        if len(outputs) != len(self._columns):
            return False
        return len(outputs) == 1 or outputs == self._columns or is_unnamed(outputs)

    def _choose_scale(self, train: Rows | None, validation: Rows | None) -> TargetScale | None:
        """Settle the units that the head learns in. Held-out rows have no say in them."""
        config = self.config
        stored = config.kept.target_scale if config.kept else None
        # With only the weights of a checkpoint, the head is new or is converted as it is read.
        may_change = config.kept is None or config.model.weight_init_only

        if not config.data.scale_targets:
            if stored and not may_change:
                raise UserError(
                    "The checkpoint's head has learned standardized targets, and "
                    "data.scale_targets is false. Remove that setting, or load only the weights "
                    "with model.weight_init_only=true."
                )
            return None
        if stored and stored.columns == self._columns:
            return stored
        if may_change and train:
            return fit_scale(train, self._columns, self.architecture, trains=True)
        if may_change and validation:  # without training rows, a model is only scored
            return fit_scale(validation, self._columns, self.architecture, trains=False)
        return None


class Regression(Objective):
    """The head's outputs and the loss are in the units of `scale`. Metrics are in the data's."""

    reader_class = RegressionReader

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        self.scale = data.choices.target_scale
        self.target_size = len(architecture.labels)
        self.sum_shapes = dict.fromkeys(_SUMS, (self.target_size,))

        # Sums of squares around a far point would lose their variance to rounding. Predictions lie
        # near the targets, near a new head's 0, or near the 0 of a head that learned other units.
        zero = np.zeros(self.target_size, np.float32)
        center = zero
        if data.stats.target_center is not None:
            center = self._standardized(data.stats.target_center)
        self._origins = np.stack([center, zero, self._standardized(zero)])
        self.sum_shapes |= dict.fromkeys(_SUMS_BY_ORIGIN, self._origins.shape)

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        targets = self._standardized(row["values"])
        return [Pooling.of(self.architecture).sequence(row, targets=targets)]

    def loss(self, outputs: Tensor, batch: MicroBatch) -> Loss:
        assert batch.targets is not None  # (labels, targets), like the outputs
        errors = outputs.float() - batch.targets
        squared = errors.square()
        origins = to_device(self._origins, outputs.device)
        x = outputs.detach().float().unsqueeze(1) - origins  # (labels, origins, targets)
        y = batch.targets - origins[0]
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y.unsqueeze(1)}
        return Loss.of(batch, squared.mean(1), absolute=errors.abs(), squared=squared, **moments)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        """Average each score over the targets. One that constant values leave undefined is 0."""
        means = {name: total / loss.count for name, total in loss.sums.items()}
        nearest = means["xx"].argmin(0), np.arange(self.target_size)  # each target's origin
        x = means["x"][nearest]
        xx = means["xx"][nearest]
        xy = means["xy"][nearest]
        x_variance = _variance(x, xx)
        y_variance = _variance(means["y"], means["yy"])
        covariance = xy - x * means["y"]

        pearson = covariance / np.sqrt(x_variance * y_variance)
        r2 = np.where(np.isfinite(y_variance), 1 - means["squared"] / y_variance, 0)
        mae = means["absolute"]
        if self.scale:
            mae = mae * np.array(self.scale.deviations)
        return {"mae": mae.mean(), "pearson": pearson.clip(-1, 1).mean(), "r2": r2.mean()}

    def describe_prediction(self, outputs: np.ndarray) -> str:
        if self.scale is None:
            return describe_numbers(outputs)
        return describe_numbers(outputs * self.scale.deviations + self.scale.means)

    def describe_answer(self, row: Columns, sequence: Sequence) -> str:
        return describe_numbers(row["values"])

    def _standardized(self, targets: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return targets
        centered = targets - np.array(self.scale.means)
        return (centered / np.array(self.scale.deviations)).astype(np.float32)


def _variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Return each variance, or infinity for one that is too small to tell from 0."""
    variance = mean_square - mean**2
    return np.where(variance > _ROUNDING * mean_square, variance, np.inf)
