"""Shows each validation to `BestStep`, and carries out what that decides."""

from pytorch_lightning import Callback, LightningModule, Trainer

from loomtrain.lightning.module import Module
from loomtrain.run.best import BestStep
from loomtrain.run.saver import Saver


class BestStepCallback(Callback):
    def __init__(self, module: Module, best: BestStep, saver: Saver) -> None:
        self.module = module
        self.best = best
        self.saver = saver

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        if self.module.interrupted or trainer.sanity_checking:
            return
        validation = self.module.train_state.validation
        is_new_best = self.best.consider(validation, self.module.details)
        if is_new_best:
            self.saver.keep_new_best()
        if self.best.out_of_patience:
            trainer.should_stop = True
