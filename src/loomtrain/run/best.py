"""The best validation so far. It decides which step is exported, and when a run stops early."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from loomtrain.config import Config
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.worst_examples import ScoredExample
from loomtrain.resolve.tasks import validation_metrics
from loomtrain.run.records import Record
from loomtrain.utils.files import digest
from loomtrain.utils.notice import Notice

STATE_KEY = "loomtrain.BestStep"  # in a checkpoint, among the states of the callbacks


@dataclass(frozen=True)
class Monitor:
    """The metric that decides the best step."""

    metric: str
    mode: str  # "min" or "max"

    @classmethod
    def of(cls, config: Config) -> "Monitor":
        keep = config.exp_manager.checkpoint_callback_params
        if keep.monitor == "step":
            return cls("val_loss", "min")
        return cls(keep.monitor, keep.mode or validation_metrics(config)[keep.monitor].mode)

    def prefers(self, validation: Record, other: Record) -> bool:
        """Return whether `validation` is strictly the better one."""
        if self.mode == "min":
            return validation[self.metric] < other[self.metric]
        return validation[self.metric] > other[self.metric]


@dataclass
class BestStep:
    """Every rank has one and shows it the same validations, so all decide alike."""

    monitor: Monitor
    patience: int | None
    # A hash of the monitor and the validation data. Scores compare only under the same measure.
    measure: str
    validation: Record = field(default_factory=dict)  # the best one
    details: ValidationDetails = field(default_factory=ValidationDetails)
    validations_since: int = 0

    @classmethod
    def for_run(
        cls, config: Config, validation_digests: dict[str, str], validation_batches: int
    ) -> "BestStep":
        """Return one that has seen no validation yet."""
        monitor = Monitor.of(config)
        measure = digest([monitor.metric, monitor.mode, validation_digests, validation_batches])
        return cls(monitor, config.trainer.early_stopping_patience, measure)

    @property
    def step(self) -> int | None:
        return self.validation.get("global_step")

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.validations_since >= self.patience

    def consider(self, validation: Record, details: ValidationDetails) -> bool:
        """Take in a validation, and return whether it is the best. Of equals, the first stays."""
        if not self._is_better(validation):
            self.validations_since += 1
            return False
        self.validation = validation
        self.details = details
        self.validations_since = 0
        return True

    def _is_better(self, validation: Record) -> bool:
        # An accuracy is finite even if the model has diverged, so the loss must be finite too.
        for key in (self.monitor.metric, "val_loss"):
            score = validation.get(key)
            if score is None or not math.isfinite(score):
                return False
        if not self.validation:
            return True
        return self.monitor.prefers(validation, self.validation)

    def forget(self) -> None:
        self.validation = {}
        self.details = ValidationDetails()
        self.validations_since = 0

    def state(self) -> dict[str, Any]:
        return {
            "measure": self.measure,
            "validation": self.validation,
            "sums": self.details.loss_sums,
            "worst": [asdict(example) for example in self.details.worst],
            "since": self.validations_since,
        }

    def restore(self, state: dict[str, Any] | None, has_validated: bool) -> Notice | None:
        """Go on from a checkpoint's `state`, or else return why an earlier best is dropped."""
        if state is None:
            if not has_validated:
                return None
            return Notice(
                "best-step-not-stored",
                "The checkpoint does not say which step was the best, so that is chosen anew.",
            )
        if state["measure"] != self.measure:
            if not state["validation"]:
                return None
            return Notice(
                "best-step-other-measure",
                "The validation data or the monitored metric has changed, "
                "so the best step is chosen anew.",
            )
        self.validation = state["validation"]
        worst = [ScoredExample(**example) for example in state.get("worst", [])]
        self.details = ValidationDetails(state["sums"], worst)
        self.validations_since = state["since"]
        return None
