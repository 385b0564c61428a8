"""Supervised fine-tuning: predict the answers."""

from collections.abc import Iterator
from typing import Any

from loomtrain.data.dialogue import Exchange, from_messages, from_texts, joined, messages_in
from loomtrain.data.readers import Row
from loomtrain.data.store import Columns
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError, some
from loomtrain.tasks.answering import AnsweringTask
from loomtrain.tasks.language import TokenLoss


class Sft(TokenLoss, AnsweringTask):
    @property
    def packs(self) -> bool:
        settings = self.config.model_alignment_strategy.sft
        return bool(settings and settings.packing)

    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, facts: dict[str, Any]) -> Iterator[Columns]:
        pack: list[Exchange] = []
        for row in rows:
            whole = _exchange(row, tokenizer, facts)
            kept = whole[: self.seq_length]
            facts["examples"] += 1
            facts["cut"] += len(whole.tokens) > self.seq_length
            if not kept.is_answer[1:].any():
                facts["unanswered"] += 1
                continue
            if pack and not (self.packs and sum(len(each.tokens) for each in [*pack, kept]) <= self.seq_length):
                yield joined(pack)
                pack = []
            pack.append(kept)
        if pack:
            yield joined(pack)


def _exchange(row: Row, tokenizer: Tokenizer, facts: dict[str, Any]) -> Exchange:
    def text(column: str) -> str:
        return row.text(column, "data.train_dir")

    if row.column("messages"):
        return from_messages(tokenizer, messages_in(row, "messages"), row.where, facts)
    if row.column("instruction") and (answer := row.column("response", "output")):
        context = row.column("context", "input")
        given = f"### Context\n{text(context)}\n\n" if context and row.values[context] else ""
        return from_texts(tokenizer, f"### Instruction\n{text('instruction')}\n\n{given}### Answer\n", text(answer))
    if (prompt := row.column("prompt", "input")) and (answer := row.column("completion", "output")):
        if not isinstance(row.values[prompt], list):
            return from_texts(tokenizer, text(prompt), text(answer))
        asked = messages_in(row, prompt)
        return from_messages(tokenizer, asked + messages_in(row, answer, "assistant"), row.where, facts, len(asked))
    raise UserError(
        f"{row.where} has the columns {some(row.values)}. Fine-tuning needs input and output, prompt and completion, "
        "instruction and response, or messages."
    )
