"""A run's first examples as text, with what is learned marked, and the spread of their lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from loomtrain.config import Config
from loomtrain.data import IGNORE, Columns, Rows, Sequence
from loomtrain.data.mixture import Mixture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.decoding import text_after
from loomtrain.tasks.objective import Objective
from loomtrain.tasks.reading.sources import sampler_of
from loomtrain.utils import console
from loomtrain.utils.arithmetic import ceil_div

_MEASURED_EXAMPLES = 2000
_BINS = 8
_LONGEST_BAR = 40
_LONGEST_SHOWN = 160  # tokens in a row that are all learned, or all not
_CONTEXT = 8  # tokens that bear on the text of the next


def preview(
    config: Config, objective: Objective, rows: Rows, count: int, full: bool
) -> Iterator[str]:
    """Yield the paragraphs that show the first `count` examples. `full` shortens no text."""
    yield (
        "The model learns what stands in ⟦brackets⟧. "
        "An arrow points to a target that is not the text itself."
    )
    sampler = sampler_of(config, rows)
    one_by_one = replace(sampler, batch_size=1)
    writer = _ExampleWriter(objective, full)
    for number in range(min(count, sampler.size)):
        [index] = one_by_one.rows(number)
        title = f"Example {number + 1}"
        if isinstance(rows, Mixture):
            title += f", from {rows.source_of(index).name}"
        row = rows[index]
        yield from writer.paragraphs(title, row, objective.sequences(row, (config.seed, 0, index)))

    # The sample is shuffled even if the run is not, since a file may be sorted by length.
    sample = replace(sampler, batch_size=_MEASURED_EXAMPLES, seed=config.seed).rows(0)
    lengths = []
    targets = 0
    for index in sample:
        for sequence in objective.sequences(rows[index], (config.seed, 0, index)):
            lengths.append(len(sequence.tokens))
            targets += _count_targets(sequence)
    which = "all" if len(sample) == sampler.size else "a sample of"
    spread = _describe_spread(np.array(lengths), targets)
    yield f"The sequences of {which} {len(sample):,} examples:\n{spread}"


def _count_targets(sequence: Sequence) -> int:
    return int((sequence.labels != IGNORE).sum())


@dataclass(frozen=True)
class _ExampleWriter:
    objective: Objective
    full: bool

    def paragraphs(self, title: str, row: Columns, sequences: list[Sequence]) -> Iterator[str]:
        for place, sequence in enumerate(sequences):
            role = self.objective.describe_sequence(place, len(sequences))
            heading = f"{title}, {role}" if role else title
            size = f"tokens: {len(sequence.tokens):,}, targets: {_count_targets(sequence):,}"
            if self.objective.task.head is Head.CLASSIFICATION:
                text = self._with_answer(row, sequence)
            else:
                text = self._with_marked_tokens(sequence)
            yield f"--- {heading} ({size})\n{text}"

    def _with_answer(self, row: Columns, sequence: Sequence) -> str:
        text = self._text(sequence.tokens, 0, len(sequence.tokens))
        return f"{text} ⟦→ {self.objective.describe_answer(row, sequence)}⟧"

    def _with_marked_tokens(self, sequence: Sequence) -> str:
        tokens = sequence.tokens
        targets = sequence.labels
        targets_are_tokens = self.objective.task.head is Head.LM
        if targets_are_tokens and self.objective.architecture.causal:
            targets = np.append(IGNORE, targets[:-1])  # a label stands one place before its token
        is_learned = targets != IGNORE
        has_arrow = is_learned & (targets != tokens) if targets_are_tokens else is_learned

        # A stretch is all learned or all not, and a token with an arrow is a stretch by itself.
        begins_stretch = (is_learned[1:] != is_learned[:-1]) | has_arrow[1:] | has_arrow[:-1]
        later_starts = np.flatnonzero(begins_stretch) + 1
        stretches = []
        for start, stop in pairwise([0, *later_starts, len(tokens)]):
            text = self._text(tokens, start, stop)
            if has_arrow[start]:
                text += f"→{self._target_name(targets[start])}"
            stretches.append(f"⟦{text}⟧" if is_learned[start] else text)
        return "".join(stretches)

    def _target_name(self, label: int) -> str:
        if self.objective.task.head is Head.LM:
            return self._decode([label]).strip()
        return self.objective.describe_label(label)

    def _text(self, tokens: np.ndarray, start: int, stop: int) -> str:
        if self.full or stop - start <= _LONGEST_SHOWN:
            return self._decode_in_context(tokens, start, stop)
        kept = _LONGEST_SHOWN // 3
        beginning = self._decode_in_context(tokens, start, start + kept)
        end = self._decode_in_context(tokens, stop - kept, stop)
        return f"{beginning} [… {stop - start - 2 * kept:,} tokens …] {end}"

    def _decode_in_context(self, tokens: np.ndarray, start: int, stop: int) -> str:
        tokenizer = self.objective.tokenizer
        own = tokens[start:stop].tolist()
        if tokenizer is None:
            return (" " if start else "") + self._decode(own)
        return text_after(tokenizer, tokens[max(0, start - _CONTEXT) : start].tolist(), own)

    def _decode(self, tokens: list[int]) -> str:
        tokenizer = self.objective.tokenizer
        if tokenizer is None:
            return " ".join(str(token) for token in tokens)
        return tokenizer.hf.decode(tokens, clean_up_tokenization_spaces=False)


def _describe_spread(lengths: np.ndarray, targets: int) -> str:
    percentiles = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf")
    shortest, median, high, longest = percentiles
    summary = (
        f"Lengths: shortest {shortest:,}, median {median:,}, 95th percentile {high:,}, "
        f"longest {longest:,}. {targets / lengths.sum():.1%} of the tokens have a target."
    )
    if shortest == longest:
        return summary
    return "\n".join([summary, *_histogram(lengths, shortest, longest)])


def _histogram(lengths: np.ndarray, shortest: int, longest: int) -> list[str]:
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width)
    rows = [["tokens", "sequences"]]
    bars = [""]
    for start, count in zip(range(shortest, longest + 1, width), counts, strict=True):
        last = min(start + width - 1, longest)
        rows.append([f"{start:,}-{last:,}", f"{count:,}"])
        bars.append("#" * ceil_div(_LONGEST_BAR * count, counts.max()))
    lines = console.table(rows).split("\n")
    return [f"{line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True)]
