"""The learning rate as a function of the updates already done.

All schedules but WarmupStableDecay are NxDT's, and keep its ways of counting the warm-up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from loomtrain.config.schema import Optim, Sched


@dataclass(frozen=True)
class _Schedule:
    """A schedule's settings, for a run of a known length."""

    settings: Sched
    peak: float
    floor: float
    warmup: int  # steps
    total: int  # steps
    width: int  # the model's hidden size

    def is_warming_up(self, done: int) -> bool:
        return self.warmup > 0 and done <= self.warmup

    def warmup_rate(self, done: int) -> float:
        """Return the rate on a ramp that starts above zero, so that the first step trains."""
        return self.peak * ((done + 1) / (self.warmup + 1))

    def share_left(self, done: int, held: int = 0) -> float:
        """Return what is left of the decay, from 1 to 0. It ends `held` steps before the run."""
        end = self.total - held
        return max(0, end - done) / max(1, end - self.warmup)


def learning_rate(optim: Optim, done: int, total: int, width: int) -> float:
    """Return the rate of the update that follows `done` of `total` updates.

    `width` is the model's hidden size, by which Noam's schedule scales.
    """
    settings = optim.sched
    schedule = _Schedule(
        settings, optim.lr, settings.floor, settings.warmup_in(total), total, width
    )
    return _RATES[settings.name](schedule, done)


def decays(settings: Sched) -> bool:
    """Return whether the rate falls after the warm-up."""
    return _RATES[settings.name] is not _constant


def _constant(schedule: _Schedule, done: int) -> float:
    if schedule.is_warming_up(done):
        return schedule.warmup_rate(done)
    return schedule.peak


def _linear_to_zero(schedule: _Schedule, done: int) -> float:
    if done < schedule.warmup:
        return schedule.peak * (done / schedule.warmup)
    return schedule.peak * schedule.share_left(done)


def _linear_to_floor(schedule: _Schedule, done: int) -> float:
    if schedule.is_warming_up(done):
        return schedule.warmup_rate(done)
    return schedule.floor + (schedule.peak - schedule.floor) * schedule.share_left(done)


def _cosine(schedule: _Schedule, done: int) -> float:
    held = schedule.settings.constant_steps
    if schedule.is_warming_up(done):
        if held:  # then NxDT's ramp starts at zero
            return schedule.peak * (done / schedule.warmup)
        return schedule.warmup_rate(done)
    angle = math.pi * schedule.share_left(done, held)
    return schedule.floor + (schedule.peak - schedule.floor) * (1 - math.cos(angle)) / 2


def _square(schedule: _Schedule, done: int) -> float:
    if schedule.is_warming_up(done):
        return schedule.warmup_rate(done)
    return max(schedule.floor, schedule.peak * schedule.share_left(done) ** 2)


def _noam(schedule: _Schedule, done: int) -> float:
    step = max(1, done)
    factor = step**-0.5
    if schedule.warmup:
        factor = min(factor, step * schedule.warmup**-1.5)
    width = schedule.settings.d_model or schedule.width
    rate = schedule.peak * width**-0.5 * factor
    if step > schedule.warmup:
        return max(rate, schedule.floor)
    return rate


def _warmup_stable_decay(schedule: _Schedule, done: int) -> float:
    decay_steps = schedule.settings.decay_in(schedule.total)
    rate = schedule.peak
    steps_after = max(0, schedule.total - 1 - done)
    if steps_after < decay_steps:
        rate = schedule.floor + (schedule.peak - schedule.floor) * steps_after / decay_steps
    # In a short run the decay begins before the warm-up has ended.
    return min(rate, schedule.warmup_rate(min(done, schedule.warmup)))


_RATES: dict[str, Callable[[_Schedule, int], float]] = {
    "constant": _constant,
    "WarmupPolicy": _constant,
    "WarmupHoldPolicy": _constant,
    "LinearAnnealingWithWarmUp": _linear_to_zero,
    "WarmupAnnealing": _linear_to_floor,
    "CosineAnnealing": _cosine,
    "SquareAnnealing": _square,
    "NoamAnnealing": _noam,
    "WarmupStableDecay": _warmup_stable_decay,
}
