"""A classifier's scores by class and its confusion matrix, for the console and for the report."""

from dataclasses import dataclass, field

from loomtrain.run.section import Section, Table
from loomtrain.utils import console

_LONGEST_NAME = 32  # on the console


@dataclass(frozen=True)
class ScoreTables:
    """A table is empty if the task has no such scores."""

    by_class: Table = field(default_factory=list)
    confusion: Table = field(default_factory=list)
    # Of each true class's examples, the share that was predicted as each class.
    confusion_shares: list[list[float]] = field(default_factory=list)

    def as_text(self) -> str:
        parts = []
        if self.by_class:
            parts.append(_for_console(self.by_class))
        if self.confusion:
            parts.append(f"Confusion table:\n{_for_console(self.confusion)}")
        return "\n\n".join(parts)

    def sections(self, step: int) -> list[Section]:
        sections = []
        if self.by_class:
            sections.append(Section(f"Scores by class at step {step:,}", self.by_class))
        if self.confusion:
            title = f"Confusion matrix at step {step:,}"
            sections.append(Section(title, self.confusion, self.confusion_shares))
        return sections


def score_tables(
    class_scores: dict[str, dict[str, float]] | None, confusion: dict[str, dict[str, float]] | None
) -> ScoreTables:
    """Tabulate the two fields of a `Summary` that have these names."""
    by_class = _by_class(class_scores or {})
    if not confusion:
        return ScoreTables(by_class)
    counts = [list(predicted.values()) for predicted in confusion.values()]
    return ScoreTables(by_class, _confusion(counts, list(confusion)), shares_by_row(counts))


def shares_by_row(counts: list[list[float]]) -> list[list[float]]:
    """Divide each row by its sum, so that a rare class's mistakes show beside a common one's."""
    shares = []
    for row in counts:
        total = max(sum(row), 1)
        shares.append([count / total for count in row])
    return shares


def _by_class(scores_by_class: dict[str, dict[str, float]]) -> Table:
    if not scores_by_class:
        return []
    rows = [["class", "precision", "recall", "F1", "examples"]]
    for name, scores in scores_by_class.items():
        shares = [f"{scores[key]:.3f}" for key in ("precision", "recall", "f1")]
        rows.append([name, *shares, f"{scores['examples']:,.0f}"])
    return rows


def _confusion(counts: list[list[float]], class_names: list[str]) -> Table:
    """Tabulate counts of the shape (true class, predicted class)."""
    rows = [["true \\ predicted", *class_names]]
    for name, predicted in zip(class_names, counts, strict=True):
        rows.append([name, *(f"{count:,.0f}" for count in predicted)])
    return rows


def _for_console(table: Table) -> str:
    rows = []
    for row in table:
        rows.append([_on_one_short_line(cell) for cell in row])
    return console.table(rows)


def _on_one_short_line(text: str) -> str:
    return console.printable(text).replace("\n", " ")[:_LONGEST_NAME]
