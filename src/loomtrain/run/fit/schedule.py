"""Holding each key of the learning rate's schedule against the length of the run."""

from collections.abc import Iterator
from dataclasses import replace

from loomtrain.config import Config
from loomtrain.config.schema import Optim, Sched
from loomtrain.optim.lr_schedules import decays, learning_rate
from loomtrain.run.fit.misfit import Misfit

_RATE = "model.optim.lr"
_NAME = "model.optim.sched.name"
_WARMUP_STEPS = "model.optim.sched.warmup_steps"
_WARMUP_RATIO = "model.optim.sched.warmup_ratio"
_CONSTANT_STEPS = "model.optim.sched.constant_steps"
_DECAY_STEPS = "model.optim.sched.decay_steps"
_MIN_RATE = "model.optim.sched.min_lr"


def schedule_misfits(config: Config, total: int, width: int) -> Iterator[Misfit]:
    """Yield what the schedule cannot do in `total` steps, for a model of that width."""
    optim = config.model.optim
    yield from _warmup_misfits(optim, total, width)
    yield from _floor_misfits(optim, total, width)
    if optim.sched.name == "CosineAnnealing":
        yield from _constant_misfits(optim.sched, total)
    if optim.sched.name == "WarmupStableDecay":
        yield from _final_decay_misfits(optim.sched, total)
    if optim.sched.name == "NoamAnnealing" and _RATE in config.origin.chosen:
        yield Misfit(
            (_NAME,),
            f"{_NAME}=NoamAnnealing takes {_RATE} as a factor, so with the default of "
            f"{optim.lr:g} the rate peaks at {_peak(optim, total, width):.2g}.",
            f"Set that factor, such as {_RATE}=1.0",
            depends_on_length=False,
        )


def _warmup_misfits(optim: Optim, total: int, width: int) -> Iterator[Misfit]:
    sched = optim.sched
    warmup = sched.warmup_in(total)
    key, written = _warmup_as_written(sched)
    if sched.warmup_ratio and warmup == 0:
        problem = f"{written} is less than one of this run's {total:,} steps, so none is warm-up."
        yield Misfit((key,), problem, is_harmless=True)
    elif warmup >= total:
        highest = learning_rate(optim, total - 1, total, width)
        yield Misfit(
            (key,),
            f"{written} outlasts this run's {total:,} steps, so the learning rate reaches only "
            f"{highest:.2g}, and not {_peak(optim, total, width):.2g}.",
            _shorter_warmup(sched, total),
        )
    elif warmup > 0 and warmup == total - 1 and decays(sched):
        problem = f"{written} leaves none of this run's {total:,} steps for the decay."
        yield Misfit((key,), problem, _shorter_warmup(sched, total))


def _constant_misfits(sched: Sched, total: int) -> Iterator[Misfit]:
    held = sched.constant_steps
    warmup = sched.warmup_in(total)
    if held == 0:
        return
    written = f"{_CONSTANT_STEPS}={held}"
    if warmup < total <= warmup + held:
        yield Misfit(
            (_CONSTANT_STEPS, _warmup_as_written(sched)[0]),
            f"{written} leaves none of this run's {total:,} steps for the decay, so the learning "
            f"rate drops to {sched.floor:g} at once after step {warmup + 1:,}.",
            f"Shorten it, as with {_CONSTANT_STEPS}=0",
        )
    elif sched.floor == 0:
        yield Misfit(
            (_CONSTANT_STEPS,),
            f"{written} holds the learning rate at 0, so those steps would train nothing.",
            f"Set {_MIN_RATE}, or {_CONSTANT_STEPS}=0",
            depends_on_length=False,
        )


def _final_decay_misfits(sched: Sched, total: int) -> Iterator[Misfit]:
    warmup = sched.warmup_in(total)
    decay = sched.decay_in(total)
    if sched.decay_steps is None and decay == 0:
        problem = f"A tenth of {total} steps is less than one, so the learning rate does not decay."
        yield Misfit((_NAME,), problem, f"Set {_DECAY_STEPS}=1 if it should.", is_harmless=True)
    elif warmup < total < warmup + decay:
        yield Misfit(
            (_DECAY_STEPS, _warmup_as_written(sched)[0]),
            f"A warm-up of {warmup:,} steps and a decay of {decay:,} do not fit into this run's "
            f"{total:,}, so the learning rate never reaches its peak.",
            f"Shorten one, as with {_DECAY_STEPS}={(total - warmup) // 2}",
        )


def _floor_misfits(optim: Optim, total: int, width: int) -> Iterator[Misfit]:
    sched = optim.sched
    has_floor = decays(sched) and sched.name != "LinearAnnealingWithWarmUp"
    peak = _peak(optim, total, width)
    if has_floor and sched.floor > peak:
        yield Misfit(
            (_MIN_RATE, _RATE),
            f"{_MIN_RATE} is {sched.floor:g}, which is above the peak rate of {peak:.2g}.",
            f"Lower it, as with {_MIN_RATE}=0",
            depends_on_length=False,
        )


def _peak(optim: Optim, total: int, width: int) -> float:
    """Return the rate that the warm-up leads to. Only in Noam's schedule is that not `lr`."""
    if optim.sched.name != "NoamAnnealing":
        return optim.lr
    without_floor = replace(optim, sched=replace(optim.sched, min_lr=None))
    return learning_rate(without_floor, optim.sched.warmup_in(total), total, width)


def _warmup_as_written(sched: Sched) -> tuple[str, str]:
    """Return the key that sets the warm-up, alone and with its value."""
    if sched.warmup_ratio is None:
        return _WARMUP_STEPS, f"{_WARMUP_STEPS}={sched.warmup_steps}"
    return _WARMUP_RATIO, f"{_WARMUP_RATIO}={sched.warmup_ratio}"


def _shorter_warmup(sched: Sched, total: int) -> str:
    if sched.warmup_ratio is None:
        return f"Shorten it, as with {_WARMUP_STEPS}={total // 10}"
    return f"Shorten it, as with {_WARMUP_RATIO}=0.1"
