"""What the objectives with classes share: a weighted loss, and each class's scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from loomtrain.config import Config
from loomtrain.data import IGNORE, Sequence
from loomtrain.data.transfer import to_device
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.labelled.classes import Classes
from loomtrain.tasks.objective import Loss, Objective
from loomtrain.tasks.prepared import PreparedData

_MOST_IN_CONFUSION_TABLE = 24


@dataclass(frozen=True)
class ClassCounts:
    """The three sums, each as (classes,), that precision and recall come from."""

    correct: np.ndarray
    examples: np.ndarray
    predicted: np.ndarray

    @staticmethod
    def shapes(classes: int) -> dict[str, tuple[int, ...]]:
        """Return their entries in `sum_shapes`."""
        return dict.fromkeys(("correct", "examples", "predicted"), (classes,))

    @classmethod
    def of(cls, loss: Loss) -> "ClassCounts":
        return cls(loss.sums["correct"], loss.sums["examples"], loss.sums["predicted"])

    def precision(self) -> np.ndarray:
        return self.correct / np.maximum(self.predicted, 1)

    def recall(self) -> np.ndarray:
        return self.correct / np.maximum(self.examples, 1)

    def f1(self) -> np.ndarray:
        return 2 * self.correct / np.maximum(self.examples + self.predicted, 1)

    def pooled(self) -> "ClassCounts":
        """Return the counts of all classes as one, whose scores are the micro averages."""
        return ClassCounts(self.correct.sum(), self.examples.sum(), self.predicted.sum())

    def weighted_f1(self) -> float:
        return (self.f1() * self.examples).sum() / max(self.examples.sum(), 1)

    def macro_f1(self) -> float:
        """Average over the classes that are ever true or predicted, as seqeval does."""
        occurring = np.count_nonzero(self.examples + self.predicted)
        return self.f1().sum() / max(occurring, 1)


class ClassObjective(Objective):
    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        self.classes: Classes = architecture.labels
        self.scored: Classes = self.classes  # what `ClassCounts` are kept for
        self.weights = data.stats.class_weights

        classes = len(self.classes)
        shapes = ClassCounts.shapes(classes)
        if classes <= _MOST_IN_CONFUSION_TABLE:
            shapes["confusion"] = (classes, classes)
        self.sum_shapes = shapes

    def weighted(self, sequence: Sequence) -> Sequence:
        """Give a sequence its share of the loss's count, if the classes have weights."""
        if self.weights is None:
            return sequence
        labels = sequence.labels[sequence.labels != IGNORE]
        return replace(sequence, weight=float(self.weights[labels].sum()))

    def weights_on(self, device: torch.device) -> Tensor | None:
        return None if self.weights is None else to_device(self.weights, device)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Loss:
        """Return the loss of logits as (labels, classes).

        As in torch, a weighted mean is divided by the sum of its labels' weights.
        """
        weights = self.weights_on(logits.device)
        total = torch.nn.functional.cross_entropy(
            logits.float(), labels, weights, ignore_index=IGNORE, reduction="sum"
        )

        # Both are one-hot, as (labels, classes). A row of padding is all zeros.
        class_ids = torch.arange(len(self.classes), device=logits.device)
        truth = (labels[:, None] == class_ids).float()
        is_real = truth.sum(1, keepdim=True)
        guess = (logits.argmax(1)[:, None] == class_ids).float() * is_real
        sums = {
            "correct": (truth * guess).sum(0),
            "examples": truth.sum(0),
            "predicted": guess.sum(0),
        }
        if "confusion" in self.sum_shapes:
            sums["confusion"] = truth.T @ guess

        count = truth.sum() if weights is None else (sums["examples"] * weights).sum()
        if torch.is_grad_enabled():
            return Loss(total, count, sums)
        by_label = torch.nn.functional.cross_entropy(
            logits.float(), labels, ignore_index=IGNORE, reduction="none"
        )
        return Loss(total, count, sums, by_label)

    def describe_label(self, label: int) -> str:
        return self.classes[label]

    def describe_prediction(self, outputs: np.ndarray) -> str:
        return " ".join(self.classes[index] for index in outputs.argmax(1))

    def class_scores(self, loss: Loss) -> dict[str, dict[str, float]]:
        counts = ClassCounts.of(loss)
        columns = {
            "precision": counts.precision(),
            "recall": counts.recall(),
            "f1": counts.f1(),
            "examples": counts.examples,
        }
        scores = {}
        for index, name in enumerate(self.scored):
            scores[name] = {score: float(values[index]) for score, values in columns.items()}
        return scores

    def confusion(self, loss: Loss) -> np.ndarray | None:
        return loss.sums.get("confusion")
