"""Holding out `data.val_fraction` of the training data, so that nothing scored is trained on."""

from dataclasses import dataclass, replace

import numpy as np

from loomtrain.config import Config
from loomtrain.data import Rows, Source
from loomtrain.data.keys import Keyed, choose_held_out, is_held_out, with_members
from loomtrain.data.passages import Units, passages_for, units_of
from loomtrain.data.sampler import Shuffle
from loomtrain.data.sources.selection import Selection
from loomtrain.data.token_cache import Subset
from loomtrain.data.token_stream import TokenBlocks
from loomtrain.errors import UserError, short_list
from loomtrain.specs.held_out import HeldOut, Passages
from loomtrain.tasks.reading.overlap import excerpt_blocks, leaves_out
from loomtrain.tasks.reading.reader import Reader
from loomtrain.tasks.reading.row_keys import RowKeys
from loomtrain.tasks.reading.trained import History, TrainingSet
from loomtrain.utils.rng import derive_seed


@dataclass(frozen=True)
class Split:
    """A run's rows, before its sources are mixed."""

    train: list[Rows]  # one for each source
    validation: list[Rows]
    rule: HeldOut | None = None  # if the validation rows were taken from the training sources
    training: TrainingSet | None = None  # None where its rows cannot be known by their keys


def hold_out(reader: Reader, sources: list[Source], history: History) -> Split:
    """Read and divide each source. Mixing comes afterwards, so no held-out example is drawn."""
    config = reader.config
    kept_rule = config.kept.held_out if config.kept else None
    if kept_rule and kept_rule.by == "position":
        return _split_by_position(config, sources, reader.read(sources))
    return _ContentSplitter(reader, sources, kept_rule, history).split()


def _split_by_position(config: Config, sources: list[Source], parts: list[Rows]) -> Split:
    """Hold out a random sample of each source, or its last rows if they are not shuffled."""
    fraction = config.data.val_fraction
    train: list[Rows] = []
    validation: list[Rows] = []
    for source, rows in zip(sources, parts, strict=True):
        trained = len(rows) - max(1, round(len(rows) * fraction))
        if trained <= 0:
            raise UserError(
                f"data.val_fraction={fraction} holds out all {len(rows)} examples of "
                f"{source.location}. Lower it, or give more data."
            )
        order: Shuffle | range = range(len(rows))
        if config.data.shuffle:
            order = Shuffle(len(rows), derive_seed(config.seed, "held out"))
        train.append(Subset(rows, order, range(trained)))
        validation.append(Subset(rows, order, range(trained, len(rows))))
    return Split(train, validation, HeldOut("position"))


class _ContentSplitter:
    """Divides all sources by one rule, so that what two of them share is on one side in both.

    A table is divided before it is encoded, so the turns of a conversation and the windows of a
    long row stay together. Running text is divided after it is tokenized, and before it is cut
    into blocks.
    """

    def __init__(
        self, reader: Reader, sources: list[Source], kept_rule: HeldOut | None, history: History
    ) -> None:
        self.reader = reader
        self.history = history
        self.sources = sources
        self.kept_rule = kept_rule  # that of the checkpoint which the run goes on from
        self.fraction = reader.config.data.val_fraction
        self.keyed: dict[Source, Keyed] = {}

        self.tables = [source for source in sources if not reader.is_running_text(source)]
        if kept_rule:
            self.row_keys = RowKeys(reader, kept_rule.common_prompt)
        else:
            self.row_keys = RowKeys.for_training(reader, self.tables)
        for source in self.tables:
            self.keyed[source] = Keyed.of_rows(self.row_keys.of(source))

        self.texts = {
            source: self._read_blocks(source) for source in sources if source not in self.keyed
        }
        self.passages = kept_rule.passages if kept_rule else None
        self.units: dict[Source, Units] = {}
        for source, blocks in self.texts.items():
            if self.passages is None:
                self.passages = self._new_passages()
            units = units_of(blocks.cache, self.passages)
            self.units[source] = units
            blocks_in_unit = units.lengths / blocks.inner_length
            self.keyed[source] = Keyed(units.keys, blocks_in_unit, units.keys ^ units.lengths)

    def split(self) -> Split:
        rule = self.kept_rule or self._new_rule()
        if rule is None:
            return self._give_up(
                f"{self._locations()} has too few different inputs for "
                f"data.val_fraction={self.fraction} to hold out one that is not also trained on. "
                "Give more data, or set data.val_fraction=0."
            )
        rule = replace(rule, passages=self.passages, common_prompt=self.row_keys.common_prompt)
        rule = with_members(rule, list(self.keyed.values()))
        problem = self._problem_with(rule)
        if problem:
            return self._give_up(problem)

        train, validation = self._read_tables(rule)
        for source, blocks in self.texts.items():
            units = self.units[source]
            held_out = is_held_out(self.keyed[source], rule)
            train[source] = excerpt_blocks(self.reader, source, blocks, units.spans(~held_out))
            if self._count_examples(source, held_out):
                as_validation = replace(source, split="validation")
                spans = units.spans(held_out)
                validation[source] = excerpt_blocks(self.reader, as_validation, blocks, spans)
        return Split(
            train=[train[source] for source in self.sources],
            validation=[validation[source] for source in self.sources if source in validation],
            rule=rule,
            training=TrainingSet(
                tables={source: ~is_held_out(self.keyed[source], rule) for source in self.tables},
                texts=list(self.texts.values()),
                row_keys=self.row_keys,
            ),
        )

    def _give_up(self, problem: str) -> Split:
        """Divide a new run's running text by position instead. Refuse any other data."""
        if self.kept_rule or self.tables:
            self.reader.read(self.sources)  # reports the real cause, such as a missing column
            raise UserError(problem)
        self.reader.findings.tell(
            "held-out-by-position",
            "The text is too short or too repetitive to have passages that can be held out, so "
            "data.val_fraction takes blocks of it by their position.",
        )
        return _split_by_position(self.reader.config, self.sources, list(self.texts.values()))

    def _read_blocks(self, source: Source) -> TokenBlocks:
        [blocks] = self.reader.read([source])
        assert isinstance(blocks, TokenBlocks)
        return blocks

    def _new_passages(self) -> Passages:
        tokens = sum(blocks.cache.stats.tokens for blocks in self.texts.values())
        block_length = max(blocks.inner_length for blocks in self.texts.values())
        held_out_tokens = max(block_length, round(tokens * self.fraction))
        return passages_for(held_out_tokens, tokens, block_length)

    def _new_rule(self) -> HeldOut | None:
        keyed_sources = list(self.keyed.values())
        examples = sum(keyed.examples.sum() for keyed in keyed_sources)
        if not examples:
            return None
        # Each text drops its last partial block, so only a block for each is sure to leave one.
        wanted = max(1, len(self.texts), round(examples * self.fraction))

        protected_keys: list[int] = []
        while True:
            rule = choose_held_out(keyed_sources, wanted, protected_keys)
            if rule is None:
                return None
            emptied = self._emptied_source(rule)
            if emptied is None:
                return rule
            # A source of very few examples stays in the training data.
            keyed = self.keyed[emptied]
            protected_keys += np.unique(keyed.keys[is_held_out(keyed, rule)]).tolist()

    def _emptied_source(self, rule: HeldOut) -> Source | None:
        """Return a source that the rule leaves without a training example."""
        for source, keyed in self.keyed.items():
            if len(keyed.keys) and not self._count_examples(source, ~is_held_out(keyed, rule)):
                return source
        return None

    def _problem_with(self, rule: HeldOut) -> str | None:
        """Say why the rule leaves a source with no training example, or the run no validation."""
        emptied = self._emptied_source(rule)
        if emptied:
            return (
                f"This run holds out all of {emptied.location}. "
                "Give more data, or set data.val_fraction=0."
            )
        for source, keyed in self.keyed.items():
            if self._count_examples(source, is_held_out(keyed, rule)):
                return None
        return (
            f"{self._locations()} has none of the examples that this run holds out. "
            "Put them back, or name other validation data with data.val_dir."
        )

    def _locations(self) -> str:
        return short_list(source.location for source in self.sources)

    def _count_examples(self, source: Source, chosen: np.ndarray) -> int:
        """Count the chosen rows of a table, or the whole blocks in the chosen units of a text."""
        if source not in self.texts:
            return int(chosen.sum())
        tokens = int(self.units[source].lengths[chosen].sum())
        return tokens // self.texts[source].inner_length

    def _rows_to_score(self, rule: HeldOut) -> dict[Source, np.ndarray]:
        """Return each table's held-out rows, but for those that the weights have learned before."""
        held_out = {source: is_held_out(self.keyed[source], rule) for source in self.tables}
        unseen = {}
        for source, rows in held_out.items():
            is_trained = self.history.has_rows_of(self.reader, source)
            unseen[source] = rows if is_trained is None else rows & ~is_trained

        held_out_count = sum(rows.sum() for rows in held_out.values())
        unseen_count = sum(rows.sum() for rows in unseen.values())
        if unseen_count == held_out_count:
            return held_out
        overlap = (
            f"{held_out_count - unseen_count:,} of the {held_out_count:,} held-out rows of "
            f"{self._locations()} are rows that the model was trained on"
        )
        self.reader.findings.used_keys.add("data.score_trained_rows")
        return unseen if leaves_out(self.reader, overlap, unseen_count > 0) else held_out

    def _read_tables(self, rule: HeldOut) -> tuple[dict[Source, Rows], dict[Source, Rows]]:
        """Return each table's training rows and its held-out rows.

        They are read together, so that a task's classes come from both.
        """
        trained_selections = []
        held_out_selections = []
        scored_rows = self._rows_to_score(rule)
        for source in self.tables:
            held_out = is_held_out(self.keyed[source], rule)
            trained = Selection(
                source.location,
                number=source.number,
                whole=source,
                join_lines=self.reader.join_lines,
                chosen=~held_out,
            )
            trained_selections.append(trained)
            scored = scored_rows[source]
            if scored.any():
                location = f"{source.location} (held out)"
                held_out_selections.append(
                    replace(trained, location=location, split="validation", chosen=scored)
                )

        selections = [*trained_selections, *held_out_selections]
        parts = self.reader.read([*selections]) if selections else []
        train: dict[Source, Rows] = {}
        validation: dict[Source, Rows] = {}
        for selection, rows in zip(selections, parts, strict=True):
            side = train if selection.split == "train" else validation
            side[selection.whole] = rows
        return train, validation
