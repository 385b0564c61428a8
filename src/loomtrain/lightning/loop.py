"""Lightning's loop, as the jobs in `commands/` use it: to train, and to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from loomtrain.checkpoint.meta import TrainState
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.rank import RankRun
from loomtrain.launch.control import RankControl
from loomtrain.lightning.callbacks.best import BestStepCallback
from loomtrain.lightning.callbacks.checkpoint import CheckpointCallback
from loomtrain.lightning.callbacks.ending import EndingCallback, has_ending_to_do, note_ending_done
from loomtrain.lightning.callbacks.profiler import ProfilerCallback
from loomtrain.lightning.module import Module
from loomtrain.lightning.private import set_validation
from loomtrain.lightning.trainer import make_trainer
from loomtrain.run.best import BestStep
from loomtrain.run.directory import RunDirectory
from loomtrain.run.saver import Saver


@dataclass(frozen=True)
class LoopOutcome:
    """What the loop has found, besides what it wrote into the `TrainState`."""

    interrupted: bool
    first_step_seconds: float | None
    details: ValidationDetails  # of its last validation


class TrainingLoop:
    """A Trainer with the users' callbacks and ours. The job tells it when to fit and validate."""

    def __init__(
        self,
        run: RankRun,
        control: RankControl,
        directory: RunDirectory,
        train_state: TrainState,
        best: BestStep,
        saver: Saver,
        users_callbacks: Sequence[Callback],
        loggers: list[Logger],
    ) -> None:
        module = Module(run, train_state, control, directory.record, saver.is_due_by_clock)

        # Saving comes last, so that a checkpoint has what the others made of the step.
        callbacks = list(users_callbacks)
        if users_callbacks and run.config.exp_manager.create_checkpoint_callback:
            callbacks.insert(0, EndingCallback(module, saver, users_callbacks))
        if run.validation_batches:
            callbacks.append(BestStepCallback(module, best, saver))
        steps = run.config.trainer.profile_steps
        if steps:
            callbacks.append(ProfilerCallback(steps, train_state, directory.profile, run.mesh.rank))
        if run.config.exp_manager.create_checkpoint_callback:
            callbacks.append(CheckpointCallback(module, saver))

        self._module = module
        self._trainer = make_trainer(module, callbacks, loggers, directory.path)

    @property
    def edited_at_end(self) -> bool:
        """Whether a callback changed the weights after the last step's validation and save."""
        return self._module.edited_at_end

    def fit(self) -> None:
        """Train until the last step, or until a signal or a callback ends the run."""
        if not self._module.interrupted:
            self._trainer.fit(self._module)
            note_ending_done(self._module.train_state)

    def end_fit(self) -> None:
        """Let the users' callbacks end a run whose last step was saved before they could."""
        if has_ending_to_do(self._module.train_state):
            self._trainer.limit_train_batches = 0
            self.fit()

    def validate(self) -> None:
        """Validate the current step, unless that has been done, or a signal has come."""
        module = self._module
        if module.interrupted or module.train_state.validated or not module.run.validation_batches:
            return
        set_validation(self._trainer, True)
        self._trainer.validate(module, verbose=False)

    def recover_details(self) -> None:
        """Score the current step again if only an earlier job did. It stored just the scores."""
        module = self._module
        if module.interrupted or module.details.loss_sums or not module.train_state.validated:
            return
        if module.run.validation_batches:
            state = TrainState(step=module.train_state.step)
            module.details = validate_once(module.run, module.control, state).details

    def outcome(self) -> LoopOutcome:
        return _outcome_of(self._module)


def validate_once(run: RankRun, control: RankControl, train_state: TrainState) -> LoopOutcome:
    """Put the scores of the loaded weights into `train_state`, and write nothing."""
    module = Module(run, train_state, control, record=lambda metrics: None)
    trainer = make_trainer(module, callbacks=[], loggers=[], folder=Path())
    trainer.validate(module, verbose=False)
    return _outcome_of(module)


def _outcome_of(module: Module) -> LoopOutcome:
    return LoopOutcome(module.interrupted, module.first_step_seconds, module.details)
