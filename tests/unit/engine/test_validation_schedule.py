import pytest

from loomtrain.config.schema import Trainer
from loomtrain.data.sampler import Sampler
from loomtrain.engine.validation_schedule import (
    is_validation_due,
    validation_batches,
    validation_steps,
)

SAMPLER = Sampler(size=19, batch_size=4, seed=None)  # five steps an epoch, the last of them short


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [12]),
        ({"validate_first": True}, [0, 12]),
        ({"val_check_interval": 4}, [4, 8, 12]),  # counted across epochs
        ({"val_check_interval": 0.4}, [2, 4, 7, 9, 12]),  # counted from each epoch's start
        ({"val_check_interval": 1.0}, [5, 10, 12]),
        ({"val_check_interval": 0.01}, list(range(1, 13))),
        ({"check_val_every_n_epoch": 2}, [10, 12]),
        ({"check_val_every_n_epoch": 1, "val_check_interval": 7}, [5, 7, 10, 12]),
    ],
)
def test_the_steps_that_are_validated(settings, steps):
    trainer = Trainer(max_steps=12, **settings)
    assert [step for step in range(13) if is_validation_due(trainer, SAMPLER, step)] == steps
    assert list(validation_steps(trainer, SAMPLER)) == steps


@pytest.mark.parametrize(
    ("limit", "batches"),
    [
        (1.0, [("a", 0, 4), ("a", 4, 8), ("a", 8, 9), ("b", 9, 12)]),
        (2, [("a", 0, 4), ("a", 4, 8), ("b", 9, 12)]),
        (0.1, [("a", 0, 4), ("b", 9, 12)]),  # at least one of each set
        (0, []),
        (0.0, []),
    ],
)
def test_the_limit_counts_for_each_set(limit, batches):
    found = validation_batches({"a": 9, "empty": 0, "b": 3}, batch_size=4, limit=limit)
    assert [(batch.set_name, batch.rows.start, batch.rows.stop) for batch in found] == batches
