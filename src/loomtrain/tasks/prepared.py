"""What reading a run's data gives: its rows, and all that was learned from them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from loomtrain.data import Rows, Tokenizer
from loomtrain.data.lengths import ExampleLengths
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.specs.data_choices import DataChoices
from loomtrain.utils.notice import Notice


@dataclass(frozen=True)
class Lengths:
    """How many tokens a run's sequences may have, and how many they do have."""

    limit: int  # no more is read of an example
    block: int  # of running text, which may be cut anywhere
    is_given: bool  # whether the config sets the limit
    examples: ExampleLengths | None = None  # None if no data has told

    @property
    def fitted(self) -> int:
        """Return the length that shapes, micro-batches and memory are sized for.

        Where the config sets no length, the limit is all of the model's positions, which few
        examples come near.
        """
        if self.is_given:
            return self.limit
        if self.examples is None:
            return min(self.block, self.limit)
        return min(self.examples.rounded_up, self.limit)

    @property
    def is_assumed(self) -> bool:
        """Tell whether neither the config nor any data has said how long the examples are."""
        return not self.is_given and self.examples is None


@dataclass(frozen=True)
class LabelStats:
    """What an objective must know of the labels as a whole."""

    class_weights: np.ndarray | None = None  # (classes,)
    # Each window of a long validation row has a slot in a table: see labelled/entities.py.
    window_slots: int = 0
    target_center: np.ndarray | None = None  # (targets,), near their mean, in the data's units


@dataclass(frozen=True)
class PreparedData:
    """A run's data, tokenized. It is small enough to hand to each rank: it names cached files."""

    lengths: Lengths
    tokenizer: Tokenizer | None = None  # set up to tokenize as this data was
    packs: bool = False  # whether the tokens of an example may be several sequences
    full_length: bool = False  # whether every example has `lengths.fitted` tokens

    train: Rows | None = None
    validation: Rows | None = None
    named_validation: dict[str, Rows] = field(default_factory=dict)  # `validation` is these, joined

    needs: ModelNeeds = field(default_factory=ModelNeeds)
    stats: LabelStats = field(default_factory=LabelStats)
    choices: DataChoices = field(default_factory=DataChoices)
    # Of each source's tokens. Checkpoints store the names, which start with that of the split.
    digests: dict[str, str] = field(default_factory=dict)
    # Files with the keys of what is trained on: see reading/trained.py.
    trained_keys: tuple[Path, ...] = ()
    # The config's keys that had a say in reading this data. The user is told of the others.
    used_keys: frozenset[str] = frozenset()
    notices: tuple[Notice, ...] = ()

    @property
    def training_digests(self) -> dict[str, str]:
        """The digests that a resume compares."""
        return {name: value for name, value in self.digests.items() if name.startswith("train")}

    @property
    def validation_digests(self) -> dict[str, str]:
        """The digests that say whether two validations' scores can be compared."""
        of_training = self.training_digests
        return {name: value for name, value in self.digests.items() if name not in of_training}
