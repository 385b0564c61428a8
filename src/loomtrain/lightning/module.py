"""The LightningModule. It hands batches to the training step, and logs what comes back."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule

from loomtrain.checkpoint.meta import TrainState
from loomtrain.data import MicroBatch
from loomtrain.engine.evaluation import ValidationDetails, validation_scores
from loomtrain.engine.metrics import Speedometer, learning_metrics
from loomtrain.engine.rank import RankRun
from loomtrain.engine.stats import StepStats
from loomtrain.engine.worst_examples import WorstExamples
from loomtrain.errors import PermanentError
from loomtrain.launch.control import RankControl
from loomtrain.lightning.private import set_validation
from loomtrain.run.divergence import DIVERGENCE_ADVICE

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batches:
    """Stands in for a DataLoader. One of its batches is this rank's share of a global batch."""

    make: Callable[[int], list[MicroBatch]]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        return map(self.make, self.numbers)


class Module(LightningModule):
    """Adapts a rank's run to Lightning's loop.

    Users' callbacks find this rank's part of the model in `model`, and the metrics in
    `trainer.callback_metrics`.
    """

    def __init__(
        self,
        run: RankRun,
        train_state: TrainState,
        control: RankControl,
        record: Callable[[dict[str, Any]], None],
        is_save_due: Callable[[], bool] | None = None,
    ) -> None:
        """`record` writes metrics to the run's files. `is_save_due` reads this rank's clock."""
        super().__init__()
        self.automatic_optimization = False
        self.run = run
        self.model = run.model
        self.train_state = train_state
        self.control = control
        self.record = record
        self.is_save_due = is_save_due

        # What the callbacks and the job read. All ranks agree on the flags.
        self.interrupted = False
        self.save_requested = False  # by some rank's clock, as the last step began
        self.will_validate = False  # after the current step
        self.edited_at_end = False  # a callback changed the weights after their validation and save
        self.first_step_seconds: float | None = None
        self.details = ValidationDetails()  # of the last validation

        self._sums_by_set: dict[str, np.ndarray] = {}  # the flattened loss of each
        self._worst = WorstExamples(run.spec)
        self._last_step_ended = 0.0
        self._speedometer = Speedometer(run)
        # It keeps the batch that was prepared during the step before.
        self._training_batch = lru_cache(1)(run.training_batch)

    def current_weights(self) -> AbstractContextManager[None]:
        """Let a callback use the model's weights under ZeRO-3. Every rank must enter the block."""
        return self.run.train_step.current_weights()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.run.optimizer.torch_optimizer

    # Training

    def train_dataloader(self) -> Batches:
        """Return the batches that are left of the current epoch."""
        sampler = self.run.sampler
        step = self.train_state.step
        end = min(sampler.epoch_end(sampler.epoch(step)), self.run.total_steps)
        return Batches(self._training_batch, range(step, end))

    def on_train_start(self) -> None:
        self._last_step_ended = time.perf_counter()

    def training_step(self, batch: list[MicroBatch], index: int) -> dict[str, Any]:
        run = self.run
        step = self.train_state.step
        learning_rate = run.learning_rate(step)
        is_logged = self._is_logged(step + 1)
        stats = run.train_step.run(
            batch,
            step,
            learning_rate,
            should_stop=self.control.stop.requested,
            wants_save=self.is_save_due is not None and self.is_save_due(),
            with_parameter_norm=is_logged and run.config.exp_manager.log_parameter_norm,
            on_gradients=self._announce_update,
            while_waiting=self._prepare_next_batch,
        )
        self.train_state.step += 1
        self.control.heartbeat.beat()
        self.control.steps.add_one()
        self.interrupted = stats.stop_requested
        self.save_requested = stats.save_requested
        self._count_skipped_steps(stats)
        if self.first_step_seconds is None:
            run.device.after_first_step()

        self.train_state.metrics = self._metrics(stats, learning_rate, is_logged)
        if is_logged:
            self._log(self.train_state.metrics)
        self.will_validate = run.validates_after(self.train_state.step) and not self.interrupted
        set_validation(self.trainer, self.will_validate)
        if self.interrupted:
            self.trainer.should_stop = True
        return {"loss": torch.tensor(stats.loss)}

    def _is_logged(self, steps_done: int) -> bool:
        interval = self.run.config.trainer.log_every_n_steps
        return steps_done % interval == 0 or steps_done == self.run.total_steps

    def _announce_update(self) -> None:
        """Have Lightning call `on_before_optimizer_step`, and count in `trainer.global_step`.

        This changes no weight: see `MeshStrategy.optimizer_step`.
        """
        self.optimizers().step()  # type: ignore[union-attr]

    def _prepare_next_batch(self) -> None:
        next_step = self.train_state.step + 1
        if next_step >= self.run.total_steps:
            return
        # An error is raised again when the batch is due, after this step has been saved.
        with suppress(Exception):
            self._training_batch(next_step)

    def _count_skipped_steps(self, stats: StepStats) -> None:
        state = self.train_state
        if stats.finite:
            state.skipped_in_a_row = 0
            return
        state.skipped_in_a_row += 1
        logger.info(f"Step {state.step} is skipped: its loss or gradient is not finite.")
        if state.skipped_in_a_row >= self.run.config.trainer.max_skipped_steps:
            raise PermanentError(
                f"The loss or gradient was not finite {state.skipped_in_a_row} steps in a row, "
                f"up to step {state.step}. {DIVERGENCE_ADVICE}"
            )

    def _metrics(self, stats: StepStats, learning_rate: float, is_logged: bool) -> dict[str, Any]:
        step = self.train_state.step
        metrics: dict[str, Any] = {
            "global_step": step,
            "reduced_train_loss": stats.loss,
            "lr": learning_rate,
        }
        metrics |= learning_metrics(self.run, stats, is_logged)
        metrics |= self._speedometer.metrics(stats, step, self._time_step())
        if not stats.finite:
            metrics["skipped"] = True
        return metrics

    def _time_step(self) -> float:
        """Return the seconds since the step before ended."""
        now = time.perf_counter()
        seconds = now - self._last_step_ended
        self._last_step_ended = now
        if self.first_step_seconds is None:
            self.first_step_seconds = seconds
        return seconds

    # Validation. Once it is interrupted, Lightning's loop runs on over empty batches.

    def val_dataloader(self) -> Batches:
        return Batches(self._validation_batch, range(len(self.run.validation_batches)))

    def _validation_batch(self, index: int) -> list[MicroBatch]:
        if self.interrupted:
            return []
        return self.run.validation_batch(index)

    def on_validation_start(self) -> None:
        size = self.run.spec.objective.flat_size
        self._sums_by_set = {
            batch.set_name: np.zeros(size) for batch in self.run.validation_batches
        }
        self._worst = WorstExamples(self.run.spec)

    def validation_step(self, batch: list[MicroBatch], index: int) -> None:
        if self.interrupted:
            return
        stats = self.run.train_step.evaluate(batch, self.control.stop.requested)
        self.control.heartbeat.beat()
        self.interrupted = stats.stop_requested
        set_name = self.run.validation_batches[index].set_name
        self._sums_by_set[set_name] += stats.loss_sums
        for label_scores in stats.by_label:
            self._worst.add(label_scores)

    def on_validation_epoch_end(self) -> None:
        if self.interrupted:
            self.trainer.should_stop = True
            return
        if self.trainer.sanity_checking:
            return
        scores = validation_scores(
            self.run.spec.objective, self._sums_by_set, self.run.validation_batches
        )
        self.details = ValidationDetails(
            loss_sums=np.sum(list(self._sums_by_set.values()), axis=0).tolist(),
            worst=self._worst.of_all_ranks(self.run.mesh.object_group),
        )
        self.train_state.validation = {"global_step": self.train_state.step, **scores}
        self._log(self.train_state.validation)

    def _log(self, metrics: dict[str, Any]) -> None:
        """Give the metrics to the callbacks, and on the first rank to the files and loggers."""
        values = {name: float(value) for name, value in metrics.items() if name != "global_step"}
        self.log_dict(values, logger=False, batch_size=1)
        if not self.trainer.is_global_zero:
            return
        self.record(metrics)
        for metrics_logger in self.loggers:
            metrics_logger.log_metrics(values, metrics["global_step"])
