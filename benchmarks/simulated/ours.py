"""loomtrain's own training step."""

from collections.abc import Callable

from simulated_gpu.lone_rank import lone_rank

from loomtrain.engine.fake_rank import fake_batch
from simulated.cases import LEARNING_RATE, Case
from simulated.config import config_of


def make_step(case: Case) -> Callable[[int], None]:
    run = lone_rank(config_of(case), case.ranks)
    batch = fake_batch(run, case.length * case.sequences)

    def step(micro_batches: int) -> None:
        run.train_step.run([batch] * micro_batches, 0, LEARNING_RATE)

    return step
