"""The forms that a fine-tuning row can take, told apart by its columns."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from loomtrain.data.chat import columns, findings, tokenized_rows
from loomtrain.data.chat.conversation import Message
from loomtrain.data.chat.encoder import ChatEncoder, ChatSettings
from loomtrain.data.chat.fields import Fields
from loomtrain.data.chat.messages import (
    MESSAGE_COLUMNS,
    answer_messages,
    conversation_of,
    is_conversational,
    messages_in,
    prompt_messages,
    unquote,
)
from loomtrain.data.chat.pairs import PairMessages, pair_messages
from loomtrain.data.chat.prompt_parts import check_context
from loomtrain.data.chat.string_prompts import Route, StringPrompts
from loomtrain.data.chat.summary import ChatSummary, PromptForm
from loomtrain.data.chat.tokens import Segment, TokenizedChat, shared_length
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources.row import Row
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError, short_list


class ChatReader:
    """Turns the rows of one source into sequences, for SFT and for preference tuning."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        settings: ChatSettings,
        diagnostics: Diagnostics,
        require_tokenizer: Callable[[], Tokenizer],
    ) -> None:
        """Tokenized rows need no tokenizer. For any other, `require_tokenizer` then raises."""
        self._tokenizer = tokenizer
        self._settings = settings
        self._diagnostics = diagnostics
        self._require_tokenizer = require_tokenizer
        self._tokenized_ends: Counter[int] = Counter()  # control tokens that end tokenized answers

    def supervised(self, row: Row, room: int) -> list[TokenizedChat]:
        """Return the row's sequences, each an example. No more than `room` tokens will be kept."""
        with self.reading(row) as fields:
            return self._supervised(fields, room)

    def pair(self, row: Row) -> list[TokenizedChat]:
        """Return the row's chosen sequence and its rejected one."""
        with self.reading(row) as fields:
            return self._pair(fields)

    def is_control(self, token: int) -> bool:
        """Return whether a token is markup, such as BOS. Without a tokenizer, any may be."""
        return self._tokenizer is None or token in self.encoder.controls.added

    def summary(self) -> ChatSummary:
        """Return what the rows have shown. Call it after the last one."""
        if self._tokenizer is None:
            return ChatSummary()
        summary = self.encoder.summary
        # Only the commonest end counts: a row that came truncated can end in any token.
        for token, _ in self._tokenized_ends.most_common(1):
            summary.add_stop_token(token)
        return summary

    @cached_property
    def encoder(self) -> ChatEncoder:
        tokenizer = self._tokenizer or self._require_tokenizer()
        return ChatEncoder(tokenizer, self._settings, self._diagnostics)

    @cached_property
    def strings(self) -> StringPrompts:
        return StringPrompts(self.encoder)

    @contextmanager
    def reading(self, row: Row) -> Iterator[Fields]:
        """Give a row's fields, and afterwards report those that were not read."""
        fields = Fields(row, self._diagnostics, self._screen)
        try:
            yield fields
        except RecursionError as error:
            raise UserError(f"{row.location} is nested too deeply. Flatten it.") from error
        fields.report_unused()

    def _screen(self, text: str) -> str:
        return self.encoder.screen(text)  # so the encoder is not made before there is a text

    def _unquote(self, fields: Fields, column: str, only_answer: bool = False) -> None:
        if not self.encoder.settings.plain:
            unquote(fields, column, only_answer)

    def _supervised(self, fields: Fields, room: int) -> list[TokenizedChat]:
        # Tokens that do not say which of them are answers give way to texts that do.
        if columns.has_marked_tokens(fields):
            return self._count_ends(tokenized_rows.read_sequences(fields))

        message_column = fields.has(*MESSAGE_COLUMNS)
        if message_column:
            self._unquote(fields, message_column)
            return self._conversation(fields, messages_in(fields, message_column), room)
        answered = columns.prompt_and_answer(fields)
        if answered:
            prompt, answer = answered
            return self._prompt_and_answer(fields, prompt, answer, room)

        if fields.has("input_ids"):
            return self._count_ends(tokenized_rows.read_sequences(fields))
        if fields.has("segments"):
            return [self._whole_text(fields, _read_segments(fields))]
        if fields.has("text") and not fields.row.is_line:
            self._unquote(fields, "text")
            if isinstance(fields.peek("text"), list):
                return self._conversation(fields, messages_in(fields, "text"), room)
            return [self._whole_text(fields, [Segment(fields.text("text"), is_learned=True)])]
        raise _no_known_form(
            fields, "prompt and completion, instruction and response, input and output, or messages"
        )

    def _whole_text(self, fields: Fields, segments: list[Segment]) -> TokenizedChat:
        text = "".join(segment.text for segment in segments)
        self.encoder.summary.count_row(self.strings.form_of_whole_text(text))
        return self.encoder.from_texts(segments, fields.location)

    def _prompt_and_answer(
        self, fields: Fields, prompt: str, answer: str, room: int
    ) -> list[TokenizedChat]:
        self._unquote(fields, prompt)
        self._unquote(fields, answer, only_answer=True)
        check_context(fields, prompt)
        if is_conversational(fields, prompt, answer):
            asked = prompt_messages(fields, prompt)
            messages = asked + answer_messages(fields, answer)
            return self._conversation(fields, messages, room, first_learned=len(asked))

        route = self.strings.route(fields, prompt, answer)
        if route is not Route.TURNS:
            return self.strings.as_texts(fields, prompt, route, [answer], learns_history=True)
        messages = self.strings.as_turns(fields, prompt)
        messages.append(self.strings.answer_turn(fields, answer))
        return self._conversation(fields, messages, room)

    def _conversation(
        self, fields: Fields, messages: list[Message], room: int, first_learned: int = 0
    ) -> list[TokenizedChat]:
        self.encoder.summary.count_row(PromptForm.MESSAGES)
        conversation = conversation_of(fields, messages, first_learned)
        sequences = self.encoder.from_conversation(conversation, room)
        if len(sequences) > 1:
            fields.report(findings.SEVERAL_EXAMPLES)
        return sequences

    def _pair(self, fields: Fields) -> list[TokenizedChat]:
        sides = columns.sides_of_pair(fields)
        if not sides:
            return self._tokenized_pair(fields)

        prompt = columns.prompt_of_pair(fields)
        if prompt:
            self._unquote(fields, prompt)
        for side in sides:
            self._unquote(fields, side)
        if not prompt:
            return self._pair_without_prompt(fields, sides)

        if prompt == fields.has(*MESSAGE_COLUMNS):
            return self._conversational_pair(fields, prompt, sides)
        check_context(fields, prompt)
        if is_conversational(fields, prompt, *sides):
            return self._conversational_pair(fields, prompt, sides)

        route = self.strings.route(fields, prompt, sides[0])
        if route is not Route.TURNS:
            return self.strings.as_texts(fields, prompt, route, sides)
        asked = self.strings.as_turns(fields, prompt)
        answers = [[self.strings.answer_turn(fields, side)] for side in sides]
        return self._scored_answers(fields, PairMessages(asked, answers))

    def _tokenized_pair(self, fields: Fields) -> list[TokenizedChat]:
        if not columns.has_tokenized_pair(fields):
            raise _no_known_form(fields, "chosen and rejected, and usually a prompt")
        return self._count_ends([tokenized_rows.read_side(fields, side) for side in columns.SIDES])

    def _pair_without_prompt(self, fields: Fields, sides: list[str]) -> list[TokenizedChat]:
        """Read a pair whose prompt is the start that its sides have in common."""
        if is_conversational(fields, *sides):
            return self._conversational_pair(fields, None, sides)
        chosen, rejected = self.strings.as_texts(fields, "prompt", Route.OWN_FORM, sides)
        prompt_length = shared_length(chosen.tokens, rejected.tokens)
        chosen.is_answer[:prompt_length] = False
        rejected.is_answer[:prompt_length] = False
        return [chosen, rejected]

    def _conversational_pair(
        self, fields: Fields, prompt: str | None, sides: list[str]
    ) -> list[TokenizedChat]:
        return self._scored_answers(fields, pair_messages(fields, prompt, sides))

    def _scored_answers(self, fields: Fields, messages: PairMessages) -> list[TokenizedChat]:
        """Return a sequence for each side. Only the assistant's turns in its answer count."""
        self.encoder.summary.count_row(PromptForm.MESSAGES)
        pair = []
        for answer in messages.answers:
            conversation = conversation_of(fields, messages.asked + answer, len(messages.asked))
            sequences = self.encoder.from_conversation(conversation)
            if len(sequences) > 1:
                fields.report(findings.ONLY_LAST_ANSWER)
            pair.append(sequences[-1])
        return pair

    def _count_ends(self, sequences: list[TokenizedChat]) -> list[TokenizedChat]:
        """Count the control token that ends each tokenized answer, and pass the sequences on."""
        if self._tokenizer is None:
            return sequences
        for sequence in sequences:
            answer = sequence.tokens[sequence.is_answer]
            for token in answer[-2:].tolist():  # a line break may follow the end of a turn
                if token in self._tokenizer.control_tokens:
                    self._tokenized_ends[token] += 1
                    break
        return sequences


def _read_segments(fields: Fields) -> list[Segment]:
    given = fields.items("segments")
    if not given or not all(_is_segment(segment) for segment in given):
        raise UserError(
            f'{fields.location}: segments is not a list of {{"text": ..., "label": true or false}}.'
        )

    unused: set[str] = set()
    for segment in given:
        unused.update(f"'segments.{key}'" for key in segment if key not in ("text", "label"))
    if unused:
        fields.report(findings.UNUSED_COLUMNS, *sorted(unused))
    return [Segment(segment["text"], is_learned=bool(segment["label"])) for segment in given]


def _is_segment(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("text"), str) and value.get("label") in (0, 1)


def _no_known_form(fields: Fields, needed: str) -> UserError:
    if fields.row.is_line:
        return UserError(f"{fields.location} is plain text. Fine-tuning needs {needed}.")
    filled = short_list(name for name, value in fields.row.values.items() if value is not None)
    return UserError(
        f"{fields.location} has values in the columns {filled}. Fine-tuning needs {needed}."
    )
