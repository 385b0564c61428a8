"""The LightningModule: it hands batches to the stepper, and turns what comes back into metrics."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule

from loomtrain import console
from loomtrain.data.batch import MicroBatch
from loomtrain.errors import RunError
from loomtrain.resume import Progress
from loomtrain.run import Run
from loomtrain.step import Outcome
from loomtrain.stop import Stop


@dataclass(frozen=True)
class Batches:
    make: Callable[[int], list[MicroBatch]]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        return map(self.make, self.numbers)


class Module(LightningModule):
    """Users' callbacks find this rank's part of the model in `model`, and the metrics in `trainer.callback_metrics`."""

    def __init__(self, run: Run, progress: Progress, stop: Stop, record: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.run, self.progress, self.stop, self.record = run, progress, stop, record
        self.model = run.stepper.model
        self.interrupted = False
        self.first_step_seconds: float | None = None
        self.sums = np.zeros(0)  # of the validation under way, or of the last
        self._step_ended = 0.0
        self._peak_flops = run.mesh.device.peak_flops(run.stepper.dtype)

    def configure_optimizers(self) -> Any:
        return self.run.optimizer

    def train_dataloader(self) -> Batches:
        order, step = self.run.order, self.progress.step
        return Batches(
            self.run.training_batch, range(step, min(order.epoch_end(order.epoch(step)), self.run.total_steps))
        )

    def val_dataloader(self) -> Batches:
        return Batches(self._validation_batch, range(self.run.validation_batches))

    def on_train_start(self) -> None:
        self._step_ended = time.perf_counter()

    def training_step(self, batch: list[MicroBatch], index: int) -> dict[str, Any]:
        run, progress = self.run, self.progress
        rate = run.set_learning_rate(progress.step)
        outcome = run.stepper.gradients(batch, progress.step, self.stop)
        run.stepper.update(outcome, self.optimizers().step)  # type: ignore[union-attr]
        progress.step += 1
        self.interrupted = outcome.stop
        self._note_skip(outcome)
        if self.first_step_seconds is None:
            run.mesh.device.after_first_step()

        logged = progress.step % run.config.trainer.log_every_n_steps == 0 or progress.step == run.total_steps
        progress.metrics = self._metrics(outcome, rate, logged)
        if logged:
            self._publish(progress.metrics)
        # Lightning would count its interval in batches of an epoch, so it checks at every step, and we switch.
        self.trainer.limit_val_batches = float(run.validates_after(progress.step) and not self.interrupted)
        self.trainer.should_stop |= self.interrupted
        return {"loss": torch.tensor(outcome.loss)}

    def on_validation_start(self) -> None:
        self.sums = np.zeros(self.run.inputs.task.sums)

    def _validation_batch(self, index: int) -> list[MicroBatch]:
        return [] if self.interrupted else self.run.validation_batch(index)

    def validation_step(self, batch: list[MicroBatch], index: int) -> None:
        if not self.interrupted:
            sums, self.interrupted = self.run.stepper.evaluate(batch, self.stop)
            self.sums += sums

    def on_validation_epoch_end(self) -> None:
        run = self.run
        if self.interrupted:
            self.trainer.should_stop = True
        elif not self.trainer.sanity_checking:
            self.sums[1] = max(self.sums[1], 1)  # a few short texts may draw no mask at all
            figures = {"loss": self.sums[0] / self.sums[1], **run.inputs.task.metrics(self.sums)}
            self.progress.validation = {
                "global_step": self.progress.step,
                **{f"val_{name}": float(value) for name, value in figures.items()},
                "val_samples": run.validation_rows(run.validation_batches - 1).stop,
            }
            self._publish(self.progress.validation)

    def _note_skip(self, outcome: Outcome) -> None:
        progress = self.progress
        progress.skipped_in_a_row = 0 if outcome.finite else progress.skipped_in_a_row + 1
        if not outcome.finite:
            console.say(f"Step {progress.step} is skipped: its loss or gradient is not finite.")
        if progress.skipped_in_a_row >= self.run.config.trainer.max_skipped_steps:
            raise RunError(
                f"The loss or gradient was not finite {progress.skipped_in_a_row} steps in a row, up to step "
                f"{progress.step}. Lower model.optim.lr, lengthen the warm-up, or set trainer.gradient_clip_val."
            )

    def _metrics(self, outcome: Outcome, rate: float, logged: bool) -> dict[str, Any]:
        run, step = self.run, self.progress.step
        metrics = {"global_step": step, "reduced_train_loss": outcome.loss, "lr": rate}
        if len(outcome.sums) == run.inputs.task.sums:
            metrics |= run.inputs.task.metrics(np.array(outcome.sums))
        if run.config.exp_manager.log_gradient_norm:
            metrics["gradient_norm"] = outcome.gradient_norm
        if run.config.exp_manager.log_parameter_norm and logged:
            metrics["parameter_norm"] = run.stepper.parameter_norm()

        before, self._step_ended = self._step_ended, time.perf_counter()
        seconds = self._step_ended - before
        self.first_step_seconds = self.first_step_seconds or seconds
        examples = run.order.consumed(step) - run.order.consumed(step - 1)
        metrics |= {
            "consumed_samples": run.order.consumed(step),
            "step_seconds": seconds,
            "throughput": examples / seconds,
            "tokens_per_second": outcome.tokens / seconds,
        }
        if self._peak_flops:
            flops = run.inputs.task.flops(outcome.tokens, examples)
            metrics["mfu"] = flops / seconds / (self._peak_flops * run.mesh.layout.world)
        return metrics if outcome.finite else metrics | {"skipped": True}

    def _publish(self, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items() if name != "global_step"}
        self.log_dict(values, logger=False, batch_size=1)
        if self.trainer.is_global_zero:
            self.record(metrics)
            for logger in self.loggers:
                logger.log_metrics(values, metrics["global_step"])
