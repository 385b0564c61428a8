"""Which checkpoints a run keeps."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from loomtrain.config.schema import Checkpointing
from loomtrain.specs.tasks import Metric


@dataclass(frozen=True)
class Candidate:
    step: int
    was_skipped: bool  # its update was not finite
    validation: dict[str, Any]  # of this step; empty if it had none
    is_comparable: bool = True  # that validation was on the data that the run has now

    @property
    def is_sound(self) -> bool:
        return not self.was_skipped and math.isfinite(self.validation.get("val_loss", 0))


def steps_to_keep(
    candidates: list[Candidate],
    keep: Checkpointing,
    metrics: dict[str, Metric],
    protected: Collection[int],
) -> set[int]:
    """Choose the newest checkpoints, the best ones by the monitor, and the protected ones."""
    steps = {candidate.step for candidate in candidates}
    if not steps:
        return steps

    # While steps are being skipped the model may have diverged. Such checkpoints displace no other.
    sound = [candidate for candidate in candidates if candidate.is_sound]
    newest = sorted((candidate.step for candidate in sound), reverse=True)

    if keep.monitor == "step":
        scores: dict[int, float] = {step: step for step in newest}
        mode = keep.mode or "max"
    else:
        scores = {
            candidate.step: candidate.validation.get(keep.monitor, math.nan)
            for candidate in sound
            if candidate.is_comparable
        }
        mode = keep.mode or metrics[keep.monitor].mode
    scored = [step for step in newest if math.isfinite(scores.get(step, math.nan))]
    best = sorted(scored, key=scores.__getitem__, reverse=mode == "max")

    return {
        max(steps),
        *newest[: keep.save_last_k],
        *best[: keep.save_top_k],
        *steps.intersection(protected),
    }
