"""A validation's scores."""

from dataclasses import dataclass, field

import numpy as np

from loomtrain.engine.validation_schedule import ValidationBatch
from loomtrain.engine.worst_examples import ScoredExample
from loomtrain.tasks.objective import Objective


@dataclass(frozen=True)
class ValidationDetails:
    """What a validation has found besides its scores. It is empty if there was none."""

    loss_sums: list[float] = field(default_factory=list)  # the flattened loss
    worst: list[ScoredExample] = field(default_factory=list)


def validation_scores(
    objective: Objective, sums_by_set: dict[str, np.ndarray], batches: list[ValidationBatch]
) -> dict[str, float]:
    """Return the metrics of all validation sets together, and then those of each named one.

    `sums_by_set` has each set's flattened loss, and `batches` each batch's set and rows. A lone
    set has the empty name.
    """
    all_sums = np.sum(list(sums_by_set.values()), axis=0)
    all_samples = sum(len(rows) for _, rows in batches)
    scores = _scores_of(objective, all_sums, all_samples)

    for name, sums in sums_by_set.items():
        if not name:
            continue
        samples = sum(len(rows) for set_name, rows in batches if set_name == name)
        for metric, value in _scores_of(objective, sums, samples).items():
            scores[f"{metric}/{name}"] = value
    return scores


def _scores_of(objective: Objective, sums: np.ndarray, samples: int) -> dict[str, float]:
    loss = objective.unflatten(sums)
    scores = {}
    if loss.count:
        metrics = {"loss": loss.total / loss.count, **objective.compute_metrics(loss)}
        scores = {f"val_{name}": float(value) for name, value in metrics.items()}
    scores["val_samples"] = samples
    return scores
