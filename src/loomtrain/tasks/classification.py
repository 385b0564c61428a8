"""One class for each text, or pair of texts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Rows, Sequence, Source
from loomtrain.data.token_cache import TRUNCATED
from loomtrain.data.tokenization import encoded, groups, tokenized
from loomtrain.errors import UserError, short_list
from loomtrain.families.family import Head
from loomtrain.tasks.base import Loss, Metric, Task
from loomtrain.tasks.labels import Labelled, LabelReader, choose_classes, numbered
from loomtrain.utils import console
from loomtrain.utils.lazy import torch

_MOST_IN_CONFUSION_TABLE = 24
_CHARACTERS_A_TOKEN = 256  # far more than any has: text past this cannot reach the model, so it is not tokenized


class Classification(Task):
    head = Head.CLASSIFICATION
    metrics: ClassVar = Task.metrics | {"accuracy": Metric("accuracy", "max"), "f1": Metric("weighted F1", "max")}
    pipeline = "text-classification"
    classes: tuple[str, ...] = ()
    by_number = False  # whether the classes have an order of their own, so that a file may name one by its number

    def read(self, source: Source) -> Rows:
        data, first = self.config.data, source.first()
        column = first.column(data.label_column, *["labels"] * (data.label_column == "label")) or data.label_column
        declared = source.class_names(column) if first.column(column) else None
        has_tokens = bool(first.column("input_ids"))
        tokenizer = None if has_tokens else self.require_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
            labels = LabelReader(column, declared)
            if has_tokens:
                for row in rows:
                    columns = tokenized(row, metadata, self.seq_length, framed=not self.architecture.causal)
                    yield columns | {"label": [labels.number(row)]}
            else:
                yield from self._encode_texts(rows, labels, metadata)
            metadata["first_seen"] = list(labels.first_seen.items())

        columns = [data.text_column, data.text_pair_column, column]
        cache_key = ["classes", columns, self.seq_length, self.architecture.causal, tokenizer and tokenizer.folder.name]
        cache = self.checked(encoded(source, cache_key, encode), source)
        if empty := cache.metadata.get("empty"):
            self.notices.append(f"{empty:,} of the {len(cache):,} texts of {source.location} are empty.")
        if not self.classes:
            self._choose([label for label, _ in cache.metadata["first_seen"]], declared, source)
        return Labelled.of(cache, self.classes, self.by_number)

    def _encode_texts(self, rows: Iterator[Row], labels: LabelReader, metadata: dict[str, Any]) -> Iterator[Any]:
        data, tokenizer = self.config.data, self.require_tokenizer("The data holds text").hf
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
                metadata["empty"] = metadata.get("empty", 0) + (not texts[0][index].strip())
                metadata[TRUNCATED] += bool(result.encodings[index].overflowing)
                row = {"tokens": result["input_ids"][index], "label": [label]}
                if "token_type_ids" in result:
                    row["types"] = result["token_type_ids"][index]
                    metadata["largest_types"] = max(metadata.get("largest_types", 0), *row["types"])
                yield row

    def _choose(self, seen: list[str], declared: list[str] | None, source: Source) -> None:
        count, models = self.config.model.num_labels, self.architecture.labels
        fixed = source.split == "validation" and models  # no training data came first: a saved model is being scored
        classes = models if fixed else choose_classes(seen, declared, models, count)
        if len(classes) < 2 or count not in (None, len(classes)):
            wanted = f"model.num_labels={count}" if count else "classification needs two or more"
            raise UserError(
                f"{source.location} has {len(classes)} different labels ({short_list(classes)}), but {wanted}. "
                "Check data.label_column."
            )
        spellings = [name.casefold() for name in classes]
        if alike := [name for name in classes if spellings.count(name.casefold()) > 1]:
            self.notices.append(f"These labels differ only in case, but are separate classes: {short_list(alike)}.")
        self.use_classes(classes)
        self.by_number = classes == models or bool(declared)
        # `transformers` leaves the names of two unnamed classes out of config.json.
        self.keeps_head = classes == models or (not models and classes == numbered(2))
        self.notices.append(f"{len(classes)} classes: {short_list(classes, 12)}.")

    def use_classes(self, classes: tuple[str, ...]) -> None:
        self.classes, self.architecture = classes, self.architecture.with_labels(classes)
        self.sum_shapes = dict.fromkeys(("correct", "examples", "predicted"), (len(classes),))
        if len(classes) <= _MOST_IN_CONFUSION_TABLE:
            self.sum_shapes["confusion"] = len(classes), len(classes)

    def infer_shapes(self, sources: dict[str, Source], read: Callable[[Source], Any]) -> None:
        if count := self.config.model.num_labels or len(self.architecture.labels):
            self.use_classes(numbered(count))
        elif "train" in sources:
            read(sources["train"])
        else:
            raise UserError("The number of classes is not known without the data. Set model.num_labels.")

    def most_targets(self, sequences: int) -> int:
        return sequences

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        labels = np.full(len(row["tokens"]), IGNORE)
        labels[-1 if self.architecture.causal else 0] = row["label"][0]  # the token that has seen the whole text
        return [Sequence(row["tokens"], labels, row["types"] if len(row.get("types", ())) else None)]

    def loss(self, outputs: torch.Tensor, batch: MicroBatch) -> Loss:
        total = torch.nn.functional.cross_entropy(outputs.float(), batch.labels, ignore_index=IGNORE, reduction="sum")
        ids = torch.arange(len(self.classes), device=outputs.device)
        truth = (batch.labels[:, None] == ids).float()
        guess = (outputs.argmax(1)[:, None] == ids) * truth.sum(1, keepdim=True)
        sums = {"correct": (truth * guess).sum(0), "examples": truth.sum(0), "predicted": guess.sum(0)}
        if "confusion" in self.sum_shapes:
            sums["confusion"] = truth.T @ guess
        return Loss(total, truth.sum(), sums)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        weighted = (_f1(loss) * loss.sums["examples"]).sum()
        return {"accuracy": loss.sums["correct"].sum() / loss.count, "f1": weighted / loss.count}

    def report(self, loss: Loss) -> str:
        names, sums = [console.printable(name).replace("\n", " ")[:32] for name in self.classes], loss.sums
        precision, recall = (sums["correct"] / np.maximum(sums[name], 1) for name in ("predicted", "examples"))
        rows = [
            [name, *(f"{score:.3f}" for score in scores), f"{examples:.0f}"]
            for name, *scores, examples in zip(names, precision, recall, _f1(loss), sums["examples"], strict=True)
        ]
        text = console.table([["class", "precision", "recall", "F1", "examples"], *rows])
        if "confusion" not in sums:
            return text
        rows = [[name, *(f"{n:.0f}" for n in row)] for name, row in zip(names, sums["confusion"], strict=True)]
        return f"{text}\n\nConfusion table:\n" + console.table([["true \\ predicted", *names], *rows])


def _f1(loss: Loss) -> np.ndarray:
    """Of each class."""
    return 2 * loss.sums["correct"] / np.maximum(loss.sums["examples"] + loss.sums["predicted"], 1)
