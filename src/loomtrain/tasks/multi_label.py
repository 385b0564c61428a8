"""Any number of classes for each text, or pair of texts: each is its own yes or no."""

import shlex
from itertools import islice

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from loomtrain.config import Config
from loomtrain.data import Columns, MicroBatch, Sequence, Source
from loomtrain.errors import UserError
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.labelled.class_objective import ClassCounts, ClassObjective
from loomtrain.tasks.labelled.class_reader import ClassReader, LabelledCache
from loomtrain.tasks.labelled.classes import Classes
from loomtrain.tasks.labelled.label_sets import ROWS_TO_JUDGE, LabelSets
from loomtrain.tasks.labelled.labels import LabelSummary
from loomtrain.tasks.labelled.pooling import Pooling
from loomtrain.tasks.labelled.texts import read_texts
from loomtrain.tasks.objective import ExampleKey, Loss
from loomtrain.tasks.prepared import PreparedData

_OTHER_SEPARATORS = ("/", "+", "&", " ")


class MultiLabelReader(ClassReader):
    problem_type = "multi_label_classification"

    def read_labelled(self, source: Source) -> LabelledCache:
        whole = source.unselected  # the trained and the held-out rows of a file must be read alike
        first_rows = [whole.first(), *islice(whole.rows(), 1, ROWS_TO_JUDGE)]
        label_sets = LabelSets(first_rows, self.config.data, len(self._known_classes(whole)))
        cache, summary = read_texts(self, source, label_sets)

        if summary.has_delimited_text:
            self.findings.used_keys.add("data.label_delimiter")
        if summary.most_in_a_row < 2 and source.split == "train":
            self._refuse_joined_labels(summary.labels)
            self.findings.tell(
                "no-label-sets",
                f"No row of {source.location} has several labels. If something other than a "
                "comma, a semicolon or a bar separates them, set data.label_delimiter.",
            )
        return LabelledCache(cache, summary.labels)

    def balanced_weights(self, rates: np.ndarray) -> np.ndarray:
        """Return weights that make each class's yes count as much as its no."""
        is_in_every_row = np.isclose(rates, 1, rtol=0, atol=1e-12)
        return np.where(is_in_every_row, 1.0, (1 - rates) / rates)

    def _known_classes(self, source: Source) -> Classes:
        if self.choice:
            return self.choice.classes
        if source.split == "train":
            return ()
        return self.architecture.labels  # with no training data, a saved model is being scored

    def _refuse_joined_labels(self, labels: LabelSummary) -> None:
        """Stop at a label that is several others joined, such as `a/b` beside `a` and `b`."""
        data = self.config.data
        if data.label_delimiter or data.label_names or self.config.tolerates_data_mistakes:
            return
        names = {label.name for label in labels.seen}
        for label in labels.seen:
            for separator in _OTHER_SEPARATORS:
                parts = [part.strip() for part in label.name.split(separator)]
                if len(parts) > 1 and names.issuperset(parts):
                    raise UserError(
                        f"{label.first_seen} has the label {label.name[:40]!r}, whose parts are "
                        "labels too. To read it as several, set "
                        f"data.label_delimiter={shlex.quote(separator)}. If it is one class, list "
                        "all classes in data.label_names."
                    )


class MultiLabel(ClassObjective):
    reader_class = MultiLabelReader

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        self.target_size = len(self.classes)
        self.sum_shapes = ClassCounts.shapes(len(self.classes)) | {"exact": ()}

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        has_class = np.bincount(row["label"], minlength=len(self.classes)) > 0
        return [Pooling.of(self.architecture).sequence(row, targets=has_class)]

    def loss(self, outputs: Tensor, batch: MicroBatch) -> Loss:
        truth = batch.targets  # (labels, classes), like the outputs
        assert truth is not None
        guess = (outputs > 0).float()
        losses = binary_cross_entropy_with_logits(
            outputs.float(), truth, reduction="none", pos_weight=self.weights_on(outputs.device)
        )
        return Loss.of(
            batch,
            losses.mean(1),
            correct=truth * guess,
            examples=truth,
            predicted=guess,
            exact=(truth == guess).all(1),
        )

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        counts = ClassCounts.of(loss)
        return {
            "accuracy": loss.sums["exact"] / loss.count,
            "f1": counts.weighted_f1(),
            "micro_f1": float(counts.pooled().f1()),
            "macro_f1": counts.f1().mean(),  # over all classes, as in scikit-learn
        }

    def describe_prediction(self, outputs: np.ndarray) -> str:
        return ", ".join(self.classes[index] for index in np.flatnonzero(outputs[0] > 0))

    def describe_answer(self, row: Columns, sequence: Sequence) -> str:
        return ", ".join(self.classes[index] for index in np.unique(row["label"]))
