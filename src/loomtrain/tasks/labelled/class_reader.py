"""Reading for the tasks with classes: choosing the classes, and weighing them."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from loomtrain.config import Config
from loomtrain.data import Rows, Source, Tokenizer
from loomtrain.data.token_cache import TokenCache
from loomtrain.errors import UserError, short_list
from loomtrain.resolve.architecture import ModelNeeds
from loomtrain.resolve.sources import train_sources_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.cells import without_zeros
from loomtrain.tasks.labelled.class_weights import check_weights, weights_by_name
from loomtrain.tasks.labelled.classes import (
    MOST_LISTED,
    Classes,
    choose_classes,
    class_id,
    fits_unnamed_head,
    is_unnamed,
    names_by_number,
    numbered,
)
from loomtrain.tasks.labelled.label_checks import Census, setting_that_names
from loomtrain.tasks.labelled.labels import LabelledRows, LabelSummary
from loomtrain.tasks.labelled.reader import LabelledReader
from loomtrain.tasks.labelled.spellings import with_one_spelling, zeros_tell_classes_apart
from loomtrain.tasks.prepared import LabelStats, PreparedData
from loomtrain.utils.files import digest


class LabelledCache(NamedTuple):
    cache: TokenCache  # its column `label` has the places of `labels.seen`
    labels: LabelSummary


@dataclass(frozen=True)
class ClassChoice:
    classes: Classes
    # Whether the classes have an order of their own, so that a file may name one by its number.
    by_number: bool = False
    keeps_head: bool = False  # whether a pretrained head's outputs are these classes


class ClassReader(LabelledReader):
    """Chooses the classes from the sources that it reads first, and holds all others to them."""

    problem_type: str | None = None  # for the exported config.json

    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(config, architecture, tokenizer)
        self.choice: ClassChoice | None = None
        self._weights: np.ndarray | None = None

    @abstractmethod
    def read_labelled(self, source: Source) -> LabelledCache:
        """Read a source, with its labels under numbers of its own."""

    def balanced_weights(self, rates: np.ndarray) -> np.ndarray:
        """Return weights that make all classes count the same, given each one's rate."""
        return rates.mean() / rates

    def tell_of_classes(self, classes: Classes) -> None:
        self.findings.tell(
            "classes", f"{len(classes)} classes: {short_list(classes, MOST_LISTED)}."
        )

    def read(self, sources: list[Source]) -> list[Rows]:
        caches = [self.read_labelled(source) for source in sources]
        is_first_split = self.choice is None
        choice = self.choice or self._choose(sources, [cache.labels for cache in caches])
        self.choice = choice

        parts = []
        for source, (cache, labels) in zip(sources, caches, strict=True):
            rows = LabelledRows.of(cache, labels, choice.classes, choice.by_number)
            # The cache's own digest has the labels only as numbered in the order that they came.
            names = [choice.classes[index] for index in rows.class_ids]
            self.findings.digests[f"{source.name}_labels"] = digest(names)
            parts.append(rows)

        if is_first_split and self.config.data.class_weights:
            rates = self._class_rates(sources, caches, parts, len(choice.classes))
            self._weights = self._class_weights(choice, rates)
        return [*parts]

    def needs(self) -> ModelNeeds:
        needs = super().needs()
        if self.choice is None:
            return needs
        return replace(
            needs,
            labels=self.choice.classes,
            problem_type=self.problem_type,
            keeps_head=self.choice.keeps_head,
        )

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        data = super().finish(train, validation)
        return replace(data, stats=LabelStats(class_weights=self._weights))

    def sources_for_shapes(self, sources: list[Source]) -> list[Source]:
        if self._stated_class_count():
            return []
        return [source for source in sources if source.split == "train"]

    def assume_shapes(self, unread: list[Source]) -> None:
        if self.choice:
            return
        count = self._stated_class_count()
        if not count:
            raise UserError(
                "The number of classes is not known without the data. Set model.num_labels."
            )
        self.choice = ClassChoice(numbered(count))

    def _stated_class_count(self) -> int:
        names = self.config.data.label_names or self.architecture.labels
        return self.config.model.num_labels or len(names)

    # Choosing the classes

    def _choose(self, sources: list[Source], summaries: list[LabelSummary]) -> ClassChoice:
        census, kept_apart = self._count_labels(sources, summaries)
        seen = list(census.counts)
        declared = list(dict.fromkeys(name for part in summaries for name in part.declared))
        named = list(names_by_number(self.config.data.label_names).values())
        model_classes = self.architecture.labels
        # `transformers` leaves the names of two unnamed classes out of config.json.
        head_classes = model_classes or numbered(2)

        # Names in an order of their own are those of a head that has none, unless they are its
        # numbers.
        are_its_numbers = bool(model_classes) and set(declared) <= set(numbered(len(head_classes)))
        ordered = named or ([] if are_its_numbers else declared)
        names_the_head = fits_unnamed_head(ordered, head_classes)
        only_scores = sources[0].split != "train"  # since no training data came first
        if names_the_head:
            classes = tuple(ordered)
        elif only_scores and (model_classes or self._has_trained_head()):
            classes = head_classes
            _require_names(classes, census)
        else:
            count = self.config.model.num_labels
            in_any_case = self.config.data.head_ignores_case
            classes = choose_classes(
                named or seen, named or declared, model_classes, count, in_any_case
            )
            if model_classes:
                self.findings.used_keys.add("data.head_ignores_case")

        self._check_class_count(classes, sources)
        self._check_labels(classes, census, meant={*model_classes, *named, *declared, *kept_apart})
        self.tell_of_classes(classes)
        if classes == model_classes:
            self._tell_of_numbers_for_names(seen)
        return ClassChoice(
            classes,
            by_number=classes == model_classes or bool(declared),
            keeps_head=names_the_head or classes == head_classes,
        )

    def _has_trained_head(self) -> bool:
        """Tell whether the pretrained model was saved with this task's kind of head."""
        if not self.config.model.pretrained or self.config.exp_manager.resume_from_checkpoint:
            return False
        saved_as = self.architecture.hf.get("architectures") or ()
        return self.architecture.family.class_name(self.head) in saved_as

    def _count_labels(
        self, sources: list[Source], summaries: list[LabelSummary]
    ) -> tuple[Census, set[str]]:
        """Return the labels' census, and those of them that only their zeros keep apart."""
        config = self.config
        if config.data.label_names:  # which have settled each label's name
            return Census(summaries), set()
        keeps_zeros = config.data.merge_numeric_labels is False
        if config.data.merge_numeric_labels is None:
            model_classes = self.architecture.labels
            keeps_zeros = zeros_tell_classes_apart(sources, summaries, model_classes, self.findings)
        # A run that goes on may have classes which differ only in their form of Unicode.
        census = Census(with_one_spelling(summaries, keeps_zeros, config.tolerates_data_mistakes))
        with_zeros = {name for name in census.counts if name != without_zeros(name)}
        return census, with_zeros | {without_zeros(name) for name in with_zeros}

    def _check_class_count(self, classes: Classes, sources: list[Source]) -> None:
        count = self.config.model.num_labels
        if len(classes) >= 2 and count in (None, len(classes)):
            return
        locations = short_list(source.location for source in sources)
        wanted = f"model.num_labels={count}" if count else "classification needs two or more"
        raise UserError(
            f"{locations} has {len(classes)} different labels ({short_list(classes)}), but "
            f"{wanted}. Check data.label_column."
        )

    def _check_labels(self, classes: Classes, census: Census, meant: set[str]) -> None:
        """Stop before a slip in the data becomes a class. What was `meant` is never doubted."""
        doubted = [name for name in classes if name in census.counts and name not in meant]
        mistakes = census.mistakes(doubted, are_tags=self.head is Head.TOKEN_CLASSIFICATION)
        # A run that goes on from a checkpoint has its classes already.
        if mistakes and not self.config.tolerates_data_mistakes:
            fix = (
                "Correct or remove those rows. If these are the classes that you mean, set "
                f"{setting_that_names(classes)}"
            )
            raise UserError("\n".join([*mistakes, fix]))
        for sentence in mistakes:
            self.findings.tell("mistaken-label", sentence)
        for sentence in census.lone_labels(doubted):
            self.findings.tell("lone-label", sentence)

    def _tell_of_numbers_for_names(self, seen: list[str]) -> None:
        """Tell the user if numbers in the data are taken as places among the model's names."""
        names = self.architecture.labels
        places = set(numbered(len(names))) - set(names)
        if not is_unnamed(names) and set(seen) <= places:
            self.findings.tell(
                "labels-are-numbers",
                "The labels are numbers, read in that order. "
                "If theirs differs, set data.label_names.",
            )

    # Weighing the classes

    def _class_rates(
        self,
        sources: list[Source],
        caches: list[LabelledCache],
        parts: list[LabelledRows],
        classes: int,
    ) -> np.ndarray:
        """Return how often each class occurs in an example, as the sources are mixed.

        A source's held-out rows count too.
        """
        counts: dict[Source, np.ndarray] = {}
        examples: Counter[Source] = Counter()
        for source, cache, rows in zip(sources, caches, parts, strict=True):
            whole = source.unselected
            counts.setdefault(whole, np.zeros(classes))
            counts[whole] += np.bincount(rows.class_ids, cache.labels.counts, classes)
            examples[whole] += len(rows)

        rates = [counts[source] / examples[source] for source in counts]
        shares = None
        if sources[0].split == "train":
            shares = [source.share for source in train_sources_of(self.config)]
        return np.average(rates, axis=0, weights=shares)

    def _class_weights(self, choice: ClassChoice, rates: np.ndarray) -> np.ndarray:
        setting = self.config.data.class_weights
        classes = choice.classes
        if setting == "balanced":
            weights = np.ones(len(classes))
            occurs = rates > 0
            weights[occurs] = self.balanced_weights(rates[occurs])
        elif isinstance(setting, dict):
            label_names = self.config.data.label_names
            weights = weights_by_name(setting, classes, choice.by_number, label_names)
        else:
            weights = np.array(setting)
        check_weights(weights, classes)

        shown = [f"{name} {weight:.3g}" for name, weight in zip(classes, weights, strict=True)]
        self.findings.tell("class-weights", f"Class weights: {short_list(shown, MOST_LISTED)}.")
        self.findings.used_keys.add("data.class_weights")
        return np.array(weights, np.float32)


def _require_names(head_classes: Classes, census: Census) -> None:
    """Refuse to score a head without names on labels that do not say which output they are."""
    if len(head_classes) == 1:
        raise UserError("The model gives one score for a text, and no class. Set task=regression.")
    unknown = [label for label in census.counts if class_id(label, head_classes) is None]
    if unknown and is_unnamed(head_classes):
        raise UserError(
            f"The model's {len(head_classes)} classes have no names, so it is not known which is "
            f"{unknown[0][:40]!r}. List the labels in the model's order in data.label_names."
        )
