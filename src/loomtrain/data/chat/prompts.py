"""What a model is asked for a row: the tokens that precede its answer in training."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from loomtrain.config.schema import Data
from loomtrain.data.chat import columns, findings
from loomtrain.data.chat.conversation import Message
from loomtrain.data.chat.encoder import ChatSettings
from loomtrain.data.chat.exported_template import was_trained_on_prompts
from loomtrain.data.chat.fields import Fields
from loomtrain.data.chat.messages import (
    MESSAGE_COLUMNS,
    conversation_of,
    drop_last_answer,
    is_conversational,
    prompt_messages,
    unquote,
)
from loomtrain.data.chat.pairs import pair_messages
from loomtrain.data.chat.prompt_parts import check_context
from loomtrain.data.chat.reader import ChatReader
from loomtrain.data.chat.string_prompts import Route
from loomtrain.data.chat.tokens import Segment, TokenizedChat
from loomtrain.data.diagnostics import Diagnostics, Finding
from loomtrain.data.sources.row import LONGEST_ROW, Row
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError

# A row without a value in any of these, or in `data.text_column`, has no prompt.
INPUT_COLUMNS = (
    *MESSAGE_COLUMNS,
    *columns.PROMPT_COLUMNS,
    "text",
    "segments",
    "input_ids",
    "chosen",
    "chosen_response",
    "chosen_ids",
    "chosen_input_ids",
)

_UNREAD_CONTEXT = Finding(
    "unread-context",
    "{rows}, {names} is not read beside a prompt. To give it to the model, rename the prompt's "
    "column to `instruction`.",
)
# Of what fine-tuning finds in a row, only this bears on its prompt.
_PASSED_ON = {findings.FIXED_DATE: findings.FIXED_DATE, findings.UNREAD_CONTEXT: _UNREAD_CONTEXT}


class PromptReader:
    """Reads the prompt of any row that fine-tuning reads, with its answer or without."""

    def __init__(
        self, tokenizer: Tokenizer, data: Data, form: str | None, asks_by_default: bool
    ) -> None:
        """`form` is the user's choice of how a string is asked.

        Without one, `asks_by_default` says whether a plain text is a question or a start to
        continue, unless the model's own files tell.
        """
        self._tokenizer = tokenizer
        self._text_column = data.text_column
        self._form = form
        trained_on_prompts = was_trained_on_prompts(tokenizer)
        self._was_fine_tuned = trained_on_prompts is not None
        self._asks_plain_texts = trained_on_prompts if self._was_fine_tuned else asks_by_default

        self._found = Diagnostics()
        # However the run was set, the exported chat template writes the form that it trained.
        settings = replace(ChatSettings.of(data), plain=False)
        self._chats = ChatReader(tokenizer, settings, self._found, lambda: tokenizer)
        self._encoder = self._chats.encoder
        self._strings = self._chats.strings

    def tokens(self, row: Row, diagnostics: Diagnostics) -> list[int]:
        self._found.findings.clear()
        with self._chats.reading(row) as fields:
            prompt = self._prompt(fields)
        for found in self._found.findings.values():
            if found.finding in _PASSED_ON:
                diagnostics.report(_PASSED_ON[found.finding], row.location, *found.names)
        return prompt.tokens.tolist()

    def _prompt(self, fields: Fields) -> TokenizedChat:
        """Choose among the row's columns in the order that `ChatReader` does."""
        if self._text_column != "text" and fields.has(self._text_column):
            return self._of_column(fields, self._text_column)
        sides = columns.sides_of_pair(fields)
        if sides:
            return self._of_pair(fields, sides)
        if columns.has_marked_tokens(fields):
            return self._before_last_answer(fields.row)

        if fields.has(*MESSAGE_COLUMNS):
            return self._of_column(fields, *MESSAGE_COLUMNS)
        answered = columns.prompt_and_answer(fields)
        if answered:
            prompt, answer = answered
            return self._of_column(fields, prompt, answer=answer)
        if fields.has(*columns.PROMPT_COLUMNS):
            _refuse_two_prompts(fields)
            return self._of_column(fields, *columns.PROMPT_COLUMNS)

        if columns.has_tokenized_pair(fields):
            chosen, _ = self._chats.pair(fields.row)
            return _before_answer(chosen, last=False)
        if fields.has("input_ids", "segments"):
            return self._before_last_answer(fields.row)
        if not fields.has("text"):
            fields.row.text(self._text_column, "data.text_column")  # which raises
        return self._of_column(fields, "text")

    def _before_last_answer(self, row: Row) -> TokenizedChat:
        """Read a row whose prompt is known only as what is not learned of it."""
        *_, last_sequence = self._chats.supervised(row, room=LONGEST_ROW)
        return _before_answer(last_sequence, last=True)

    def _of_pair(self, fields: Fields, sides: list[str]) -> TokenizedChat:
        prompt = columns.prompt_of_pair(fields)
        for column in filter(None, [prompt, *sides]):
            unquote(fields, column)
        if prompt is None:
            if is_conversational(fields, *sides):
                return self._of_messages(fields, pair_messages(fields, None, sides).asked)
            chosen, _ = self._chats.pair(fields.row)
            return _before_answer(chosen, last=False)

        if prompt == fields.has(*MESSAGE_COLUMNS) or is_conversational(fields, prompt, *sides):
            with suppress(UserError):  # sides that cannot be read add nothing to the prompt
                return self._of_messages(fields, pair_messages(fields, prompt, sides).asked)
        return self._of_column(fields, prompt, answer=sides[0])

    def _of_column(self, fields: Fields, *names: str, answer: str | None = None) -> TokenizedChat:
        """Read the first of these columns that the row has. The column `answer` goes with it."""
        column = fields.has(*names)
        assert column
        unquote(fields, column)
        if column == fields.has(*MESSAGE_COLUMNS) or is_conversational(fields, column):
            if not answer:  # the model gives one in place of the row's own
                drop_last_answer(fields, column)
            return self._of_messages(fields, prompt_messages(fields, column))

        if self._form == "instruction" and column != fields.has("question"):
            text = fields.peek(column)
            fields.put(column, None)
            fields.put("instruction", text)
            column = "instruction"
        if self._is_continued(fields, column):
            return self._of_document(fields, column)

        check_context(fields, column)
        route = self._route(fields, column, answer)
        if route is Route.TURNS:
            return self._of_messages(fields, self._strings.as_turns(fields, column))
        [prompt] = self._strings.as_texts(fields, column, route, answers=[])
        return prompt

    def _is_continued(self, fields: Fields, column: str) -> bool:
        """Tell whether a string is the start of a text, and no prompt."""
        if any(column == fields.has(name) for name in columns.PROMPT_COLUMNS):
            return False
        if self._form is None:
            return not self._asks_plain_texts
        return self._form == "text" and not self._was_fine_tuned

    def _route(self, fields: Fields, column: str, answer: str | None) -> Route:
        if self._form not in (None, "messages"):
            return Route.OWN_FORM
        if self._form == "messages" and not self._tokenizer.hf.chat_template:
            return Route.TURNS  # which names the fix
        return self._strings.route(fields, column, answer)

    def _of_document(self, fields: Fields, column: str) -> TokenizedChat:
        """Read a text that is to be continued. It begins as the model's training texts did."""
        was_pretrained = not (self._was_fine_tuned or self._encoder.settings.always_add_bos)
        before = self._tokenizer.info.before if was_pretrained else None
        text = Segment(fields.text(column), is_learned=False)
        return self._encoder.from_texts([text], fields.location, before)

    def _of_messages(self, fields: Fields, messages: list[Message]) -> TokenizedChat:
        return self._encoder.prompt_for(conversation_of(fields, messages))


def _refuse_two_prompts(fields: Fields) -> None:
    """In training, the name of the answer's column chooses between these. This row has none."""
    instruction = fields.has("instruction", "question")
    prompt = fields.has("prompt")
    if instruction and prompt:
        raise UserError(
            f"{fields.location} has both {instruction!r} and {prompt!r}. Name the one that the "
            f"model was trained on: data.text_column={instruction} or data.text_column={prompt}"
        )


def _before_answer(chat: TokenizedChat, last: bool) -> TokenizedChat:
    """Return what precedes the first or the last answer. A text that has no prompt stays whole."""
    starts = 1 + np.flatnonzero(chat.is_answer[1:] & ~chat.is_answer[:-1])
    if not len(starts):
        return chat
    return chat[: starts[-1] if last else starts[0]]
