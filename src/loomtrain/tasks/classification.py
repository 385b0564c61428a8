"""One class for each text, or pair of texts."""

from dataclasses import dataclass, replace

from torch import Tensor

from loomtrain.config.schema import Data
from loomtrain.data import Columns, MicroBatch, Row, Sequence, Source
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.specs.tasks import CLASSIFICATION, DeclaredTask
from loomtrain.tasks.cells import label_column
from loomtrain.tasks.labelled.class_objective import ClassCounts, ClassObjective
from loomtrain.tasks.labelled.class_reader import ClassReader, LabelledCache
from loomtrain.tasks.labelled.classes import LabelNames
from loomtrain.tasks.labelled.labels import LabelNumbering, LabelSpelling, LabelSummary
from loomtrain.tasks.labelled.pooling import Pooling
from loomtrain.tasks.labelled.texts import Cells, TextSummary, read_texts
from loomtrain.tasks.objective import ExampleKey, Loss
from loomtrain.tasks.reading.options import Options


@dataclass(frozen=True)
class ClassOptions(Options):
    label_column: str
    label_names: LabelNames
    merge_numeric_labels: bool | None


@dataclass(frozen=True)
class ClassSummary(TextSummary):
    labels: LabelSummary


class _ClassAnswers:
    """Reads one label from each row."""

    summary_class = ClassSummary

    def __init__(self, column: str, data: Data) -> None:
        self.options = ClassOptions(column, data.label_names, data.merge_numeric_labels)
        self.columns = (column,)
        self._numbering = LabelNumbering(column, LabelSpelling.of(data))

    def encode(self, row: Row) -> Cells:
        label = self._numbering.value(row)
        return {"label": [self._numbering.number(row, label)]}

    def summarize(self, empty_texts: int) -> ClassSummary:
        return ClassSummary(empty_texts, self._numbering.summary())


class ClassificationReader(ClassReader):
    refusal_to_prepare = None

    def needs(self) -> ModelNeeds:
        needs = super().needs()
        if isinstance(self.config.task, dict):  # or `predict` would doubt what its outputs mean
            return replace(needs, problem_type="single_label_classification")
        return needs

    def read_labelled(self, source: Source) -> LabelledCache:
        data = self.config.data
        column = label_column(source.first(), data.label_column)
        cache, summary = read_texts(self, source, _ClassAnswers(column, data))
        return LabelledCache(cache, summary.labels)


class Classification(ClassObjective, DeclaredTask):
    """The objective of `task=classification`. To change only its loss, subclass it."""

    reader_class = ClassificationReader
    # A user's subclass is described by these.
    head = CLASSIFICATION.head
    metrics = CLASSIFICATION.metrics

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        sequence = Pooling.of(self.architecture).sequence(row, label=row["label"][0])
        return [self.weighted(sequence)]

    def loss(self, outputs: Tensor, batch: MicroBatch) -> Loss:
        return self.cross_entropy(outputs, batch.labels)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        counts = ClassCounts.of(loss)
        return {
            "accuracy": float(counts.pooled().recall()),
            "f1": counts.weighted_f1(),
            "macro_f1": counts.macro_f1(),
        }
