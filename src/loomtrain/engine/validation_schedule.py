"""Which rows a validation scores, and after which steps there is one."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import count, groupby, takewhile
from typing import NamedTuple

from loomtrain.config.schema import Trainer
from loomtrain.data.sampler import Sampler


class ValidationBatch(NamedTuple):
    """One global batch of a validation."""

    set_name: str  # empty where the run has a single set
    rows: range  # among the rows of all sets, which follow one another


def validation_batches(
    set_sizes: Mapping[str, int], batch_size: int, limit: int | float
) -> list[ValidationBatch]:
    """Divide each set into batches. `limit` is a number or a share of each set's batches."""
    batches = []
    start = 0
    for name, size in set_sizes.items():
        rows = range(start, start + size)
        firsts = range(0, size, batch_size)
        for first in firsts[: _batches_within(limit, len(firsts))]:
            batches.append(ValidationBatch(name, rows[first : first + batch_size]))
        start += size
    return batches


def _batches_within(limit: int | float, available: int) -> int:
    if isinstance(limit, int):
        return limit
    if limit == 0:
        return 0
    return max(1, int(limit * available))


def is_validation_due(trainer: Trainer, sampler: Sampler, steps_done: int) -> bool:
    """Return whether a run with validation data validates after that many steps."""
    if steps_done == 0:
        return trainer.validate_first
    if steps_done == sampler.total_steps(trainer.max_steps, trainer.max_epochs):
        return True

    epochs_done, examples_into_epoch = divmod(sampler.consumed(steps_done), sampler.size)
    every_epochs = trainer.check_val_every_n_epoch
    if every_epochs is not None and examples_into_epoch == 0 and epochs_done % every_epochs == 0:
        return True

    interval = trainer.val_check_interval
    if interval is None:
        return False
    if isinstance(interval, int):
        return steps_done % interval == 0

    # A float is a share of an epoch, counted from the epoch's start.
    steps_into_epoch = examples_into_epoch // sampler.batch_size
    if steps_into_epoch == 0:  # the epoch has just ended
        steps_into_epoch = sampler.steps_per_epoch
    return steps_into_epoch % max(1, int(interval * sampler.steps_per_epoch)) == 0


def validation_steps(trainer: Trainer, sampler: Sampler) -> Iterator[int]:
    """Yield the steps from the sampler's start that are validated, without trying each step."""
    total = sampler.total_steps(trainer.max_steps, trainer.max_epochs)
    candidates: list[Iterator[int]] = [iter([0, total])]
    if isinstance(trainer.val_check_interval, int):
        candidates.append(count(0, trainer.val_check_interval))
    elif trainer.val_check_interval is not None:
        candidates.append(_within_epochs(sampler, trainer.val_check_interval))
    every_epochs = trainer.check_val_every_n_epoch
    if every_epochs is not None:
        candidates.append(map(sampler.epoch_end, count(every_epochs - 1, every_epochs)))

    in_run = takewhile(lambda step: step <= total, heapq.merge(*candidates))
    for step, _ in groupby(in_run):
        if step >= sampler.start_step and is_validation_due(trainer, sampler, step):
            yield step


def _within_epochs(sampler: Sampler, share: float) -> Iterator[int]:
    interval = max(1, int(share * sampler.steps_per_epoch))
    for epoch in count():
        end = sampler.epoch_end(epoch)
        yield from range(end - sampler.steps_per_epoch + interval, end + 1, interval)
