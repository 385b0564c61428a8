"""One class for each text, or pair of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Rows, Sequence, Source
from loomtrain.data.token_cache import TRUNCATED
from loomtrain.data.tokenization import TOKEN_COLUMNS, count_control_tokens, encoded, groups, tokenized
from loomtrain.errors import UserError, short_list
from loomtrain.families.family import Head
from loomtrain.tasks.base import Loss, Metric, Task
from loomtrain.tasks.labels import Labelled, LabelReader, choose_classes, meaning, numbered
from loomtrain.tasks.padding import for_pipelines
from loomtrain.utils import console
from loomtrain.utils.files import digest
from loomtrain.utils.lazy import torch

_MOST_IN_CONFUSION_TABLE = 24
_TEXT_KEYS = ["data.text_column", "data.text_pair_column", "data.split_special_tokens"]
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
        has_tokens = bool(first.column("input_ids"))
        tokenizer = None if has_tokens else self.require_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
            labels = LabelReader(column)
            if has_tokens:
                for row in rows:
                    if columns := tokenized(row, metadata, self.seq_length, framed=not self.architecture.causal):
                        yield columns | {"label": [labels.number(row)]}
            else:
                yield from self._encode_texts(rows, labels, metadata)
            metadata["corrections"] += ["a ClassLabel is read as its name in its own file"] * labels.corrected
            metadata.update(
                first_seen=[*labels.first_seen.items()], declared=[*labels.declared], doubts=labels.doubts()
            )

        if self.tokenizer and not self.classes:
            self.architecture, self.tokenizer = for_pipelines(self.config, self.architecture, self.tokenizer)
            if self.architecture.causal and self.architecture.pad_id in self.tokenizer.metadata["after"]:
                self.corrections.append("the class is read before a text's closing token, since that one also pads")
        texts = TOKEN_COLUMNS if has_tokens else (data.text_column, data.text_pair_column)
        settings = [self.seq_length, self.architecture.causal, data.split_special_tokens]
        cache_key = ["classes", texts, column, settings, tokenizer and self.tokenizer and self.tokenizer.folder.name]
        cache = self.checked(encoded(source, cache_key, encode), source)
        self.name_unread_columns(source, column, *texts)
        self.used_keys |= {"data.label_column", *_TEXT_KEYS * (not has_tokens)}
        if empty := cache.metadata.get("empty"):
            self.notices.append(f"{empty:,} of the {len(cache):,} texts of {source.location} are empty.")
        if not self.classes:
            self._choose(cache.metadata, source)
        rows = Labelled.of(cache, self.classes, self.by_number)
        # The cache's own digest has the labels only as numbered in the order that they came.
        self.digests[f"{source.split}_labels"] = digest([self.classes[index] for index in rows.ids])
        return rows

    def _encode_texts(self, rows: Iterator[Row], labels: LabelReader, metadata: dict[str, Any]) -> Iterator[Any]:
        data, tokenizer = self.config.data, self.require_tokenizer("The data holds text")
        columns = {"data.text_column": data.text_column, "data.text_pair_column": data.text_pair_column}
        most, longest = _CHARACTERS_A_TOKEN * self.seq_length, self.seq_length
        examples = (
            ([row.text(name, key)[:most] for key, name in columns.items() if name], labels.number(row), row.where)
            for row in rows
        )
        frame = tokenizer.hf(*["a" for name in columns.values() if name])["input_ids"]
        for group in groups(examples, lambda example: sum(map(len, example[0]))):
            texts = [list(column) for column in zip(*(example[0] for example in group), strict=True)]
            result = tokenizer.hf(*texts, truncation=True, max_length=longest)
            for index, (own, label, where) in enumerate(group):
                if not (tokens := result["input_ids"][index]):
                    raise UserError(f"{where} has an empty text. Fill it in or remove the row.")
                metadata["empty"] = metadata.get("empty", 0) + (not own[0].strip())
                if result.encodings:
                    metadata[TRUNCATED] += bool(result.encodings[index].overflowing)
                elif len(tokens) == longest:  # a slow tokenizer does not say
                    metadata[TRUNCATED] += len(tokenizer.hf(*own, verbose=False)["input_ids"]) > longest
                count_control_tokens(metadata, tokenizer, tokens, frame)
                row = {"tokens": tokens, "label": [label]}
                if "token_type_ids" in result:
                    row["types"] = result["token_type_ids"][index]
                    metadata["largest_types"] = max(metadata.get("largest_types", 0), *row["types"])
                yield row

    def _choose(self, metadata: dict[str, Any], source: Source) -> None:
        seen, declared = [label for label, _ in metadata["first_seen"]], metadata["declared"]
        count, models = self.config.model.num_labels, self.architecture.labels
        fixed = source.split == "validation" and models  # no training data came first: a saved model is being scored
        classes = models if fixed else choose_classes(seen, declared, models, count)
        if len(classes) < 2 or count not in (None, len(classes)):
            wanted = f"model.num_labels={count}" if count else "classification needs two or more"
            raise UserError(
                f"{source.location} has {len(classes)} different labels ({short_list(classes)}), but {wanted}. "
                "Check data.label_column."
            )
        meanings = Counter(map(meaning, classes))
        if alike := [name for name in classes if meanings[meaning(name)] > 1]:
            self.notices.append(f"These labels differ only in spelling, but are separate classes: {short_list(alike)}.")
        if doubts := [doubt for name, doubt in metadata["doubts"].items() if name in classes and name not in models]:
            more = [f"{len(doubts) - 3:,} more labels are doubtful too."] * (len(doubts) > 3)
            fix = "Each becomes a class of its own: correct or remove the rows if that is not meant."
            self.notices.append(" ".join([*doubts[:3], *more, fix]))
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
        # A decoder's last token has seen the whole text. As in `transformers`, padding does not count.
        real = np.flatnonzero(row["tokens"] != self.architecture.hf.get("pad_token_id"))
        labels[real.max(initial=0) if self.architecture.causal else 0] = row["label"][0]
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
