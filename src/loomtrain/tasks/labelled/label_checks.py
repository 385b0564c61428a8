"""Finding the labels that are slips in the data, and no classes."""

import json
import shlex
import unicodedata
from collections import Counter
from functools import cached_property

from loomtrain.data import Location
from loomtrain.data.sources.row import same_name
from loomtrain.tasks.cells import WORDS_FOR_MISSING, as_list, as_number
from loomtrain.tasks.labelled.classes import Classes
from loomtrain.tasks.labelled.labels import LabelSummary

# A class with one row is pointed out where half of the rows are in classes with this many.
_LARGE_CLASS = 20
_MOST_SHOWN = 3
_MOST_NAMED = 30  # classes in a suggested setting


class Census:
    """The labels of all sources together, held-out rows included."""

    def __init__(self, summaries: list[LabelSummary]) -> None:
        self.counts: Counter[str] = Counter()
        self._first_seen: dict[str, Location] = {}
        self._in_totals: set[str] = set()
        self._columns = {summary.column for summary in summaries}
        for summary in summaries:
            for label in summary.seen:
                self.counts[label.name] += label.count
                self._first_seen.setdefault(label.name, label.first_seen)
                if label.is_in_total:
                    self._in_totals.add(label.name)

    def mistakes(self, names: list[str], are_tags: bool) -> list[str]:
        """Return a sentence on each of these labels that is known to be no class of its own."""
        sentences = []
        for name in names:
            reason = self._why_no_class(name, are_tags)
            if reason:
                sentences.append(self._sentence(name, reason))
        return _first_few(sentences)

    def lone_labels(self, names: list[str]) -> list[str]:
        """Return a sentence on each of these labels that only one row has: it may be a slip."""
        in_large_classes = sum(count for count in self.counts.values() if count >= _LARGE_CLASS)
        if 2 * in_large_classes <= self.counts.total():
            return []
        lone = [name for name in names if self.counts[name] == 1]
        return _first_few([self._sentence(name, "is in no other row") for name in lone])

    def _why_no_class(self, name: str, are_tags: bool) -> str | None:
        if any(same_name(name, column) for column in self._columns):
            return "is the column's own name"
        is_punctuation_tag = are_tags and len(name) == 1
        if name.casefold() in WORDS_FOR_MISSING and not is_punctuation_tag:
            return "usually marks a missing value"
        if name in self._in_totals and self.counts[name] == 1:
            return "is in a row of totals"
        if name.startswith(("['", '["')) and as_list(name):  # an interval, as [0, 5), has no quotes
            return "is a list of classes, for task=multi_label"

        number = as_number(name)
        if number is None and self._are_mostly_numbers:
            return "is no number, unlike most others"
        if number is not None and not _is_whole_or_half(number):
            return "looks like a measurement, for task=regression"

        usual_spelling = self._usual_spellings[_meaning(name)]
        if name != usual_spelling:
            return f"differs only in spelling from {usual_spelling[:40]!r}"
        return None

    def _sentence(self, name: str, reason: str) -> str:
        return f"{self._first_seen[name]} has the label {name[:40]!r}, which {reason}."

    @cached_property
    def _are_mostly_numbers(self) -> bool:
        numbers = sum(count for name, count in self.counts.items() if as_number(name) is not None)
        return 2 * numbers > self.counts.total()

    @cached_property
    def _usual_spellings(self) -> dict[str | float, str]:
        """Return the most frequent label with each meaning."""
        spellings: dict[str | float, str] = {}
        for name, _ in self.counts.most_common():
            spellings.setdefault(_meaning(name), name)
        return spellings


def setting_that_names(classes: Classes) -> str:
    """Return the setting by which a user says that these classes are meant, as typed in a shell."""
    if len(classes) > _MOST_NAMED:
        return "data.label_names to all of them."
    quoted = [json.dumps(name, ensure_ascii=False) for name in classes]
    if not any(name.isdecimal() for name in classes):
        return shlex.quote(f"data.label_names=[{','.join(quoted)}]")
    # In a list, a whole number would stand for the name at that place.
    keys = [name if name.isdecimal() else f"class{index}" for index, name in enumerate(classes)]
    entries = [f"{key}:{name}" for key, name in zip(keys, quoted, strict=True)]
    return shlex.quote(f"data.label_names={{{','.join(entries)}}}")


def _is_whole_or_half(number: float) -> bool:
    """Tell whether a number could be a rating, which may have half stars."""
    return (2 * number) % 1 == 0


def _meaning(label: str) -> str | float:
    """Return a value that is the same for `Pos` and `pos.`, or for `2.5` and `2.50`."""
    plain = unicodedata.normalize("NFKC", label).strip().rstrip(".").casefold()
    number = as_number(plain)
    return plain if number is None else number


def _first_few(sentences: list[str]) -> list[str]:
    others = len(sentences) - _MOST_SHOWN
    if others <= 0:
        return sentences
    return [*sentences[:_MOST_SHOWN], f"There are {others:,} more such labels."]
