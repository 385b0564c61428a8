"""DPO and ORPO: prefer one answer to another. A pair stays in one micro-batch, and counts as one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Sequence, Tokenizer
from loomtrain.data.chat import TokenizedChat, from_messages, from_texts, messages_in, to_row
from loomtrain.data.token_cache import TRUNCATED
from loomtrain.tasks.base import Loss, Metric
from loomtrain.tasks.chat_base import ChatTask
from loomtrain.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from loomtrain.models.lm_head import Logits

_SIDES = ("chosen", "rejected")


class Preference(ChatTask):
    sequences_in_example = 2
    metrics: ClassVar = ChatTask.metrics | {"reward_accuracy": Metric("reward accuracy", "max")}
    metrics_in_training = True
    sum_shapes = dict.fromkeys(("chosen_rewards", "rejected_rewards", "reward_accuracy"), ())

    @property
    def settings(self) -> Any:
        strategy = self.config.model_alignment_strategy
        return strategy.dpo or strategy.orpo

    @abstractmethod
    def preference_loss(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """From each answer's summed log-probability and its tokens, as (pairs, 2): the pairs' losses, the rewards."""

    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, metadata: dict[str, Any]) -> Iterator[Columns]:
        for row in rows:
            pair = _pair(row, tokenizer, metadata)
            metadata["examples"] += 1
            if max(len(each.tokens) for each in pair) > self.seq_length:
                metadata[TRUNCATED] += 1
                pair = [self._truncate(each) for each in pair]
            if all(each.is_answer[1:].any() for each in pair):
                yield to_row(pair)
            else:
                metadata["unanswered"] += 1

    def _truncate(self, chat: TokenizedChat) -> TokenizedChat:
        """The prompt first, to its budget; then the answer."""
        prompt, budget = int(chat.is_answer.argmax()), self.settings.max_prompt_length or self.seq_length // 2
        positions = np.arange(len(chat.tokens))
        if prompt > budget:
            # Its first token, which is BOS, stays at either end.
            first = budget if self.settings.truncation_mode == "keep_start" else 1
            dropped = positions[first : first + prompt - budget]
            positions = np.delete(positions, dropped)
        return chat[positions[: self.seq_length]]

    def loss(self, outputs: Logits, batch: MicroBatch) -> Loss:
        zeros = torch.zeros(batch.static.rows if batch.static else len(batch.numbers), device=batch.labels.device)

        def by_answer(values: Tensor) -> Tensor:
            return zeros.index_add(0, batch.sequence_ids, values).view(-1, 2)

        counts = by_answer((batch.labels != IGNORE).float())
        scores = by_answer(outputs.log_probabilities(batch.labels))
        losses, rewards = self.preference_loss(scores, counts.clamp(min=1), batch)
        real = (counts[:, 0] > 0).float()  # a static shape also has rows of padding, whose rewards are 0
        sums = *rewards.detach().sum(0), (rewards[:, 0] > rewards[:, 1]).sum()
        return Loss((losses * real).sum(), real.sum(), dict(zip(self.sum_shapes, sums, strict=True)))

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        return {name: value / loss.count for name, value in loss.sums.items()}


class Orpo(Preference):
    def preference_loss(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        means = scores / counts
        odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))  # a certain answer has infinite odds
        preferred = torch.nn.functional.logsigmoid(odds[:, 0] - odds[:, 1])
        return -means[:, 0] - self.settings.beta * preferred, self.settings.beta * means


class Dpo(Preference):
    """The reference is the starting model's score of each answer, which engine/dpo_reference.py measures once."""

    reference: Tensor  # by the sequences' numbers
    measuring = False

    def sequences(self, row: Columns, key: tuple[int | str, ...]) -> list[Sequence]:
        # Validation's pairs count back from the table's end.
        first = 2 * (-1 - int(key[-1]) if key[0] == "validation" else int(key[-1]))
        return [replace(each, number=first + side) for side, each in enumerate(super().sequences(row, key))]

    def preference_loss(self, scores: Tensor, counts: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        if self.measuring:
            self.reference[batch.numbers] = scores.flatten().cpu()[: len(batch.numbers)]
        reference = torch.nn.functional.pad(self.reference[batch.numbers], (0, scores.numel() - len(batch.numbers)))
        rewards = self.settings.kl_beta * (scores - reference.view(-1, 2).to(scores.device))
        return -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, 1]), rewards


def _pair(row: Row, tokenizer: Tokenizer, metadata: dict[str, Any]) -> list[TokenizedChat]:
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
    return [from_messages(tokenizer, asked + each, row.where, metadata, len(asked)) for each in answers]
