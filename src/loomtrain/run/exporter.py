"""Writing a run's `model/` and `adapter/`: when it finishes, or later if they are asked for."""

import logging

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.manifest import MANIFEST, CorruptCheckpoint, step_folder
from loomtrain.checkpoint.meta import read_meta
from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.interop.base_model import base_opener
from loomtrain.interop.hf.export import export, export_adapter
from loomtrain.resolve.sources import pretrained_of
from loomtrain.run.directory import RunDirectory
from loomtrain.run.finished import step_to_export
from loomtrain.run.summary import Summary
from loomtrain.utils.storage import Folder

logger = logging.getLogger(__name__)


class Exporter:
    """Exports a step from its saved weights. All ranks call its methods together."""

    def __init__(
        self, directory: RunDirectory, checkpoints: CheckpointManager, group: Group
    ) -> None:
        self.directory = directory
        self.checkpoints = checkpoints
        self.group = group
        self.config = directory.config

    def export_step(self, step: int) -> None:
        """Export a step that the job has saved, in a checkpoint or with `Saver.save_weights`."""
        source = self.group.on_first_rank(lambda: self._where_weights_are(step))
        self._write(Checkpoint(source, base_opener(pretrained_of(self.config))))

    def export_again(self, summary: Summary) -> Summary:
        """Export a finished run whose `model/` is missing, or is not of the step now asked for."""
        directory = self.directory
        step = step_to_export(summary, directory)
        had_model = self.group.on_first_rank(directory.model.exists)
        if had_model and step == summary.step_of_model:
            self._export_missing_adapter(step)
            return summary
        problem = self.problem_with(step)
        if problem:
            fix = directory.new_run_hint()
            if step != summary.global_step and not self.problem_with(summary.global_step):
                fix = "To export the last step, add exp_manager.export_model=true"
            raise UserError(f"Step {step} cannot be exported, since {problem}. {fix}")

        self._write(self.checkpoints.open(step))
        updated = summary.with_exported_step(step)
        self.group.on_first_rank(lambda: directory.write_summary(updated))
        if had_model:
            logger.info(f"Step {step} has been exported to {directory.model}")
        else:
            logger.info(f"Its model was missing, and has been exported again to {directory.model}")
        return updated

    def problem_with(self, step: int) -> str | None:
        """Say why no checkpoint can give that step's weights. This reads all of them."""
        if step not in self.checkpoints.steps():
            return "it has no checkpoint"
        try:
            self.checkpoints.open(step).check_weights(self.group)
        except CorruptCheckpoint as error:
            return f"its checkpoint is corrupt ({error.problem})"
        return None

    def _export_missing_adapter(self, step: int) -> None:
        adapter = self.directory.adapter
        if not self.config.model_alignment_strategy.peft:
            return
        if self.group.on_first_rank(adapter.exists):
            return
        problem = self.problem_with(step)
        if problem:
            logger.info(f"Warning: {adapter} is missing, and cannot be written, since {problem}.")
            return
        checkpoint = self.checkpoints.open(step)
        if self.group.rank == 0:
            export_adapter(checkpoint, adapter, self.directory.fence)
            logger.info(f"Its adapter was missing, and has been exported again to {adapter}")

    def _where_weights_are(self, step: int) -> Folder:
        # Even without checkpoints, the best step may be in one that an earlier job saved.
        weights = self.directory.weights_folder
        if not self.config.exp_manager.create_checkpoint_callback:
            if weights.has(MANIFEST) and read_meta(weights).step == step:
                return weights
        return step_folder(self.checkpoints.root, step)

    def _write(self, checkpoint: Checkpoint) -> None:
        directory = self.directory
        self.group.on_first_rank(directory.keep_earlier_exports)
        export(checkpoint, directory.model, group=self.group, fence=directory.fence)
        if self.group.rank == 0:
            export_adapter(checkpoint, directory.adapter, directory.fence)
            directory.weights_folder.remove()
