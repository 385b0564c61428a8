"""A tag for each word, read at the word's first token and scored by entity."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from loomtrain.config import Config
from loomtrain.config.schema import Data
from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Sequence, Source, Tokenizer
from loomtrain.data.sources.conll import sentences
from loomtrain.data.token_cache import TRUNCATED, TokenCache
from loomtrain.data.tokenization import TOKEN_COLUMNS, count_control_tokens, encoded, tokenized, warn
from loomtrain.errors import UserError, short_list
from loomtrain.families.architecture import Architecture
from loomtrain.families.family import Head
from loomtrain.tasks.base import Loss, Metric
from loomtrain.tasks.class_base import COUNTS, ClassTask, averages
from loomtrain.tasks.labels import Classes, LabelReader, as_list, as_number, is_unnamed, label_column
from loomtrain.tasks.padding import for_pipelines
from loomtrain.tasks.text_base import CHARACTERS_A_TOKEN
from loomtrain.utils.lazy import torch
from loomtrain.utils.transfer import to_device

__all__ = ["TokenClassification", "first_tokens", "sentences", "words_of"]

_TAG_COLUMNS = "ner_tags", "tags"
_SCHEMES = r"(?P<mark>[BIESLUM])(?:[-_](?P<kind>.+))?", r"(?P<kind>.+)[-_](?P<mark>[BIESLUM])"
_COMMAS = re.compile(r"[\w-]+(, ?[\w-]+)+")  # in other tags, a comma may be a part of speech
_OUTSIDE = -1
_ROWS_TO_JUDGE = 5  # with as many rows of one word each, a row is probably no sentence


class TokenClassification(ClassTask):
    head = Head.TOKEN_CLASSIFICATION
    pipeline = "token-classification"
    metrics: ClassVar = {
        "precision": Metric("precision", "max"),
        "recall": Metric("recall", "max"),
        "f1": Metric("F1", "max"),
        "macro_f1": Metric("macro F1", "max"),
        "accuracy": Metric("accuracy", "max"),
    }
    tags: np.ndarray  # for each class, and last for no label: its entity type, whether it begins one, and ends one

    def __init__(self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None) -> None:
        super().__init__(config, *for_pipelines(config, architecture, tokenizer, self.head))

    def encode(self, source: Source) -> TokenCache:
        data, first = self.config.data, next(sentences(source.rows(), self.config.data), None) or source.first()
        has_tokens = bool(first.column("input_ids"))
        labels = LabelReader("labels" if has_tokens else label_column(first, data, *_TAG_COLUMNS), data)
        tokenizer = None if has_tokens else self.require_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
            for row in sentences(rows, data):
                columns, tags = self._words(row, tokenizer, labels, metadata) if tokenizer else self._ids(row, metadata)
                if tags:
                    yield columns | {"label": [labels.number(row, tag) for tag in tags]}
                elif columns:
                    warn(metadata, row, "has no tagged word, and is skipped.")
            metadata.update(labels.facts())

        cache = self.checked(encoded(source, self.cache_key(), encode), source)
        if not len(cache) or _ROWS_TO_JUDGE <= len(cache) == sum(cache.metadata["counts"]):
            raise UserError(
                f"No row of {source.location} has several tagged words. Give each row a sentence. A file with a word "
                "on each line, and an empty line after each sentence, is read as such if you rename it to .conll and "
                "leave data.column_names and data.delimiter unset."
            )
        read = TOKEN_COLUMNS if has_tokens else [_word_column(first, data)]
        self.name_unread_columns(source, labels.column, *read)
        self.used_keys |= {"data.text_column", "data.label_column", "data.split_special_tokens"} if tokenizer else set()
        return cache

    def _words(self, row: Row, tokenizer: Tokenizer, labels: LabelReader, metadata: dict[str, Any]) -> Any:
        words, tags = words_of(row, self.config.data), _tags(row, labels.column)
        if len(words) != len(tags):
            raise UserError(f"{row.where} has {len(words)} words and {len(tags)} tags. Give each word one tag.")
        tokens, positions = first_tokens(tokenizer.hf, words, self.seq_length)
        kept = np.flatnonzero(positions >= 0)
        truncated = len(tokens) == self.seq_length and positions[-1] < 0
        metadata[TRUNCATED] += bool(truncated)
        if len(kept) < (kept.max(initial=-1) + 1 if truncated else len(words)):
            warn(metadata, row, "has a word without a token of its own, whose tag is neither learned nor scored.")
        count_control_tokens(metadata, tokenizer, tokens, tokenizer.metadata["before"] + tokenizer.metadata["after"])
        kept = kept[[as_number(str(tags[index])) != IGNORE for index in kept]] if len(kept) else kept
        return {"tokens": tokens, "positions": positions[kept]}, [tags[index] for index in kept]

    def _ids(self, row: Row, metadata: dict[str, Any]) -> Any:
        row.get("labels", "data.train_dir")
        columns = tokenized(row, metadata, self.seq_length, labels=True, framed=not self.architecture.causal)
        labels = columns.pop("labels", np.zeros(0))
        metadata.pop("largest_labels", None)  # these are no tokens
        positions = np.flatnonzero(labels != IGNORE)
        return columns and columns | {"positions": positions}, labels[positions].tolist()

    @classmethod
    def label_of(cls, row: Row, data: Data, classes: Classes) -> list[str] | None:
        labels = LabelReader(label_column(row, data, *_TAG_COLUMNS), data)
        tags = _tags(row, labels.column) if labels.is_in(row) else None
        return tags and [labels.among(classes, row, tag) for tag in tags]

    def use_classes(self, classes: Classes) -> None:
        super().use_classes(classes)
        parts = _parts(classes)
        self.scored = tuple(dict.fromkeys(kind for _, kind in parts if kind))
        rows = [[self.scored.index(kind) if kind else _OUTSIDE, mark in "BSU", mark in "ESLU"] for mark, kind in parts]
        self.tags = np.array([*rows, [_OUTSIDE, 0, 0]])
        self.sum_shapes |= dict.fromkeys(COUNTS, (len(self.scored),)) | {"words": (), "right_words": ()}
        if all(kind and mark == "S" for mark, kind in parts):
            fix = " If they stand for tags such as O and B-PER, set data.label_names." * is_unnamed(classes)
            self.notices.append(f"The tags mark no entities, so each word is scored by itself.{fix}")
        else:
            self.notices.append(f"Scores are by entity, of the types {short_list(self.scored, 12)}.")

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = np.full(len(row["tokens"]), IGNORE)
        labels[row["positions"]] = row["label"]
        return [self.weighted(Sequence(row["tokens"], labels, row["types"] if len(row.get("types", ())) else None))]

    def loss(self, outputs: torch.Tensor, batch: MicroBatch) -> Loss:
        loss = self.cross_entropy(outputs, batch.labels)
        words = {"words": loss.sums["examples"].sum(), "right_words": loss.sums["correct"].sum()}
        return Loss(loss.total, loss.count, loss.sums | words | self._count_entities(outputs.argmax(1), batch))

    def _count_entities(self, guesses: torch.Tensor, batch: MicroBatch) -> dict[str, torch.Tensor]:
        """By conlleval's rules, with fixed shapes. The labels are those of the words, one after another."""
        table, ids = to_device(self.tags, guesses.device), batch.sequence_ids
        follows = (ids == ids.roll(1)) & (torch.arange(len(ids), device=ids.device) > 0)

        def entities(tags: torch.Tensor) -> torch.Tensor:
            kind, begins, ends = table[tags.masked_fill(batch.labels == IGNORE, len(self.classes))].unbind(1)
            goes_on = follows & (kind == kind.roll(1)) & (begins + ends.roll(1) == 0)
            inside = kind != _OUTSIDE
            return torch.stack([kind, (inside & ~goes_on).long(), (inside & ~goes_on.roll(-1)).long()])

        def by_type(found: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
            return ((found[0, :, None] == torch.arange(len(self.scored), device=ids.device)) * counted[:, None]).sum(0)

        truth, guess = entities(batch.labels), entities(guesses)
        differs, entity = (truth != guess).any(0) & (truth[0] != _OUTSIDE), truth[1].cumsum(0)
        faults = entity.new_zeros(len(entity) + 1).index_add(0, entity, differs.long())[entity]
        return {
            "correct": by_type(truth, truth[1] * (faults == 0)),
            "examples": by_type(truth, truth[1]),
            "predicted": by_type(guess, guess[1]),
        }

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        means, accuracy = averages(loss), loss.sums["right_words"] / loss.sums["words"]
        micro = {name: means[f"micro_{name}"] for name in ("precision", "recall", "f1")}
        return micro | {"macro_f1": means["macro_f1"], "accuracy": accuracy}


def _parts(tags: Classes) -> list[tuple[str, str | None]]:
    """Each tag's mark, such as B, and its entity type. Without marks, a run of one tag is an entity if O is a tag."""
    for scheme in _SCHEMES:
        found = [re.fullmatch(scheme, tag, re.I) for tag in tags]
        bare = all(each or tag == "O" for each, tag in zip(found, tags, strict=True))
        if any(each and each["mark"] in "BbIi" and (each["kind"] or bare) for each in found):
            return [
                (each["mark"].upper(), each["kind"] or "entity")
                if each
                else ("I", None if tag in ("O", "o", "0") else tag)
                for each, tag in zip(found, tags, strict=True)
            ]
    return [("I" if "O" in tags else "S", None if tag == "O" else tag) for tag in tags]


def _word_column(row: Row, data: Data) -> str:
    usual = data.text_column == "text" and not isinstance(row.values.get("text"), list)
    return (usual and row.column("tokens", "words")) or data.text_column


def _split(row: Row, column: str, key: str) -> list[Any]:
    values = as_list(row.get(column, key))
    return row.text(column, key).split() if values is None else values


def _tags(row: Row, column: str) -> list[Any]:
    value, tags = row.get(column, "data.label_column"), _split(row, column, "data.label_column")
    return re.split(", ?", value.strip()) if isinstance(value, str) and _COMMAS.fullmatch(value.strip()) else tags


def words_of(row: Row, data: Data) -> list[str]:
    column = _word_column(row, data)
    words = _split(row, column, "data.text_column")
    # Row.text refuses what is no text.
    return [
        word if type(word) is str and word.isascii() else Row(row.where, {column: word}).text(column, "")
        for word in words
    ]


def first_tokens(tokenizer: Any, words: list[str], longest: int) -> tuple[list[int], np.ndarray]:
    """The tokens of a sentence, and where each word begins; -1 for one that is truncated or has no token of its own.

    The words are joined by spaces: alone, a word may get other tokens than it has in running text.
    """
    text = " ".join(words)[: CHARACTERS_A_TOKEN * longest]
    result = tokenizer(
        text,
        truncation=True,
        max_length=longest,
        return_special_tokens_mask=True,
        return_offsets_mapping=tokenizer.is_fast,
    )
    inner, positions = np.flatnonzero(np.equal(result["special_tokens_mask"], 0)), np.full(len(words), -1)
    if tokenizer.is_fast:
        ends = np.cumsum([len(word) + 1 for word in words], dtype=int) - 1
        for position in inner[::-1]:
            start, end = result["offset_mapping"][position]
            if piece := text[start:end].lstrip():  # a token may begin with the space before its word, or be only that
                positions[ends.searchsorted(end - len(piece), "right")] = position
    else:  # it has no offsets, so the words' tokens are counted
        done = 0
        for index, word in enumerate(words):
            done += len(tokenizer.tokenize(" " * bool(index) + word[: len(text)]))
            size = len(tokenizer.tokenize(word[: len(text)]))
            if done - size >= len(inner):
                break
            positions[index] = inner[done - size] if size else -1
        if min(done, longest - len(result["input_ids"]) + len(inner)) != len(inner):
            raise UserError(f"The tokenizer does not tell where the words of {text[:60]!r} begin. Use a fast one.")
    return result["input_ids"], positions
