"""Finding the examples with the highest loss, while a validation runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from loomtrain.collectives.group import Group
from loomtrain.data import IGNORE, Sequence
from loomtrain.engine.spec import RunSpec
from loomtrain.engine.stats import LabelScores

_MOST_EXAMPLES = 10


@dataclass(frozen=True)
class ScoredExample:
    """One example of a validation. Checkpoints store these, so it holds none of the data's text."""

    loss: float  # the mean over its labels
    row: int  # among the validation rows
    place: int  # within that row, since a pack has several
    prediction: str | None

    def sequences(self, spec: RunSpec) -> list[Sequence]:
        """Make its sequences again, as the validation made them."""
        assert spec.data.validation is not None
        row = spec.data.validation[self.row]
        sequences = spec.objective.sequences(row, ("validation", self.row))
        return [
            sequence
            for number, sequence in enumerate(sequences)
            if _example_of(spec, number) == self.place
        ]


class WorstExamples:
    """Keeps the worst of the examples that one rank has scored."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.examples: list[ScoredExample] = []

    def add(self, scores: LabelScores) -> None:
        """Take in a micro-batch."""
        batch = scores.batch
        if not batch.rows:  # it is all padding
            return
        is_real = batch.labels.cpu().numpy() != IGNORE
        sequence_ids = batch.sequence_ids.cpu().numpy()[is_real]
        losses = scores.losses.cpu().float().numpy()[is_real]
        logits = None if scores.logits is None else scores.logits.cpu().float().numpy()[is_real]

        # Each example is a row and a place in it.
        examples, example_of_sequence = np.unique(
            self._examples_of(batch.rows), axis=0, return_inverse=True
        )
        example_of_label = example_of_sequence[sequence_ids]
        found = []
        for number in np.unique(example_of_label):
            is_own = example_of_label == number
            row, place = examples[number].tolist()
            prediction = None
            if logits is not None:
                prediction = self.spec.objective.describe_prediction(logits[is_own])
            found.append(ScoredExample(float(losses[is_own].mean()), row, place, prediction))
        self.examples = _worst_of([*self.examples, *found])

    def of_all_ranks(self, group: Group) -> list[ScoredExample]:
        """Return the worst of all, on every rank. All ranks call this."""
        by_rank = group.gather_object(self.examples)

        def merge() -> list[ScoredExample]:
            return _worst_of(example for examples in by_rank for example in examples)

        return group.on_first_rank(merge)

    def _examples_of(self, rows: tuple[int, ...]) -> list[tuple[int, int]]:
        """Return each sequence's row, and the place of its example in that row."""
        examples = []
        first_sequence: dict[int, int] = {}
        for number, row in enumerate(rows):
            number_in_row = number - first_sequence.setdefault(row, number)
            examples.append((row, _example_of(self.spec, number_in_row)))
        return examples


def _example_of(spec: RunSpec, number_in_row: int) -> int:
    """Return which of a row's examples one of its sequences belongs to."""
    # A block of running text is one example. Its scraps of a few tokens would fill the list.
    if spec.full_length:
        return 0
    return number_in_row // spec.sequences_in_example


def _worst_of(examples: Iterable[ScoredExample]) -> list[ScoredExample]:
    def order(example: ScoredExample) -> tuple[float, int, int]:
        loss = math.inf if math.isnan(example.loss) else example.loss
        return -loss, example.row, example.place

    return sorted(examples, key=order)[:_MOST_EXAMPLES]
