"""Labels that are written in several ways: 2 and 2.0, or one word in two forms of Unicode.

Which of them are one class can be told only from all labels together.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from loomtrain.data import Source
from loomtrain.errors import UserError, short_list
from loomtrain.tasks.cells import composed, without_zeros
from loomtrain.tasks.labelled.classes import Classes
from loomtrain.tasks.labelled.labels import LabelSummary, SeenLabel
from loomtrain.tasks.reading.findings import Findings


def zeros_tell_classes_apart(
    sources: list[Source], summaries: list[LabelSummary], model_classes: Classes, findings: Findings
) -> bool:
    """Tell whether labels such as 250 and 250.0 are different classes, where no setting says.

    They are if one source has both as strings. In a table they may as well be one number.
    """
    are_apart = False
    for labels in _alike_numbers(sources, summaries):
        names = [label.name for label in labels]
        are_apart = True
        if set(names) <= set(model_classes):
            continue
        if not all(label.is_string for label in labels):
            first, second, *_ = labels
            raise UserError(
                f"{second.first_seen} has the label {second.name[:40]!r}, and {first.first_seen} "
                f"has {first.name[:40]!r}. If they are one class, set "
                "data.merge_numeric_labels=true. If they are two, set it to false."
            )
        findings.tell(
            "numbers-kept-apart",
            f"The labels {short_list(names)} are different classes. "
            "To make them one, set data.merge_numeric_labels=true.",
        )
    return are_apart


def _alike_numbers(
    sources: list[Source], summaries: list[LabelSummary]
) -> Iterator[list[SeenLabel]]:
    """Yield each group of labels by which one source spells the same whole number."""
    groups: dict[tuple[Source, str], dict[str, SeenLabel]] = defaultdict(dict)
    for source, summary in zip(sources, summaries, strict=True):
        for label in summary.seen:
            if label.name not in summary.declared:
                groups[source.unselected, without_zeros(label.name)].setdefault(label.name, label)
    for by_name in groups.values():
        if len(by_name) > 1:
            yield list(by_name.values())


def with_one_spelling(
    summaries: list[LabelSummary], keeps_zeros: bool, keeps_forms: bool
) -> list[LabelSummary]:
    """Return the summaries with one name for all labels that are the same class.

    Of several forms of Unicode, that is the one which came first.
    """
    first_forms: dict[str, str] = {}

    def respelled(label: SeenLabel) -> SeenLabel:
        name = label.name if keeps_zeros else without_zeros(label.name)
        if not keeps_forms:
            name = first_forms.setdefault(composed(name), name)
        return replace(label, name=name)

    return [
        summary if summary.declared else replace(summary, seen=list(map(respelled, summary.seen)))
        for summary in summaries
    ]
