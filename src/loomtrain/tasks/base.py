"""What a task declares and provides. config/registry.py lists the tasks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from loomtrain.config import Config
from loomtrain.config.derive import seq_length_of
from loomtrain.data import Columns, MicroBatch, Rows, Sequence, Source, Tokenizer
from loomtrain.data.token_cache import TRUNCATED, TokenCache
from loomtrain.errors import UserError, short_list
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.utils.lazy import torch


@dataclass(frozen=True)
class Metric:
    title: str  # on the console
    mode: Literal["min", "max"]  # which direction is better


@dataclass(frozen=True)
class Loss:
    """Sums, not means, so that micro-batches and ranks add up: tensors for a micro-batch, numpy for a total."""

    total: Any
    count: Any  # what `total` is divided by
    sums: dict[str, Any] = field(default_factory=dict)  # what the metrics are computed from


class Task(ABC):
    head: ClassVar[Head] = Head.LM
    causal: ClassVar[bool | None] = None  # whether it needs a causal model; None if either kind suits it
    metrics: ClassVar[dict[str, Metric]] = {"loss": Metric("loss", "min")}  # that are shown and can be monitored
    metrics_in_training: ClassVar[bool] = False  # whether training steps log them too
    pipeline: ClassVar[str | None] = None  # the one of `transformers` that runs the exported model
    sequences_in_example: ClassVar[int] = 1  # of up to seq_length tokens each
    sum_shapes: dict[str, tuple[int, ...]]  # of `Loss.sums`
    target_size = 0  # the length of a row of `Sequence.targets`

    keeps_head = True  # whether a pretrained head means what this task needs
    sparse_labels = True  # few positions have a label
    full_length = False  # every example has seq_length tokens

    def __init__(self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None) -> None:
        self.config, self.architecture, self.tokenizer = config, architecture, tokenizer
        self.seq_length = seq_length_of(config, architecture)
        self.notices: list[str] = []  # for the user, at start-up
        self.digests: dict[str, str] = {}  # of each split's tokens; a resume compares all that start with "train"
        self.used_keys: set[str] = set()  # of the config, in reading this data; the user is told of the others
        self.corrections: list[str] = []  # how this version reads this data differently than version 0.1 did

    @abstractmethod
    def read(self, source: Source) -> Rows:
        """The source's examples, tokenized into the cache. The training data is read first."""

    def read_together(self, sources: list[Source]) -> list[Rows]:
        """The sources of one split, where what is learned from the data must come from all of them."""
        return [self.read(source) for source in sources]

    @abstractmethod
    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        """One example with its targets. `key` seeds any random choice."""

    @abstractmethod
    def loss(self, outputs: Any, batch: MicroBatch) -> Loss: ...

    @abstractmethod
    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        """Besides the mean loss."""

    def class_scores(self, loss: Loss) -> dict[str, dict[str, float]]:
        """For each class its `precision`, `recall`, `f1` and number of `examples`."""
        return {}

    def confusion(self, loss: Loss) -> np.ndarray | None:
        """Counts by true and by predicted class, in the order of the architecture's labels."""
        return None

    def report(self, loss: Loss) -> str | None:
        """Text to show once, after the last validation."""
        return None

    def infer_shapes(self, sources: dict[str, Source], read: Callable[[Source], Any]) -> None:
        """For `plan` and `compile`: `read` only what decides the shapes. `sources` has the splits that are local."""
        return

    @classmethod
    def label_share(cls, config: Config) -> float:
        """The share of tokens that reach the LM head."""
        return float(cls.head is Head.LM)

    @property
    def packs(self) -> bool:
        """Whether the seq_length tokens of an example may be several sequences."""
        return False

    def most_targets(self, sequences: int) -> int:
        """How many labels that many sequences of full length can have."""
        return sequences * self.seq_length

    def flatten(self, loss: Loss) -> torch.Tensor:
        """As one vector, to be summed over micro-batches and ranks."""
        values = loss.total, loss.count, *(loss.sums[name] for name in self.sum_shapes)
        return torch.cat([each.detach().float().reshape(-1) for each in values])

    def unflatten(self, values: Any) -> Loss:
        total, count, *rest = np.asarray(values)
        parts = np.split(rest, np.cumsum([math.prod(shape) for shape in self.sum_shapes.values()]))
        sums = {name: part.reshape(shape) for (name, shape), part in zip(self.sum_shapes.items(), parts, strict=False)}
        return Loss(total, count, sums)

    @property
    def flat_size(self) -> int:
        return 2 + sum(map(math.prod, self.sum_shapes.values()))

    def flops(self, tokens: int, examples: int) -> float:
        """The matrix products of a training step, not counting padding or activation checkpointing."""
        model = self.architecture
        seen = tokens / examples / self.sequences_in_example / (2 if model.causal else 1)
        attention = 2 * model.heads * model.head_size * seen
        weights = model.layers * model.block_parameters + self.label_share(self.config) * model.embedding_parameters
        per_weight = 4 if self.config.model_alignment_strategy.peft else 6  # a frozen weight has no gradient
        return tokens * (per_weight * weights + 6 * model.layers * attention)

    def require_tokenizer(self, reason: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{reason}, and there is no tokenizer. Set data.tokenizer.type to a Hub name, a folder or a "
                "SentencePiece .model file, or data.tokenizer.vocab_size to train one."
            )
        return self.tokenizer

    def checked(self, cache: TokenCache, source: Source) -> TokenCache:
        """Refuse ids that the model has no row for; some devices would read past the table in silence."""
        metadata, model = cache.metadata, self.architecture
        largest = max(metadata["largest_token"], metadata.get("largest_labels", 0))
        if largest >= model.vocab_size:
            raise UserError(
                f"{source.location} has the token {largest}, but the model's vocabulary ends at "
                f"{model.vocab_size - 1}. Use the model's own tokenizer, or raise model.vocab_size for a new model."
            )
        if 0 < model.token_types <= metadata.get("largest_types", 0):
            raise UserError(
                f"{source.location} has the token type {metadata['largest_types']}, but the model has "
                f"{model.token_types} types. Use the model's own tokenizer."
            )
        if metadata[TRUNCATED]:
            self.notices.append(
                f"{metadata[TRUNCATED]:,} of the {metadata.get('examples', len(cache)):,} rows of {source.location} "
                f"were truncated to {self.seq_length} tokens."
            )
        for warning, (where, count) in metadata["warnings"].items():
            self.notices.append(f"{where}{f' (and {count - 1:,} more)' * (count > 1)} {warning}")
        if spelled := metadata.get("control_tokens"):
            self.notices.append(self._control_tokens_notice(source, spelled))
        self.used_keys |= source.used_keys()
        self.notices += [notice for notice in source.notices() if notice not in self.notices]
        self.digests[source.split] = metadata["digest"]
        if "rows_digest" in metadata:
            self.digests[f"{source.split}_rows"] = metadata["rows_digest"]
        elif self.tokenizer and source.split == "train":
            self.corrections += self.tokenizer.metadata["corrections"]
        if source.split == "train":
            self.corrections += source.corrections() + metadata["corrections"]
        return cache

    def _control_tokens_notice(self, source: Source, spelled: dict[str, int]) -> str:
        counts = short_list(f"{count:,} of {name}" for name, count in spelled.items())
        fix = "To read them as text, set data.split_special_tokens=true."
        if self.config.data.split_special_tokens:
            fix = "This tokenizer cannot read them as text: if they are not meant, remove them."
        return f"The texts of {source.location} spell out control tokens, which the model gets as such: {counts}. {fix}"

    def name_unread_columns(self, source: Source, *read: str | None) -> None:
        first = source.first()
        known = {first.column(name) for name in read if name}
        unread = [name[:40] for name, value in first.values.items() if name not in known and value is not None]
        if any(unread) and not first.is_line and source.split == "train":
            self.notices.append(f"These columns of {source.location} are not read: {short_list(filter(None, unread))}.")
