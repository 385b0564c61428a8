"""Saves the last step before the users' callbacks end the run, since one of them may fail.

Such a checkpoint lacks what they then do, to the weights or elsewhere. It says so, and a job that
resumes from it calls them although it has no step to train.
"""

from collections.abc import Sequence

from pytorch_lightning import Callback, LightningModule, Trainer

from loomtrain.checkpoint.meta import TrainState
from loomtrain.lightning.module import Module
from loomtrain.run.saver import Saver

_STATE_KEY = "loomtrain.Ending"  # in a checkpoint, among the states of the callbacks


def has_ending_to_do(train_state: TrainState) -> bool:
    return _STATE_KEY in train_state.callbacks


def note_ending_done(train_state: TrainState) -> None:
    train_state.callbacks.pop(_STATE_KEY, None)


class EndingCallback(Callback):
    """It comes before all of the users' callbacks."""

    def __init__(self, module: Module, saver: Saver, users_callbacks: Sequence[Callback]) -> None:
        self.module = module
        self.saver = saver
        self.users_callbacks = users_callbacks
        self.has_trained = False

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        self.has_trained = True
        self.module.train_state.callbacks[_STATE_KEY] = {"is_pending": True}

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        is_last_step = self.module.train_state.step == self.module.run.total_steps
        if is_last_step or trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False):
            self._save()

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._save()  # a callback may have stopped the run as the epoch ended

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.has_trained:
            return
        # Lightning has skipped its loop, and these hooks with it.
        for callback in self.users_callbacks:
            callback.on_train_start(trainer, module)
        for callback in self.users_callbacks:
            callback.on_train_epoch_end(trainer, module)
        for callback in self.users_callbacks:
            callback.on_train_end(trainer, module)

    def _save(self) -> None:
        if self.module.train_state.step > 0:
            self.saver.save(in_background=False)
            self.saver.checkpoints.wait()
