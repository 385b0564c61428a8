"""What a task provides."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from loomtrain.architecture import Architecture
from loomtrain.config import Config
from loomtrain.config.derive import head_size_of, seq_length_of
from loomtrain.data.batch import MicroBatch, Sequence
from loomtrain.data.source import Source
from loomtrain.data.store import Columns, Rows, Store
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError
from loomtrain.models.lora import Lora


class Task(ABC):
    classifies = False  # which head the model needs
    keeps_head = True  # whether a pretrained head means what this task needs
    narrow = True  # few positions have a label
    full_length = False  # every example has seq_length tokens
    sequences_in_example = 1  # of up to seq_length tokens
    sums = 2  # how many numbers `loss` returns
    training_sums = 2  # with all of them, `metrics` are logged at each step too

    def __init__(self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None) -> None:
        self.config, self.architecture, self.tokenizer = config, architecture, tokenizer
        self.seq_length = seq_length_of(config, architecture)
        self.notices: list[str] = []  # for the user, at start-up
        self.contents: dict[str, str] = {}  # by split, a digest of the tokens

    @abstractmethod
    def read(self, source: Source) -> Rows:
        """The source's examples, tokenized into the cache. The training data is read first."""

    @abstractmethod
    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        """One example with its targets. `key` names its random stream."""

    @abstractmethod
    def loss(self, outputs: Any, batch: MicroBatch) -> Tensor:
        """Sums over the micro-batch: the loss, the count that it will be divided by, then whatever `metrics` needs."""

    @abstractmethod
    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        """A validation's figures besides its loss."""

    def report(self, sums: np.ndarray) -> str | None:
        """What is worth showing once, after the last validation."""
        return None

    @property
    def packs(self) -> bool:
        """Whether the seq_length tokens of an example may be several sequences."""
        return False

    def most_targets(self, sequences: int) -> int:
        """How many labels so many sequences of full length can have."""
        return sequences if self.classifies else sequences * self.seq_length

    @property
    def lora(self) -> Lora | None:
        if not (peft := self.config.model_alignment_strategy.peft):
            return None
        usual = ("q_proj", "v_proj") if self.architecture.causal else ("query", "value")
        dropout = peft.lora_dropout if self.config.model.dropout is None else self.config.model.dropout
        return Lora(peft.lora_rank, peft.lora_alpha, dropout, peft.lora_bias, peft.target_modules or usual)

    def flops(self, tokens: int, examples: int) -> float:
        """The useful arithmetic of a training step: matrix products, with nothing for padding or recomputation."""
        model = self.architecture
        seen = tokens / examples / self.sequences_in_example / (2 if model.causal else 1)
        attention = 2 * model.heads * model.head_size * seen
        weights = model.layers * model.block_size + head_size_of(self.config, model)
        return tokens * (
            (4 if self.lora else 6) * weights + 6 * model.layers * attention
        )  # frozen ones have no gradient

    def needed_tokenizer(self, reason: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{reason}, and there is no tokenizer. Set data.tokenizer.type to a Hub name, a folder or a "
                "SentencePiece .model file, or data.tokenizer.vocab_size to train one."
            )
        return self.tokenizer

    def checked(self, store: Store, source: Source) -> Store:
        """Refuse ids that the model has no row for; some devices would read past the table in silence."""
        facts, model = store.facts, self.architecture
        largest = max(facts["largest_token"], facts.get("largest_labels", 0))
        if largest >= model.vocab_size:
            raise UserError(
                f"{source.location} has the token {largest}, but the model's vocabulary ends at "
                f"{model.vocab_size - 1}. Use the model's own tokenizer, or raise model.vocab_size for a new model."
            )
        if facts.get("largest_types", 0) >= max(model.token_types, 1) and not model.causal:
            raise UserError(
                f"{source.location} has the token type {facts['largest_types']}, but the model has "
                f"{model.token_types} types. Use the model's own tokenizer."
            )
        if facts["cut"]:
            self.notices.append(
                f"{facts['cut']:,} of the {facts.get('examples', len(store)):,} rows of {source.location} were "
                f"cut to {self.seq_length} tokens."
            )
        self.contents[source.split] = facts["digest"]
        return store
