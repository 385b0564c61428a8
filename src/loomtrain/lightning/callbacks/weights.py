"""Two callbacks that enclose the user's own, so that the run keeps what those do to the weights.

Lightning calls each hook of all callbacks in order: `BeforeUsers`, the user's, then `AfterUsers`.
The step itself is the same with them as without.
"""

from functools import cached_property
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from loomtrain.engine.rank import RankRun
from loomtrain.errors import UserError
from loomtrain.lightning.callbacks.refusals import checks_after, overrides
from loomtrain.lightning.module import Module
from loomtrain.parallel.weight_edits import WeightEdits

# These run after the last step may have been validated and saved.
_LATE_HOOKS = ("on_train_epoch_end", "on_train_end", "on_fit_end", "teardown")


class BeforeUsers(Callback):
    """Takes the weights and gradients over from the step, and makes them fit to be read."""

    def __init__(self, run: RankRun) -> None:
        self.run = run
        self.watches_end = False  # whether a user's callback has one of the late hooks
        self.frozen_digest: str | None = None
        self.digest_after_last_step: str | None = None

    @cached_property
    def edits(self) -> WeightEdits:
        """The record of edits. It is made in the first hook, when the weights have been loaded."""
        return WeightEdits(self.run.buckets)

    def enclose(self, callbacks: list[Callback]) -> list[Callback]:
        if self.run.compiler is not None:
            self.run.compiler.expect_changes()
        for callback in callbacks:
            if any(overrides(callback, hook) for hook in _LATE_HOOKS):
                self.watches_end = True
        return [self, *callbacks, *checks_after(self.run, callbacks), AfterUsers(self)]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.edits.guard_sharded(True)
        if self.frozen_digest is None:
            self.frozen_digest = self.edits.digest(trainable=False)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.run.optimizer.scale_gradients()
        self.edits.guard_sharded(True)
        self.edits.guard_gradients(True)

    def on_train_batch_end(self, *_: Any) -> None:
        self.run.train_step.wait_for_weights()
        self.edits.note_update()
        self.edits.guard_sharded(True)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.edits.guard_sharded(True)

    def on_train_epoch_end(self, *_: Any) -> None:
        # Any epoch may be the last, since a callback can stop the run.
        if self.watches_end:
            self.digest_after_last_step = self.edits.digest(trainable=True)


class AfterUsers(Callback):
    """Hands the weights back: with their edits before an update or a save, unguarded for a pass.

    Nothing is adopted during a validation, so weights that are swapped in for one leave no trace.
    """

    def __init__(self, before: BeforeUsers) -> None:
        self.before = before
        self.has_checked_frozen = False

    def on_train_batch_start(self, *_: Any) -> None:
        self.before.edits.guard_sharded(False)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self.before.edits.guard_sharded(False)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.before.edits.guard_gradients(False)
        self.before.edits.adopt()
        self.before.edits.guard_sharded(False)

    def on_train_batch_end(self, *_: Any) -> None:
        self.before.edits.adopt()
        # The check reads all frozen weights, so it runs only after the first step and at the end.
        if not self.has_checked_frozen:
            self._refuse_frozen_edits()
            self.has_checked_frozen = True

    def on_validation_end(self, *_: Any) -> None:
        self.before.edits.adopt()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.before.edits.adopt()
        self._refuse_frozen_edits()
        self._note_late_edits(trainer, cast(Module, module))

    def _note_late_edits(self, trainer: Trainer, module: Module) -> None:
        """Tell the job if the weights are no longer those that it has validated and saved."""
        earlier_digest = self.before.digest_after_last_step
        if earlier_digest is None or module.interrupted:
            return
        is_edited_here = self.before.edits.digest(trainable=True) != earlier_digest
        module.edited_at_end = trainer.strategy.reduce_boolean_decision(is_edited_here, all=False)

    def _refuse_frozen_edits(self) -> None:
        if not self.before.run.config.model_alignment_strategy.peft:
            return
        if self.before.edits.digest(trainable=False) != self.before.frozen_digest:
            raise UserError(
                "A callback has changed weights that LoRA freezes, which neither a checkpoint nor "
                "the adapter would hold. Let it change only the parameters that have requires_grad."
            )
