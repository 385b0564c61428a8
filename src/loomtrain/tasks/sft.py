"""Supervised fine-tuning: predict the answers."""

from collections.abc import Iterator
from typing import Any

from loomtrain.data import Columns, Row, Tokenizer
from loomtrain.data.chat import TokenizedChat, from_messages, from_texts, messages_in, to_row
from loomtrain.data.token_cache import TRUNCATED
from loomtrain.errors import UserError, short_list
from loomtrain.tasks.chat_base import ChatTask
from loomtrain.tasks.lm_base import TokenLoss


class Sft(TokenLoss, ChatTask):
    @property
    def packs(self) -> bool:
        settings = self.config.model_alignment_strategy.sft
        return bool(settings and settings.packing)

    def encode(self, rows: Iterator[Row], tokenizer: Tokenizer, metadata: dict[str, Any]) -> Iterator[Columns]:
        pack: list[TokenizedChat] = []
        for row in rows:
            whole = _tokenize_row(row, tokenizer, metadata)
            kept = whole[: self.seq_length]
            metadata["examples"] += 1
            metadata[TRUNCATED] += len(whole.tokens) > self.seq_length
            if not kept.is_answer[1:].any():
                metadata["unanswered"] += 1
                continue
            if pack and not (self.packs and sum(len(each.tokens) for each in [*pack, kept]) <= self.seq_length):
                yield to_row(pack)
                pack = []
            pack.append(kept)
        if pack:
            yield to_row(pack)


def _tokenize_row(row: Row, tokenizer: Tokenizer, metadata: dict[str, Any]) -> TokenizedChat:
    def text(column: str) -> str:
        return row.text(column, "data.train_dir")

    if row.column("messages"):
        return from_messages(tokenizer, messages_in(row, "messages"), row.where, metadata)
    if row.column("instruction") and (answer := row.column("response", "output")):
        context = row.column("context", "input")
        given = f"### Context\n{text(context)}\n\n" if context and row.values[context] else ""
        return from_texts(tokenizer, f"### Instruction\n{text('instruction')}\n\n{given}### Answer\n", text(answer))
    if (prompt := row.column("prompt", "input")) and (answer := row.column("completion", "output")):
        if not isinstance(row.values[prompt], list):
            return from_texts(tokenizer, text(prompt), text(answer))
        asked = messages_in(row, prompt)
        return from_messages(tokenizer, asked + messages_in(row, answer, "assistant"), row.where, metadata, len(asked))
    raise UserError(
        f"{row.where} has the columns {short_list(row.values)}. Fine-tuning needs input and output, prompt and "
        "completion, instruction and response, or messages."
    )
