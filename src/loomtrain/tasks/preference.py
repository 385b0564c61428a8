"""DPO and ORPO: prefer one answer to another. A pair stays together, and counts as one."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from loomtrain.config import Config
from loomtrain.config.schema import alignment
from loomtrain.data import IGNORE, Columns, MicroBatch, Row, Sequence
from loomtrain.data.chat.reader import ChatReader
from loomtrain.data.chat.tokens import TokenizedChat, to_row
from loomtrain.data.token_cache import Tally
from loomtrain.data.transfer import to_device
from loomtrain.models.lm_head import Logits
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.language.fine_tuning import FineTuningReader
from loomtrain.tasks.language.token_loss import next_token_sequences
from loomtrain.tasks.objective import ExampleKey, InitialModel, Loss, Objective, is_validation
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.options import Options
from loomtrain.utils.files import digest

logger = logging.getLogger(__name__)

_SIDES = ("chosen", "rejected")  # in the order of a pair's sequences


def _pair_settings(config: Config) -> alignment.Dpo | alignment.Orpo:
    strategy = config.model_alignment_strategy
    settings = strategy.dpo or strategy.orpo
    assert settings is not None
    return settings


@dataclass(frozen=True)
class PairOptions(Options):
    limit: int
    max_prompt_length: int | None
    keeps_end_of_prompt: bool


class PairReader(FineTuningReader):
    sequences_in_example = 2

    def example_options(self) -> PairOptions:
        settings = _pair_settings(self.config)
        keeps_end = settings.truncation_mode == "keep_end"
        return PairOptions(self.seq_length, settings.max_prompt_length, keeps_end)

    def examples(self, rows: Iterator[Row], chats: ChatReader, tally: Tally) -> Iterator[Columns]:
        options = self.example_options()
        for row in rows:
            pair = chats.pair(row)
            tally.examples += 1
            if max(len(side.tokens) for side in pair) > options.limit:
                tally.truncated += 1
                pair = _truncate(pair, options, chats)
            if all(side.is_answer[1:].any() for side in pair):
                yield to_row(pair)
            else:
                tally.skipped += 1


def _truncate(
    pair: list[TokenizedChat], options: PairOptions, chats: ChatReader
) -> list[TokenizedChat]:
    """Shorten the prompt to its budget, alike on both sides, and then cut the answers."""
    prompt_length = min(_prompt_length(side) for side in pair)
    budget = options.max_prompt_length or _room_for_prompt(pair, prompt_length, options.limit)

    first_dropped = budget
    if prompt_length > budget and options.keeps_end_of_prompt:
        begins_with_bos = chats.is_control(int(pair[0].tokens[0]))
        first_dropped = 1 if begins_with_bos else 0
    dropped = np.arange(first_dropped, first_dropped + prompt_length - budget)

    truncated = []
    for side in pair:
        kept = np.delete(np.arange(len(side.tokens)), dropped)
        truncated.append(side[kept[: options.limit]])
    return truncated


def _prompt_length(side: TokenizedChat) -> int:
    if not side.is_answer.any():
        return len(side.tokens)
    return int(side.is_answer.argmax())


def _room_for_prompt(pair: list[TokenizedChat], prompt_length: int, limit: int) -> int:
    """Return all that the longer answer leaves, but at least half: an answer says little alone."""
    longer_answer = max(len(side.tokens) for side in pair) - prompt_length
    return max(limit - longer_answer, limit // 2)


class PairLosses(NamedTuple):
    losses: Tensor  # (pairs,)
    rewards: Tensor  # (pairs, 2)


class Preference(Objective):
    """What DPO and ORPO share: scoring both answers of each pair."""

    reader_class = PairReader
    sequences_in_example = 2
    metrics_in_training = True
    sum_shapes = dict.fromkeys(("chosen_rewards", "rejected_rewards", "reward_accuracy"), ())

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        # The loss compares two answers' scores, and noise in those would look like a preference.
        user_sets_dropout = config.model.dropout is not None
        self.disables_dropout = _pair_settings(config).disable_dropout and not user_sets_dropout

    @abstractmethod
    def pair_losses(self, scores: Tensor, lengths: Tensor, batch: MicroBatch) -> PairLosses:
        """Compare the answers, given their summed log-probabilities and tokens as (pairs, 2)."""

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        return [replace(side, weight=0.5) for side in next_token_sequences(row, row["labels"])]

    def loss(self, outputs: Logits, batch: MicroBatch) -> Loss:
        # A micro-batch that is all padding has no numbers.
        answers = batch.static.rows if batch.static else max(len(batch.numbers), 2)
        zeros = torch.zeros(answers, device=batch.labels.device)

        def sum_by_answer(values: Tensor) -> Tensor:
            return zeros.index_add(0, batch.sequence_ids, values).view(-1, 2)

        lengths = sum_by_answer((batch.labels != IGNORE).float())
        scores = sum_by_answer(outputs.log_probabilities(batch.labels))
        losses, rewards = self.pair_losses(scores, lengths.clamp(min=1), batch)

        # A static shape also has rows of padding, whose rewards are 0.
        is_real = (lengths[:, 0] > 0).float()
        chosen_rewards, rejected_rewards = rewards.detach().sum(0)
        sums = {
            "chosen_rewards": chosen_rewards,
            "rejected_rewards": rejected_rewards,
            "reward_accuracy": (rewards[:, 0] > rewards[:, 1]).sum(),
        }
        by_label = None
        if not torch.is_grad_enabled():  # each label of a pair has the pair's loss
            by_label = losses[batch.sequence_ids // 2]
        return Loss((losses * is_real).sum(), is_real.sum(), sums, by_label)

    def compute_metrics(self, loss: Loss) -> dict[str, float]:
        return {name: value / loss.count for name, value in loss.sums.items()}

    def describe_sequence(self, place: int, sequences: int) -> str:
        return _SIDES[place]


class Orpo(Preference):
    def pair_losses(self, scores: Tensor, lengths: Tensor, batch: MicroBatch) -> PairLosses:
        settings = self.config.model_alignment_strategy.orpo
        assert settings is not None
        mean_scores = scores / lengths
        below_certain = mean_scores.clamp(max=-1e-7)  # a certain answer has infinite odds
        log_odds = mean_scores - torch.log(-torch.expm1(below_certain))
        preference = logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        losses = -mean_scores[:, 0] - settings.beta * preference
        return PairLosses(losses, settings.beta * mean_scores)


class Dpo(Preference):
    """DPO without a second model: the initial model scores each answer once, in `setup`."""

    evaluates_in_setup = True

    def __init__(self, config: Config, architecture: Architecture, data: PreparedData) -> None:
        super().__init__(config, architecture, data)
        self._pairs = len(data.train or ()) + len(data.validation or ())
        # By the sequences' numbers. A run without data has one, for the batches that it makes up.
        self.reference = np.zeros(max(2 * self._pairs, 1), np.float32)
        self._is_measuring = False
        self._file_name = _reference_file_name(config, data)

    def sequences(self, row: Columns, key: ExampleKey) -> list[Sequence]:
        # A mixture's rows have a column `index`, since their keys differ from pass to pass.
        index = int(row["index"][0] if "index" in row else key[-1])
        if is_validation(key):
            index = -1 - index  # these count back from the end of the reference
        sides = super().sequences(row, key)
        return [replace(side, number=2 * index + place) for place, side in enumerate(sides)]

    def pair_losses(self, scores: Tensor, lengths: Tensor, batch: MicroBatch) -> PairLosses:
        settings = self.config.model_alignment_strategy.dpo
        assert settings is not None
        answers = len(batch.numbers)  # any others are padding
        if self._is_measuring:
            self.reference[batch.numbers] = scores.detach().flatten().cpu().numpy()[:answers]

        reference = np.zeros(scores.numel(), np.float32)
        reference[:answers] = self.reference[batch.numbers]
        log_ratios = scores - to_device(reference.reshape(-1, 2), scores.device)
        rewards = settings.kl_beta * log_ratios
        return PairLosses(-logsigmoid(rewards[:, 0] - rewards[:, 1]), rewards)

    def setup(self, initial_model: InitialModel) -> None:
        logger.info(
            f"Scoring {self._pairs:,} pairs once with the initial model, which is DPO's reference."
        )
        self.reference = np.zeros_like(self.reference)
        self._is_measuring = True
        initial_model.evaluate_all_rows("reference")
        self._is_measuring = False
        self.reference = initial_model.sum_over_ranks(self.reference)

    def state_dict(self) -> dict[str, bytes]:
        return {self._file_name: self.reference.tobytes()}

    def load_state_dict(self, read_file: Callable[[str], bytes]) -> None:
        self.reference = np.frombuffer(read_file(self._file_name), np.float32)


def _reference_file_name(config: Config, data: PreparedData) -> str:
    """Name the scores' file after the data that they are for. Checkpoints hold such names."""
    settings = config.data
    held_out = None
    if settings.val_fraction and not settings.val_dir:
        held_out = [settings.val_fraction, settings.shuffle, config.seed]
    return f"reference-{digest([data.digests, held_out])[:16]}.bin"
