"""DPO and ORPO: prefer one answer to another. A pair stays in one micro-batch, and counts as one."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from loomtrain.config import schema
from loomtrain.data.batch import IGNORE, MicroBatch, Sequence
from loomtrain.data.dialogue import Exchange, from_messages, from_texts, joined, messages_in
from loomtrain.data.readers import Row
from loomtrain.data.store import Columns
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.models.vocabulary import Logits
from loomtrain.tasks.answering import AnsweringTask

_SIDES = ("chosen", "rejected")
_FIGURES = ("chosen_rewards", "rejected_rewards", "reward_accuracy")


class Preference(AnsweringTask):
    sequences_in_example = 2
    sums = training_sums = 2 + len(_FIGURES)

    @property
    def settings(self) -> Any:
        strategy = self.config.model_alignment_strategy
        return strategy.dpo or strategy.orpo or schema.Dpo()

    @abstractmethod
    def judge(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """From each answer's summed log-probability and its tokens, as (pairs, 2): the pairs' losses, the rewards."""

    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, facts: dict[str, Any]) -> Iterator[Columns]:
        for row in rows:
            pair = _pair(row, tokenizer, facts)
            facts["examples"] += 1
            if max(len(each.tokens) for each in pair) > self.seq_length:
                facts["cut"] += 1
                pair = [self._cut(each) for each in pair]
            if all(each.is_answer[1:].any() for each in pair):
                yield joined(pair)
            else:
                facts["unanswered"] += 1

    def _cut(self, exchange: Exchange) -> Exchange:
        """The prompt first, to its budget; then the answer."""
        prompt, budget = int(exchange.is_answer.argmax()), self.settings.max_prompt_length or self.seq_length // 2
        places = np.arange(len(exchange.tokens))
        if prompt > budget:
            # Its first token, which is BOS, stays at either end.
            dropped = (
                places[budget:prompt]
                if self.settings.truncation_mode == "keep_start"
                else places[1 : 1 + prompt - budget]
            )
            places = np.delete(places, dropped)
        return exchange[places[: self.seq_length]]

    def loss(self, outputs: Logits, batch: MicroBatch) -> Tensor:
        zeros = torch.zeros(batch.grid.rows if batch.grid else len(batch.numbers), device=batch.labels.device)

        def by_answer(values: Tensor) -> Tensor:
            return zeros.index_add(0, batch.owners, values).view(-1, 2)

        counts = by_answer((batch.labels != IGNORE).float())
        losses, rewards = self.judge(by_answer(outputs.log_probabilities(batch.labels)), counts.clamp(min=1), batch)
        real = (counts[:, 0] > 0).float()  # a grid has rows for pairs that a short batch lacks; their rewards are 0
        right = (rewards[:, 0] > rewards[:, 1]).sum()
        return torch.stack([(losses * real).sum(), real.sum(), *rewards.detach().sum(0), right.float()])

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        return dict(zip(_FIGURES, sums[2:] / sums[1], strict=True))


class Orpo(Preference):
    def judge(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        means = scores / counts
        odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))  # a certain answer has infinite odds
        return -means[:, 0] - self.settings.beta * logsigmoid(odds[:, 0] - odds[:, 1]), self.settings.beta * means


class Dpo(Preference):
    """The reference is the starting model's score of each answer, which `reference.py` measures once."""

    reference = torch.zeros(1)  # by the sequences' numbers
    measuring = False

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        # Validation's pairs count back from the table's end.
        first = 2 * (-1 - int(key[-1]) if key[0] == "validation" else int(key[-1]))
        return [replace(each, number=first + side) for side, each in enumerate(super().sequences(row, key))]

    def judge(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        if self.measuring:
            self.reference[batch.numbers] = scores.flatten().cpu()[: len(batch.numbers)]
        reference = pad(self.reference[batch.numbers], (0, scores.numel() - len(batch.numbers)))
        rewards = self.settings.kl_beta * (scores - reference.view(-1, 2).to(scores.device))
        return -logsigmoid(rewards[:, 0] - rewards[:, 1]), rewards


def _pair(row: Row, tokenizer: Tokenizer, facts: dict[str, Any]) -> list[Exchange]:
    def text(column: str) -> str:
        return row.text(column, "data.train_dir")

    system = text(column) if (column := row.column("system")) and row.values[column] else None
    if not any(isinstance(row.get(column, "data.train_dir"), list) for column in ("prompt", *_SIDES)):
        prompt = f"{system}\n\n{text('prompt')}" if system else text("prompt")
        return [from_texts(tokenizer, prompt, text(side)) for side in _SIDES]
    asked = [{"role": "system", "content": system}] * bool(system) + messages_in(row, "prompt", "user")
    answers = [messages_in(row, side, "assistant") for side in _SIDES]
    # Some sets repeat the prompt at the start of both answers.
    answers = [each[len(asked) :] if each[: len(asked)] == asked else each for each in answers]
    return [from_messages(tokenizer, asked + each, row.where, facts, len(asked)) for each in answers]
