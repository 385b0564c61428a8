"""When a job saves, and which checkpoints it keeps from being deleted."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loomtrain.checkpoint.claim import require_space
from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.meta import TrainState
from loomtrain.config.schema import Checkpointing
from loomtrain.engine.rank import RankRun
from loomtrain.optim.optimizers import state_per_weight
from loomtrain.resolve.durations import checkpoint_seconds_of
from loomtrain.run.best import STATE_KEY, BestStep
from loomtrain.run.directory import RunDirectory
from loomtrain.run.saving import Lineage, meta_of, snapshot
from loomtrain.run.tagged_json import to_tagged
from loomtrain.utils.files import writing

_FP32_BYTES = 4


def is_due(keep: Checkpointing, train_state: TrainState) -> bool:
    """Return whether the config asks for a checkpoint of this step."""
    if keep.every_n_train_steps and train_state.step % keep.every_n_train_steps == 0:
        return True
    # Any validated step may turn out to be among the best.
    keeps_best_by_metric = keep.monitor != "step" and keep.save_top_k != 0
    return keeps_best_by_metric and train_state.validated


class Saver:
    """Saves the job's `train_state` and weights as they are at that moment.

    All ranks call its methods together, except where a docstring says otherwise.
    """

    def __init__(
        self,
        run: RankRun,
        directory: RunDirectory,
        checkpoints: CheckpointManager,
        train_state: TrainState,
        lineage: Lineage,
        best: BestStep,
        callback_states: Callable[[], dict[str, Any]],
        start_is_saved: bool,
    ) -> None:
        """`callback_states` gives those of the users' callbacks, as a checkpoint holds them."""
        self.run = run
        self.directory = directory
        self.checkpoints = checkpoints
        self.train_state = train_state
        self.lineage = lineage
        self.best = best
        self.callback_states = callback_states
        self.settings = run.config.exp_manager

        self._saved_step = train_state.step if start_is_saved else None
        self._saved_with_validation = train_state.validated
        self._saved_at = time.monotonic()
        self._interval_seconds = checkpoint_seconds_of(run.config)

    def prove_saving(self) -> None:
        """Fail now for whatever would fail at the first save. Only the first rank calls this."""
        run = self.run
        json.dumps(meta_of(run, self.train_state, self.lineage, counters={}).to_json())
        is_adapter = run.config.model_alignment_strategy.peft is not None  # which is small
        if self.settings.create_checkpoint_callback and not is_adapter:
            values_per_weight = 1 + state_per_weight(run.config.model.optim)
            require_space(
                self.checkpoints.root,
                _FP32_BYTES * values_per_weight * run.parameters,
                "A checkpoint",
                "Free some, or set exp_manager.checkpoint_dir.",
            )
        if self.settings.export_model:
            require_space(
                self.directory.folder,
                run.dtype.itemsize * run.parameters,
                "The exported model",
                "Free some, or set exp_manager.exp_dir.",
            )

    def is_due_by_clock(self) -> bool:
        """Read this rank's clock. The ranks' differ, so the step's reduction decides for all."""
        return time.monotonic() > self._saved_at + self._interval_seconds

    def save_if_due(self, requested: bool) -> None:
        if requested or is_due(self.settings.checkpoint_callback_params, self.train_state):
            self.save(in_background=self.settings.async_checkpointing)

    def save(self, in_background: bool) -> None:
        """Save the current step. If it is saved already, add at most its validation."""
        state = self.train_state
        if state.step != self._saved_step:
            state.callbacks.update(self.callback_states())
            if self.run.validation_batches:
                state.callbacks[STATE_KEY] = to_tagged(self.best.state())
            self.checkpoints.save(
                state.step, snapshot(self.run, state, self.lineage), in_background
            )
            self._saved_at = time.monotonic()
        elif state.validated and not self._saved_with_validation:
            self.checkpoints.add_validation(state.step, state.validation)
        self._saved_step = state.step
        self._saved_with_validation = state.validated

    def forget_last_save(self) -> None:
        """Let the current step be saved again, since its weights have changed."""
        self._saved_step = None

    def save_weights(self) -> None:
        """Store the weights alone. Without checkpoints, that is how the shards meet for export."""
        folder = self.directory.weights_folder
        self.run.mesh.object_group.on_first_rank(folder.remove)
        weights = snapshot(self.run, self.train_state, self.lineage, with_optimizer=False)
        with writing(Path(folder.url)):
            weights.write(folder, self.run.mesh.checkpoint)

    def keep_new_best(self) -> None:
        """Store the current step, which has just become the best, if anything will need it."""
        if not self.settings.create_checkpoint_callback:
            if self.settings.export_model == "best":
                self.save_weights()
            return
        if self._best_step_to_keep() is None:
            return
        # An earlier save must not delete the last best before this one is stored.
        self.checkpoints.wait()
        self.run.mesh.object_group.on_first_rank(self.protect_checkpoints)
        self.save(in_background=self.settings.async_checkpointing)

    def protect_checkpoints(self) -> None:
        """Keep the best step, and those at which the run had finished.

        Only the first rank calls this, since it alone deletes checkpoints.
        """
        protected = set(self.directory.finished_steps())
        best_step = self._best_step_to_keep()
        if best_step is not None:
            protected.add(best_step)
        self.checkpoints.protected = protected

    def _best_step_to_keep(self) -> int | None:
        if self.settings.export_model == "best":
            return self.best.step
        # Step 0 is the initial model, and `save_top_k=0` asks to keep none of the best.
        if self.best.step == 0 or self.settings.checkpoint_callback_params.save_top_k == 0:
            return None
        return self.best.step
