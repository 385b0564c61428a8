"""A conversation as its chat template writes it, each answer in the context it is generated in."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from loomtrain.data.chat import findings
from loomtrain.data.chat.conversation import Conversation, as_json, functions_called
from loomtrain.data.chat.omissions import OmissionCheck
from loomtrain.data.chat.renderer import FIXED_DAY, Renderer, Unsuited
from loomtrain.data.chat.tokens import Transcript
from loomtrain.data.chat.turns import AnswerFrame, Turn, TurnFinder
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources.row import decoded
from loomtrain.errors import UserError

MOST_ANSWERS = 500  # in a conversation: for each, all that precedes it is rendered again

_FEW_ANSWERS = 8  # for no more, it is not worth finding out which ones truncation removes

Written = TypeVar("Written")
Fits = Callable[[str], bool]  # tells whether a prompt leaves room for an answer


class ChatTemplate:
    def __init__(
        self,
        renderer: Renderer,
        sample: Conversation,
        added_tokens: re.Pattern[str],
        diagnostics: Diagnostics,
        plain: bool,
    ) -> None:
        """`sample` is any conversation that it is to write. `plain` is data.prompt_form=plain."""
        self.frame = AnswerFrame.of(renderer, sample, added_tokens)
        self._renderer = renderer
        self._diagnostics = diagnostics
        self._finder = TurnFinder(renderer, self.frame, diagnostics, plain)

    def transcripts(self, conversation: Conversation, fits: Fits) -> list[Transcript]:
        """Write the conversation: as one transcript, unless the template rewrites earlier turns."""
        closing = self.frame.missing_token
        if closing:
            self._diagnostics.report(findings.CLOSING_IS_TEXT, conversation.location, closing)
        return self._in_suitable_spelling(conversation, partial(self._transcripts_of, fits=fits))

    def prompt(self, conversation: Conversation) -> str:
        """Write the conversation, and all that the template puts before the next answer."""

        def write(spelling: Conversation, whole_text: str) -> str:
            return self._renderer.prompt(spelling, spelling.messages) + self.frame.heading

        return self._in_suitable_spelling(conversation, write)

    def _in_suitable_spelling(
        self, conversation: Conversation, write: Callable[[Conversation, str], Written]
    ) -> Written:
        """Write the first spelling of the conversation's tool calls that the template takes.

        `write` gets that spelling, and its whole text.
        """
        if self._renderer.prints_date:
            day = FIXED_DAY.date().isoformat()
            self._diagnostics.report(findings.FIXED_DATE, conversation.location, day)

        errors = []
        for spelling in conversation.spellings():
            try:
                whole_text = self._renderer.text(spelling, spelling.messages)
                if self._takes_arguments(spelling):
                    return write(spelling, whole_text)
            except Unsuited as error:
                errors.append(error)
        raise errors[-1]

    def _takes_arguments(self, conversation: Conversation) -> bool:
        """Return whether the template takes the tool calls' arguments as they are spelled here.

        One that expects an object raises no error for a string, but writes something else.
        """
        objects = [decoded(arguments) for arguments in _string_arguments(conversation)]
        if not objects:
            return True
        with_objects = conversation.with_arguments(decoded)
        try:
            text = self._renderer.text(conversation, with_objects.messages)
        except Unsuited:
            return True

        for value in objects:
            if str(value) != as_json(value) and str(value) in text:
                return True  # it prints an object as Python does, so it expects a string
        with_strings = with_objects.with_arguments(as_json)
        return text == self._renderer.text(conversation, with_strings.messages)

    def _transcripts_of(
        self, conversation: Conversation, whole_text: str, fits: Fits
    ) -> list[Transcript]:
        answers = self._answers_within_reach(conversation, fits)
        omissions = OmissionCheck(
            conversation, answers, self._finder, self._renderer.words, self._diagnostics
        )
        transcripts: list[Transcript] = []
        for answer in answers:
            turn = self._finder.find(conversation, answer)
            omissions.check(answer, turn)
            if omissions.has_something_to_learn(answer, turn):
                _add_turn(transcripts, turn)

        if not transcripts:
            return [Transcript(whole_text, answers=[])]
        if whole_text.startswith(transcripts[-1].text):
            transcripts[-1] = replace(transcripts[-1], text=whole_text)
        return transcripts

    def _answers_within_reach(self, conversation: Conversation, fits: Fits) -> list[int]:
        """Return the numbers of the answers, up to the first one that truncation removes."""

        def starts_too_late(answer: int) -> bool:
            return not fits(self._renderer.prompt(conversation, conversation.messages[:answer]))

        answers = conversation.learned[: MOST_ANSWERS + 1]
        if len(answers) > _FEW_ANSWERS and starts_too_late(answers[-1]):
            first_too_late = bisect_left(answers, True, key=starts_too_late)
            return answers[: first_too_late + 1]
        if len(answers) > MOST_ANSWERS:
            raise UserError(
                f"{conversation.location} is past the limit of {MOST_ANSWERS} answers a "
                "conversation. Split it."
            )
        return answers


def _string_arguments(conversation: Conversation) -> list[str]:
    strings = []
    for message in conversation.messages:
        for function in functions_called(message):
            if isinstance(function.get("arguments"), str):
                strings.append(function["arguments"])
    return strings


def _add_turn(transcripts: list[Transcript], turn: Turn) -> None:
    """Extend the last transcript if the turn follows on from it, and else start another."""
    text = turn.context + turn.answer
    answer = range(len(turn.context), len(text))
    if transcripts and turn.context.startswith(transcripts[-1].text):
        transcripts[-1] = Transcript(text, [*transcripts[-1].answers, answer])
    else:
        transcripts.append(Transcript(text, [answer]))
