"""The base of a user's own task, which only says what an example is and what its loss is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from numpy.typing import ArrayLike

from loomtrain.config import Config
from loomtrain.config.schema import Data
from loomtrain.data import MicroBatch, Sequence, Tokenizer
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.specs.tasks import DeclaredTask
from loomtrain.tasks.inputs.texts import encode_texts
from loomtrain.tasks.labelled.pooling import Pooling
from loomtrain.tasks.objective import Loss
from loomtrain.tasks.reading.reader import require_tokenizer


class WatchedSettings:
    """Stands in for `config.data` in a user's task, and notes which settings its code reads.

    The user is told of any other setting that they have set, since it has no effect.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        self.keys_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle looks for such names before `_data` is set
            raise AttributeError(name)
        value = getattr(self._data, name)
        self.keys_read.add(f"data.{name}")
        return value


@dataclass
class TaskContext:
    """What loomtrain hands to a user's task as `*args`, and what it learns back from it."""

    config: Config
    architecture: Architecture
    tokenizer: Tokenizer | None
    seq_length: int
    pooling: Pooling
    settings: WatchedSettings
    truncated_texts: int = 0
    has_run_loss: bool = False  # `preview` and `plan` read the data without trying it


class CustomTask(DeclaredTask, ABC):
    """Subclass this for a task of your own, and define `example` and `loss`.

    See docs/extending.md. loomtrain wraps it in a reader and an objective.
    """

    outputs: Iterable[str] = ()  # a name for each logit of a classification head
    # What those logits mean to `predict` and to pipelines, as `transformers` names it. By default
    # they choose one class, or, for a task with targets, are given as they are.
    problem_type: str | None = None
    target_size = 0  # how many numbers `Sequence.targets` has for each label
    sequences_in_example = 1
    # The shapes of `Loss.sums`. By default there is one number for each metric.
    sum_shapes: Mapping[str, tuple[int, ...]] | None = None

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self.config = replace(context.config, data=cast(Data, context.settings))
        self.architecture = context.architecture
        self.tokenizer = context.tokenizer
        self.seq_length = context.seq_length

    @abstractmethod
    def example(self, row: dict[str, Any]) -> Sequence | list[Sequence] | None:
        """Make an example from a row's values by column. Return None to skip the row."""

    @abstractmethod
    def loss(self, outputs: Any, batch: MicroBatch) -> Loss:
        """Return a micro-batch's loss, as sums. `Loss.of` makes them from a loss for each label."""

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        """Return the metrics from the totals. By default each is its sum, divided by the count."""
        return {
            name: total / loss.count for name, total in loss.sums.items() if name in self.metrics
        }

    def text(
        self,
        text: str,
        pair: str | None = None,
        *,
        label: int = 0,
        targets: ArrayLike | None = None,
    ) -> Sequence:
        """Tokenize and truncate a text, and put its answer where a classification head reads."""
        context = self._context
        tokenizer = require_tokenizer(self.tokenizer, "The task reads text")
        texts = [text, pair] if pair else [text]
        [(encoded, is_truncated)] = encode_texts(tokenizer, [texts], self.seq_length)
        context.settings.keys_read.add("data.split_special_tokens")  # the tokenizer obeys it
        if is_truncated:
            context.truncated_texts += 1

        if self.head is not Head.CLASSIFICATION or label != int(label) or not encoded.tokens:
            raise ValueError(
                "text() needs Head.CLASSIFICATION, a text with tokens, and a whole number as its "
                "label."
            )
        return context.pooling.sequence(encoded.columns(), label, targets)
