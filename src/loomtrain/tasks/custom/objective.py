"""The objective of a user's task, which hands the loss and the metrics on to the user's code."""

from itertools import pairwise
from typing import Any

from loomtrain.config import Config
from loomtrain.config.settings import SETTINGS
from loomtrain.data import IGNORE, Columns, MicroBatch, Sequence
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.custom.reader import CustomReader
from loomtrain.tasks.objective import ExampleKey, Loss, Objective
from loomtrain.tasks.prepared import PreparedData


class CustomObjective(Objective):
    suits_pipeline = False  # only the user knows what its outputs mean

    def __init__(
        self, config: Config, architecture: Architecture, data: PreparedData, reader: CustomReader
    ) -> None:
        super().__init__(config, architecture, data)
        users_task = reader.users_task
        self._users_task = users_task
        self._context = reader.context
        self.sequences_in_example = users_task.sequences_in_example
        self.target_size = users_task.target_size
        if users_task.sum_shapes is None:
            self.sum_shapes = {name: () for name in self.task.metrics if name != "loss"}
        else:
            self.sum_shapes = users_task.sum_shapes

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        sequences = []
        first_target = 0
        for start, stop in pairwise([0, *row["lengths"].cumsum()]):
            labels = row["labels"][start:stop]
            targets = None
            if self.target_size:
                size = int((labels != IGNORE).sum()) * self.target_size
                flat_targets = row["values"][first_target : first_target + size]
                targets = flat_targets.reshape(-1, self.target_size)
                first_target += size
            tokens = row["tokens"][start:stop]
            sequences.append(Sequence(tokens, labels, row["types"][start:stop], targets=targets))
        return sequences

    def loss(self, outputs: Any, batch: MicroBatch) -> Loss:
        self._context.has_run_loss = True
        return self._users_task.loss(outputs, batch)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        return self._users_task.compute_metrics(loss)

    def used_keys(self) -> set[str]:
        """Return the settings that the user's code has read. Its loss may yet read any."""
        if not self._context.has_run_loss:
            return set(SETTINGS)
        return self._context.settings.keys_read
