"""The four jobs on which loomtrain and `Trainer` are timed.

Each gives both trainers the same examples, and counts the arithmetic that those need.
"""

import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import transformers
from transformers import PreTrainedTokenizerBase as Tokenizer

from loomtrain.data import IGNORE
from loomtrain.data.sources.source import Source

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}

DECODERS = ("llama", "qwen2")  # by `model_type`; the others are encoders

_POOL_BATCHES = 50  # within which Trainer's sampler sorts by length
_MASKED_SHARE = 0.15
_LONGEST_INSTRUCTION = 1024  # in tokens, with its answer


@dataclass(frozen=True)
class Example:
    row: dict  # for loomtrain, which tokenizes it itself
    tokenized: dict  # for the peer
    targets: float  # positions that reach the head

    def __len__(self) -> int:
        return len(self.tokenized["input_ids"])


Batch = list[Example]


@dataclass(frozen=True)
class Schedule:
    """The batches of a warm-up, and of one timed round. Both rounds hold the same examples."""

    warm_up: list[Batch]
    own_round: list[Batch]  # shuffled
    peer_round: list[Batch]  # grouped by length, which spares the peer its padding


@dataclass(frozen=True)
class Workload:
    title: str
    recipe: str
    model: str
    kind: str  # as in `PeerJob`
    data: str  # the option of versus_trainer.py that names it
    batch: int
    peer_micro_batch: int  # loomtrain chooses its own, unless `overrides` say otherwise
    steps: int  # of a round
    block_length: int | None = None  # None if each row is an example, of any length
    overrides: tuple[str, ...] = ()  # that loomtrain needs to do the peer's work

    @property
    def ragged(self) -> bool:
        return self.block_length is None

    def schedule(self, location: str, steps: int) -> Schedule:
        """Read the data, and choose the batches for a round of that many steps."""
        rows = [row.values for row in Source(location).rows()]
        if self.ragged:
            return self._ragged_schedule(rows, steps)
        examples = islice(self._examples(rows), (1 + steps) * self.batch)
        warm_up, *timed = self._in_batches(examples)
        return Schedule([warm_up], own_round=timed, peer_round=timed)

    def flops(self, examples: list[Example]) -> float:
        """Count the matrix products that the gradients need.

        None are for padding, for hidden keys, or for positions that no loss reads.
        """
        config = transformers.AutoConfig.from_pretrained(self.model)
        width = config.hidden_size
        layers = config.num_hidden_layers
        if config.model_type in DECODERS:
            kv_width = width * config.num_key_value_heads // config.num_attention_heads
            mlp_matrices = 3
            visible_share = 0.5  # of the keys, since attention is causal
        else:
            kv_width = width
            mlp_matrices = 2
            visible_share = 1.0

        before_attention = width * (width + 2 * kv_width)
        after_attention = width * (width + mlp_matrices * config.intermediate_size)
        head = 0 if self.kind == "classifier" else width * config.vocab_size
        # What follows the last layer's attention is needed only for the targets.
        weights_for_a_token = layers * (before_attention + after_attention) - after_attention
        weights_for_a_target = after_attention + head
        flops_for_a_weight = 4 if self.kind == "lora" else 6  # a frozen weight has no gradient

        total = 0.0
        for example in examples:
            length = len(example)
            weights = length * weights_for_a_token + example.targets * weights_for_a_target
            total += flops_for_a_weight * weights
            total += 12 * layers * width * length**2 * visible_share
        return total

    def _ragged_schedule(self, rows: list[dict], steps: int) -> Schedule:
        generator = random.Random(0)
        generator.shuffle(rows)
        examples = islice(self._examples(rows), _POOL_BATCHES * self.batch)
        pool = self._in_batches(sorted(examples, key=len))

        # The round's batches are evenly spaced by length.
        peer_round = [pool[int((step + 0.5) * _POOL_BATCHES / steps)] for step in range(steps)]
        shuffled = generator.sample(examples_in(peer_round), steps * self.batch)
        # torch compiles for one length first, and for any length when it meets a second.
        warm_up = [pool[_POOL_BATCHES // 10 + 1], pool[_POOL_BATCHES // 4 + 1]]
        return Schedule(warm_up, self._in_batches(shuffled), peer_round)

    def _examples(self, rows: list[dict]) -> Iterator[Example]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        if self.kind == "causal":
            return _causal_examples(rows, tokenizer, self.block_length)
        if self.kind == "masked":
            return _masked_examples(rows, tokenizer, self.block_length)
        if self.kind == "classifier":
            return _labelled_examples(rows, tokenizer)
        return _instruction_examples(rows, tokenizer)

    def _in_batches(self, examples: Iterable[Example]) -> list[Batch]:
        examples = list(examples)
        firsts = range(0, len(examples), self.batch)
        return [examples[first : first + self.batch] for first in firsts]


def examples_in(batches: list[Batch]) -> list[Example]:
    return list(chain.from_iterable(batches))


def _blocks(rows: list[dict], tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    text = "".join(row["text"] for row in rows)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    for first in range(0, len(tokens) - length, length):
        yield tokens[first : first + length]


def _causal_examples(rows: list[dict], tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    for block in _blocks(rows, tokenizer, length):
        tokenized = {"input_ids": block, "labels": block}
        yield Example({"input_ids": block}, tokenized, targets=length - 1)


def _masked_examples(rows: list[dict], tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    text_length = length - 2  # between CLS and SEP
    for block in _blocks(rows, tokenizer, text_length):
        row = {"input_ids": [tokenizer.cls_token_id, *block, tokenizer.sep_token_id]}
        yield Example(row, tokenized=row, targets=_MASKED_SHARE * text_length)


def _labelled_examples(rows: list[dict], tokenizer: Tokenizer) -> Iterator[Example]:
    classes = sorted({row["label"] for row in rows})
    for row in rows:
        tokens = tokenizer(row["text"]).input_ids
        tokenized = {"input_ids": tokens, "label": classes.index(row["label"])}
        yield Example(row, tokenized, targets=1)


def _instruction_examples(rows: list[dict], tokenizer: Tokenizer) -> Iterator[Example]:
    for row in rows:
        parts = [part for part in (row["instruction"], row["context"]) if part]
        prompt = "\n\n".join(parts) + "\n"
        prompt_tokens = [tokenizer.bos_token_id, *tokenizer(prompt).input_ids]
        answer_tokens = [*tokenizer(row["response"]).input_ids, tokenizer.eos_token_id]
        tokens = prompt_tokens + answer_tokens
        if len(tokens) > _LONGEST_INSTRUCTION:
            continue
        labels = [IGNORE] * len(prompt_tokens) + answer_tokens
        yield Example(
            row={"prompt": prompt, "completion": row["response"]},
            tokenized={"input_ids": tokens, "labels": labels},
            targets=len(answer_tokens),
        )


WORKLOADS = {
    "llama": Workload(
        title="SmolLM2-135M, 2 x 1024",
        recipe="smollm2_135m",
        model=SMOLLM2,
        kind="causal",
        data="text",
        batch=2,
        peer_micro_batch=1,
        steps=1,
        block_length=1024,
        overrides=("data.micro_batch_size=1",),
    ),
    "masked": Workload(
        title="RoBERTa masked LM, 4 x 512",
        recipe="roberta_mlm",
        model="FacebookAI/roberta-base",
        kind="masked",
        data="text",
        batch=4,
        peer_micro_batch=4,
        steps=1,
        block_length=512,
    ),
    "classes": Workload(
        title="BERT on emotion, batch 32",
        recipe="bert_emotion",
        model="google-bert/bert-base-uncased",
        kind="classifier",
        data="emotion",
        batch=32,
        peer_micro_batch=32,
        steps=10,
    ),
    "lora": Workload(
        title="SmolLM2 LoRA on dolly, batch 8",
        recipe="sft_lora",
        model=SMOLLM2,
        kind="lora",
        data="dolly",
        batch=8,
        peer_micro_batch=8,
        steps=5,
        overrides=(
            f"model_alignment_strategy.peft.lora_rank={LORA['r']}",
            f"model_alignment_strategy.peft.lora_alpha={LORA['lora_alpha']}",
            f"model_alignment_strategy.peft.target_modules={json.dumps(LORA['target_modules'])}",
            "data.always_add_bos=true",  # the peer's rows have it
        ),
    ),
}
