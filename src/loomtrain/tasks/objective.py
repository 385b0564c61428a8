"""The half of a task that trains: from rows to sequences, and from outputs to a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from loomtrain.config import Config
from loomtrain.data import IGNORE, Columns, MicroBatch, Sequence
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.reader import Reader

# It seeds an example's random choices: (seed, epoch, row), or ("validation", row).
ExampleKey = tuple[int | str, ...]


def is_validation(key: ExampleKey) -> bool:
    return key[0] == "validation"


@dataclass(frozen=True)
class Loss:
    """A loss as sums, not means, so that micro-batches and ranks add up.

    The values are tensors for one micro-batch, and numpy's for a total.
    """

    total: Any
    count: Any  # what `total` is divided by
    sums: dict[str, Any] = field(default_factory=dict)  # what the metrics are computed from
    # Each label's own loss, as (labels,). A validation finds its worst examples by it.
    by_label: Tensor | None = None

    @classmethod
    def of(cls, batch: MicroBatch, losses: Tensor, **values: Tensor) -> "Loss":
        """Sum a loss, and further values, over `batch.labels`. The padding is left out.

        `losses` is (labels,), and each of the `values` is (labels, ...).
        """
        is_real = batch.labels != IGNORE
        if losses.ndim > 1:
            raise _wrong_shape("losses", losses, len(is_real))
        total = _sum_over_labels("losses", losses, is_real)
        sums = {name: _sum_over_labels(name, value, is_real) for name, value in values.items()}
        return cls(total, is_real.sum(), sums, by_label=losses)


def _sum_over_labels(name: str, values: Tensor, is_real: Tensor) -> Tensor:
    if values.shape[:1] != is_real.shape:
        raise _wrong_shape(name, values, len(is_real))
    mask = is_real
    while mask.ndim < values.ndim:
        mask = mask.unsqueeze(-1)
    return torch.where(mask, values.float(), 0).sum(0)


def _wrong_shape(name: str, values: Tensor, labels: int) -> ValueError:
    return ValueError(
        f"Loss.of got {name} in the shape {list(values.shape)}, but needs a value for each of the "
        f"{labels} labels. Give torch's losses reduction='none', and reduce other dimensions only."
    )


class InitialModel(Protocol):
    """The model before any training, as a run offers it to `Objective.setup`."""

    def evaluate_all_rows(self, title: str) -> None:
        """Compute the loss of every training and validation row, under a progress bar."""

    def sum_over_ranks(self, values: np.ndarray) -> np.ndarray:
        """Add up what the ranks have noted in `Objective.loss`, counting each row once."""


class Objective(ABC):
    """What a task learns from its rows. Each rank has a copy.

    A task must define `sequences`, `loss` and `compute_metrics`. The other methods are hooks.
    """

    reader_class: ClassVar[type[Reader]]  # the task's other half

    suits_pipeline = True  # whether `transformers`' pipeline reads the exported head rightly
    metrics_in_training = False  # whether training steps log the metrics too
    evaluates_in_setup = False  # whether `setup` runs the model
    disables_dropout = False  # whether the model trains without its own dropout

    sequences_in_example = 1  # of up to `seq_length` tokens each
    sparse_labels = True  # whether few positions have a label
    target_size = 0  # the length of a row of `Sequence.targets`
    sum_shapes: Mapping[str, tuple[int, ...]]  # of `Loss.sums`

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        self.config = config
        self.task = task_spec_of(config)
        self.architecture = architecture
        self.tokenizer = data.tokenizer
        self.seq_length = data.lengths.limit

    @abstractmethod
    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        """Return a row's example, with the labels that the head should give."""

    @abstractmethod
    def loss(self, outputs: Any, batch: MicroBatch) -> Loss:
        """Return a micro-batch's loss.

        `outputs` are an LM head's `Logits`, or another head's logits as (labels, classes).
        """

    @abstractmethod
    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        """Return the task's metrics, other than the mean loss, from the totals."""

    def most_targets(self, sequences: int, length: int) -> int:
        """Return how many labels that many sequences of that length can have."""
        if self.task.head is Head.CLASSIFICATION:
            return sequences
        return sequences * length

    def used_keys(self) -> set[str]:
        """Return the config's keys under `data` that this obeys although the reader does not."""
        return set()

    # A loss as one vector, which is summed over micro-batches and ranks.

    @property
    def flat_size(self) -> int:
        return 2 + sum(math.prod(shape) for shape in self.sum_shapes.values())

    def flatten(self, loss: Loss) -> Tensor:
        """Return the total, the count and the sums end to end, as (flat_size,)."""
        parts = [loss.total, loss.count]
        parts += [loss.sums[name] for name in self.sum_shapes]
        return torch.cat([part.detach().float().reshape(-1) for part in parts])

    def unflatten(self, values: ArrayLike) -> Loss:
        """Undo `flatten`, for a total on the host."""
        flat = np.asarray(values)
        total, count = flat[:2]
        sums = {}
        start = 2
        for name, shape in self.sum_shapes.items():
            stop = start + math.prod(shape)
            sums[name] = flat[start:stop].reshape(shape)
            start = stop
        return Loss(total, count, sums)

    # State, for an objective that measures something before the first step.

    def setup(self, initial_model: InitialModel) -> None:
        """Measure what `state_dict` holds. All ranks call this, unless a checkpoint has it."""
        return

    def state_dict(self) -> dict[str, bytes]:
        """Return the files that each checkpoint must carry, by name."""
        return {}

    def load_state_dict(self, read_file: Callable[[str], bytes]) -> None:
        """Take back the files of `state_dict` from a checkpoint that has them all."""
        return

    # What the user is shown.

    def describe_sequence(self, place: int, sequences: int) -> str | None:
        """Say which of an example's sequences this is, for `preview`."""
        if sequences == 1:
            return None
        return f"sequence {place + 1} of {sequences}"

    def describe_label(self, label: int) -> str:
        """Say what a label that is no token stands for, for `preview`."""
        return str(label)

    def describe_answer(self, row: Columns, sequence: Sequence) -> str:
        """Say what a classification head should answer for a sequence, for `preview`."""
        if sequence.targets is None:
            return self.describe_label(sequence.labels.max())
        return describe_numbers(sequence.targets)

    def describe_prediction(self, outputs: np.ndarray) -> str | None:
        """Say what a head has answered for a sequence, given its logits as (labels, classes)."""
        return None

    def class_scores(self, loss: Loss) -> dict[str, dict[str, float]]:
        """Return each class's `precision`, `recall`, `f1` and number of `examples`."""
        return {}

    def confusion(self, loss: Loss) -> np.ndarray | None:
        """Return counts as (true class, predicted class), in the architecture's order."""
        return None


def describe_numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in np.ravel(values))
