"""One class for each text, or pair of texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loomtrain import console
from loomtrain.data.batch import IGNORE, MicroBatch, Sequence
from loomtrain.data.encode import encoded, groups, tokenized
from loomtrain.data.readers import Row
from loomtrain.data.source import Source
from loomtrain.data.store import Columns, Rows
from loomtrain.errors import UserError, some
from loomtrain.tasks.base import Task
from loomtrain.tasks.labels import Labelled, LabelReader, choose_classes, numbered

_MOST_IN_CONFUSION_TABLE = 24
_CHARACTERS_A_TOKEN = 256  # far more than any has: text past this cannot reach the model, so it is not tokenized


class Classification(Task):
    classifies = True
    classes: tuple[str, ...] = ()
    by_number = False  # whether the classes have an order of their own, so that a file may name one by its number

    def read(self, source: Source) -> Rows:
        data, first = self.config.data, source.first()
        column = first.column(data.label_column, *["labels"] * (data.label_column == "label")) or data.label_column
        declared = source.class_names(column) if first.column(column) else None
        has_tokens = bool(first.column("input_ids"))
        tokenizer = None if has_tokens else self.needed_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], facts: dict[str, Any]) -> Iterator[dict[str, Any]]:
            labels = LabelReader(column, declared)
            if has_tokens:
                for row in rows:
                    columns = tokenized(row, facts, self.seq_length, framed=not self.architecture.causal)
                    yield columns | {"label": [labels.number(row)]}
            else:
                yield from self._encode_texts(rows, labels, facts)
            facts["first_seen"] = list(labels.first_seen.items())

        columns = [data.text_column, data.text_pair_column, column]
        recipe = ["classes", columns, self.seq_length, self.architecture.causal, tokenizer and tokenizer.folder.name]
        store = self.checked(encoded(source, recipe, encode), source)
        if empty := store.facts.get("empty"):
            self.notices.append(f"{empty:,} of the {len(store):,} texts of {source.location} are empty.")
        if not self.classes:
            self._choose([label for label, _ in store.facts["first_seen"]], declared, source)
        return Labelled.of(store, self.classes, self.by_number)

    def _encode_texts(
        self, rows: Iterator[Row], labels: LabelReader, facts: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        data, tokenizer = self.config.data, self.needed_tokenizer("The data holds text").hf
        columns = {"data.text_column": data.text_column, "data.text_pair_column": data.text_pair_column}
        most = _CHARACTERS_A_TOKEN * self.seq_length
        examples = (
            ([row.text(name, key)[:most] for key, name in columns.items() if name], labels.number(row), row.where)
            for row in rows
        )
        for group in groups(examples, lambda example: sum(map(len, example[0]))):
            texts = [list(column) for column in zip(*(example[0] for example in group), strict=True)]
            result = tokenizer(*texts, truncation=True, max_length=self.seq_length)
            for index, (_, label, where) in enumerate(group):
                if not result["input_ids"][index]:
                    raise UserError(f"{where} has an empty text. Fill it in or remove the row.")
                facts["empty"] = facts.get("empty", 0) + (not texts[0][index].strip())
                facts["cut"] += bool(result.encodings[index].overflowing)
                row = {"tokens": result["input_ids"][index], "label": [label]}
                if "token_type_ids" in result:
                    row["types"] = result["token_type_ids"][index]
                    facts["largest_types"] = max(facts.get("largest_types", 0), *row["types"])
                yield row

    def _choose(self, seen: list[str], declared: list[str] | None, source: Source) -> None:
        count, models = self.config.model.num_labels, self.architecture.labels
        fixed = source.split == "validation" and models  # no training data came first: a saved model is being scored
        classes = models if fixed else choose_classes(seen, declared, models, count)
        if len(classes) < 2 or count not in (None, len(classes)):
            wanted = f"model.num_labels={count}" if count else "classification needs two or more"
            raise UserError(
                f"{source.location} has {len(classes)} different labels ({some(classes)}), but {wanted}. "
                "Check data.label_column."
            )
        spellings = [name.casefold() for name in classes]
        if alike := [name for name in classes if spellings.count(name.casefold()) > 1]:
            self.notices.append(f"These labels differ only in letter case, and are separate classes: {some(alike)}.")
        self.use_classes(classes)
        self.by_number = classes == models or bool(declared)
        # `transformers` leaves the names of two unnamed classes out of config.json.
        self.keeps_head = classes == models or (not models and classes == numbered(2))
        self.notices.append(f"{len(classes)} classes: {some(classes, 12)}.")

    def use_classes(self, classes: tuple[str, ...]) -> None:
        self.classes, self.architecture = classes, self.architecture.with_labels(classes)
        self.sums = 2 + len(classes) * (3 + len(classes) * (len(classes) <= _MOST_IN_CONFUSION_TABLE))

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = np.full(len(row["tokens"]), IGNORE)
        labels[-1 if self.architecture.causal else 0] = row["label"][0]  # the token that has seen the whole text
        return [Sequence(row["tokens"], labels, row["types"] if len(row.get("types", ())) else None)]

    def loss(self, outputs: Tensor, batch: MicroBatch) -> Tensor:
        loss = functional.cross_entropy(outputs.float(), batch.labels, ignore_index=IGNORE, reduction="sum")
        ids = torch.arange(len(self.classes), device=outputs.device)
        truth = (batch.labels[:, None] == ids).float()
        guess = (outputs.argmax(1)[:, None] == ids) * truth.sum(1, keepdim=True)
        sums = [loss[None], truth.sum()[None], (truth * guess).sum(0), truth.sum(0), guess.sum(0)]
        if len(ids) <= _MOST_IN_CONFUSION_TABLE:
            sums.append((truth.T @ guess).flatten())
        return torch.cat(sums)

    def _by_class(self, sums: np.ndarray) -> tuple[np.ndarray, ...]:
        """Hits, examples, guesses and F1."""
        hits, examples, guesses = sums[2 : 2 + 3 * len(self.classes)].reshape(3, -1)
        return hits, examples, guesses, 2 * hits / np.maximum(examples + guesses, 1)

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        hits, examples, _, f1 = self._by_class(sums)
        return {"accuracy": hits.sum() / sums[1], "f1": (f1 * examples).sum() / sums[1]}

    def report(self, sums: np.ndarray) -> str:
        names = [console.printable(name).replace("\n", " ")[:32] for name in self.classes]
        scores = [
            [name, f"{hits / max(guesses, 1):.3f}", f"{hits / max(examples, 1):.3f}", f"{f1:.3f}", f"{examples:.0f}"]
            for name, hits, examples, guesses, f1 in zip(names, *self._by_class(sums), strict=True)
        ]
        text = console.table([["class", "precision", "recall", "F1", "examples"], *scores])
        if len(names) > _MOST_IN_CONFUSION_TABLE:
            return text
        counts = sums[2 + 3 * len(names) :].reshape(len(names), -1)
        confusion = [[name, *(f"{count:.0f}" for count in row)] for name, row in zip(names, counts, strict=True)]
        return f"{text}\n\nConfusion table:\n" + console.table([["true \\ predicted", *names], *confusion])
