"""Prompts and answers to tokens, with labels on the answers alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loomtrain.data.batch import IGNORE
from loomtrain.data.sources.readers import LONGEST_ROW, Row, too_long
from loomtrain.data.token_cache import Columns
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class TokenizedChat:
    tokens: np.ndarray
    is_answer: np.ndarray

    def __getitem__(self, positions: Any) -> "TokenizedChat":
        return TokenizedChat(self.tokens[positions], self.is_answer[positions])


def to_row(chats: list[TokenizedChat]) -> Columns:
    """One stored row of several sequences. A label is the token itself where it is to be predicted."""
    tokens = np.concatenate([each.tokens for each in chats])
    labels = np.where(np.concatenate([each.is_answer for each in chats]), tokens, IGNORE)
    return {"tokens": tokens, "labels": labels, "lengths": np.array([len(each.tokens) for each in chats])}


def from_texts(tokenizer: Tokenizer, prompt: str, answer: str) -> TokenizedChat:
    """BOS, prompt, answer, EOS. The two texts are tokenized apart, so no token spans their border."""
    asked, answered = tokenizer.encode([prompt, answer])
    bos, eos = tokenizer.metadata["bos"], tokenizer.metadata["eos"]
    asked = [bos] * (bos is not None and asked[:1] != [bos]) + asked
    answered += [eos] * (eos is not None and answered[-1:] != [eos])
    return TokenizedChat(np.array(asked + answered, int), np.arange(len(asked) + len(answered)) >= len(asked))


def messages_in(row: Row, column: str, role: str | None = None) -> Messages:
    """With a `role`, a plain text counts as one message of it."""
    value = row.get(column, "data.train_dir")
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
        for each in value
    ):
        raise UserError(f'{row.where}: {column} is not a list of messages, each as {{"role": ..., "content": ...}}.')
    if sum(len(each["content"]) for each in value) > LONGEST_ROW:
        raise too_long(row.where)
    return value


def from_messages(
    tokenizer: Tokenizer, messages: Messages, where: str, metadata: dict[str, Any], first: int = 0
) -> TokenizedChat:
    """The answers are the assistant's turns from number `first` on, each with the token that ends it.

    They are found by rendering the conversation up to either end of each, so the template needs no markers.
    """
    if not tokenizer.hf.chat_template:
        raise UserError(f"{where} holds messages, and the tokenizer has no chat template. Set data.chat_template.")

    def rendered(count: int, prompt: bool = False) -> str:
        try:
            return tokenizer.hf.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template raises whatever it likes
            raise UserError(f"{where} does not suit the chat template: {error}") from error

    text = rendered(len(messages))
    encoding = tokenizer.hf(text, add_special_tokens=False, return_offsets_mapping=True)
    tokens, offsets = np.array(encoding["input_ids"], int), np.array(encoding["offset_mapping"]).reshape(-1, 2)
    is_answer = np.zeros(len(tokens), bool)
    for turn in range(max(first, 1), len(messages)):
        if messages[turn]["role"] == "assistant":
            before, through = rendered(turn, prompt=True), rendered(turn + 1).rstrip()
            if not (text.startswith(through) and through.startswith(before.rstrip())):
                raise UserError(
                    f"{where}: the chat template rewrites earlier turns, so the answers cannot be told from the rest. "
                    "Set data.chat_template to one that only appends."
                )
            # A template that has no generation prompt writes the turn's heading with the answer.
            content = through.find(messages[turn]["content"].strip(), len(before.rstrip()))
            start = content if before == rendered(turn) and content >= 0 else min(len(before), len(through))
            is_answer |= (offsets[:, 1] > start) & (offsets[:, 0] < len(through))
    if not is_answer.any():
        return TokenizedChat(tokens, is_answer)
    last, eos = np.flatnonzero(is_answer)[-1], tokenizer.metadata["eos"]
    if int(tokens[last]) in tokenizer.hf.added_tokens_decoder or eos is None:
        metadata["stop"] = int(tokens[last])
        return TokenizedChat(tokens, is_answer)
    # Without an EOS the model would never stop.
    return TokenizedChat(np.append(tokens[: last + 1], eos), np.append(is_answer[: last + 1], True))
