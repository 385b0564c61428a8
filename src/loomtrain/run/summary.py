"""How a run ended, as summary.json and `loomtrain.train` tell it."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class WorstExample:
    """One of the validation examples with the highest loss."""

    loss: float | None  # None if it is not finite
    text: str  # as the model read it, shortened
    label: str | None = None
    prediction: str | None = None
    set_name: str | None = None  # if data.val_dir names several sets


@dataclass(frozen=True)
class Summary:
    """Each field is a key of summary.json, and None leaves its key out.

    After a failure there are only the status, the latest metrics and the error.
    """

    status: Status
    global_step: int
    # Those of the last step and of the last validation. In the file they stand beside the fields.
    metrics: dict[str, Any] = field(default_factory=dict)
    max_steps: int | None = None
    error: str | None = None

    base_model: str | None = None  # where the first weights came from, unless they were new
    model_type: str | None = None
    parameters: int | None = None
    train_data: list[str] | None = None
    validation_data: list[str] | None = None
    seconds: float | None = None  # of all its jobs, without the pauses between them

    monitor: str | None = None  # the metric that decides the best step
    best_step: int | None = None
    best_validation: dict[str, Any] | None = None
    stopped_early: bool = False
    validations_since_best: int | None = None  # if it stopped early
    exported_step: int | None = None

    # What the result depends on besides the settings. They are here since checkpoints may be off.
    data_digest: str | None = None
    model_digest: str | None = None
    validation_digest: str | None = None

    restarts: int | None = None
    restart_seconds: float | None = None
    device: str | None = None
    precision: str | None = None
    layout: dict[str, int] | None = None
    peak_bytes: list[int] | None = None  # by rank
    peak_reserved_bytes: list[int] | None = None
    first_step_seconds: float | None = None
    graphs_compiled: int | None = None
    graphs_from_cache: int | None = None
    run_dir: str | None = None

    # Of the validation of `step_of_model`. They come last, since they are long.
    class_scores: dict[str, dict[str, float]] | None = None
    confusion: dict[str, dict[str, float]] | None = None  # by the true class, then the predicted
    worst_examples: list[WorstExample] | None = None

    @property
    def step_of_model(self) -> int:
        """The step that `model/` holds, if the run has exported one."""
        return self.global_step if self.exported_step is None else self.exported_step

    @property
    def best_score(self) -> float | None:
        if self.best_validation is None or self.monitor is None:
            return None
        return self.best_validation[self.monitor]

    def with_exported_step(self, step: int) -> "Summary":
        """Return the summary for another `model/`, without the details of the former one."""
        if step == self.step_of_model:
            return replace(self, exported_step=step)
        return replace(
            self, exported_step=step, class_scores=None, confusion=None, worst_examples=None
        )

    def to_json(self) -> dict[str, Any]:
        known = {name: value for name, value in asdict(self).items() if value is not None}
        metrics = known.pop("metrics")
        if not self.stopped_early:
            del known["stopped_early"]
        if self.device is not None:
            known.setdefault("first_step_seconds", None)  # a job may have had no step left to time
        return {"status": self.status, "global_step": self.global_step} | metrics | known

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Summary":
        """Read a summary. A key that is no field counts as a metric, so none is lost."""
        names = {member.name for member in fields(cls)} - {"metrics"}
        known = {name: value for name, value in stored.items() if name in names}
        metrics = {name: value for name, value in stored.items() if name not in names}
        if known.get("worst_examples"):
            known["worst_examples"] = [WorstExample(**entry) for entry in known["worst_examples"]]
        return cls(metrics=metrics, **known)
