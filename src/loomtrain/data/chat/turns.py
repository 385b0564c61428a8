"""Finds one answer in what a chat template writes.

An answer is what the template adds to the prompt for that turn, so the template needs no markers.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace

from loomtrain.data.chat.conversation import REASONING_KEYS, Conversation, Message
from loomtrain.data.chat.renderer import ANSWER_MARK, QUESTION_MARK, Renderer, Unsuited
from loomtrain.data.diagnostics import Diagnostics

THINK_START = "<think>"
THINK_END = "</think>"

_LIKE_A_TOKEN = re.compile(r"<\|\w+\|>|<end_of_turn>")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True)
class Turn:
    """An answer, in the context that it is generated in."""

    context: str
    answer: str
    # The end of the generation prompt, if the template does not write it before this answer.
    unwritten: str = ""


@dataclass(frozen=True)
class AnswerFrame:
    """What a template writes around every answer."""

    heading: str  # opens an answer, in a template that has no generation prompt to do so
    trailer: str  # follows the last turn alone, such as an EOS after its end-of-turn token
    ends_turns: bool  # with an added token
    missing_token: str  # what ends them otherwise, if that is spelled like a token: <|im_end|>

    @classmethod
    def of(
        cls, renderer: Renderer, sample: Conversation, added_tokens: re.Pattern[str]
    ) -> "AnswerFrame":
        """Find it by rendering one round, with the system prompt and variables of `sample`."""
        has_named_templates = isinstance(renderer.hf.chat_template, dict)
        if not has_named_templates:  # one that is meant for tools may need some
            variables = {name: value for name, value in sample.variables.items() if name != "tools"}
            sample = replace(sample, variables=variables)

        system = [message for message in sample.messages[:1] if message["role"] == "system"]
        question = {"role": "user", "content": "?"}
        asked = [*system, question]
        answered = [*asked, {"role": "assistant", "content": ANSWER_MARK}]

        prompt = renderer.prompt(sample, asked)
        before_answer, _, closing = renderer.text(sample, answered).partition(ANSWER_MARK)
        _, _, continued = renderer.prompt(sample, [*answered, question]).partition(ANSWER_MARK)

        heading = ""
        has_generation_prompt = prompt != renderer.text(sample, asked)
        if not has_generation_prompt and before_answer.startswith(prompt):
            heading = before_answer.removeprefix(prompt)

        end_tokens = list(added_tokens.finditer(closing))
        trailer = _trailer(closing, continued, end_tokens, renderer.hf.eos_token)
        spelled_out = None if end_tokens else _LIKE_A_TOKEN.search(closing)
        missing_token = spelled_out.group() if spelled_out else ""
        return cls(heading, trailer, bool(end_tokens), missing_token)


def _trailer(closing: str, continued: str, end_tokens: list[re.Match[str]], eos: str | None) -> str:
    """Return what follows an answer's end token only when no other turn does.

    `closing` follows a conversation's last answer, and `continued` follows an earlier one.
    """
    if not end_tokens or continued.startswith(closing.rstrip()):
        return ""
    end_of_turn = end_tokens[0]
    for token in end_tokens:
        is_in_every_turn = continued.startswith(closing[: token.end()])
        if token.group() == eos and is_in_every_turn:
            end_of_turn = token
            break
    return closing[end_of_turn.end() :].strip()


@dataclass(frozen=True)
class _Request:
    """The place in a conversation at which the model is asked for an answer."""

    conversation: Conversation
    earlier: list[Message]
    prompt: str  # those messages and the generation prompt, as a server would write them

    @property
    def opens_reasoning(self) -> bool:
        return self.prompt.rstrip().endswith(THINK_START)

    @property
    def final_spaces(self) -> str:
        return self.prompt[len(self.prompt.rstrip()) :]

    def skips_opening(self, turn: Turn) -> bool:
        """Return whether the prompt opens the reasoning, and the turn's context does not."""
        return self.opens_reasoning and THINK_START in self.prompt[len(turn.context) :]


class TurnFinder:
    def __init__(
        self, renderer: Renderer, frame: AnswerFrame, diagnostics: Diagnostics, plain: bool
    ) -> None:
        """`plain` is data.prompt_form=plain, which adds to no answer."""
        self._renderer = renderer
        self._frame = frame
        self._diagnostics = diagnostics
        self._plain = plain

    def find(self, conversation: Conversation, number: int) -> Turn:
        """Return the message with that number as the model has to write it."""
        earlier = conversation.messages[:number]
        request = _Request(conversation, earlier, self._renderer.prompt(conversation, earlier))
        turn = self._with_reasoning_once(request, conversation.messages[number])

        context = turn.context
        answer = turn.answer
        unwritten = request.prompt[len(context) :].strip()
        if answer.startswith(self._frame.heading):
            context += self._frame.heading
            answer = answer.removeprefix(self._frame.heading)
        answer = answer.rstrip().removesuffix(self._frame.trailer).rstrip()
        return Turn(context, answer, unwritten)

    def _with_reasoning_once(self, request: _Request, message: Message) -> Turn:
        """Divide a turn so that the model writes its reasoning exactly once.

        Some templates cut the reasoning, and some add an empty one.
        """
        turn = self._divide(request, message)
        content = message.get("content", "")
        reasoning = _reasoning_of(message)

        adds_second_block = turn.answer.count(THINK_END) > content.count(THINK_END) > 0
        if not reasoning and adds_second_block:
            turn = self._with_reasoning_apart(request, message) or turn
        if request.opens_reasoning and reasoning and THINK_END not in content:
            content = f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n{content}"

        has_no_reasoning = THINK_END not in content + turn.answer
        if request.skips_opening(turn) and has_no_reasoning and not self._plain:
            # A server's prompt opens the reasoning, so an answer that has none must close it.
            self._diagnostics.use("data.prompt_form")
            return Turn(request.prompt, f"{request.final_spaces}{THINK_END}\n\n{turn.answer}")

        was_cut = THINK_END in content and THINK_END not in turn.answer
        if was_cut and not turn.context.rstrip().endswith(THINK_END):
            # The template is not shown the content, so that it cannot cut it.
            turn = self._divide(request, message | {"content": ANSWER_MARK})
            turn = Turn(turn.context, turn.answer.replace(ANSWER_MARK, content.strip()))

        if request.skips_opening(turn) and THINK_END in turn.answer:
            # The prompt has opened the reasoning, so the answer must not do so again.
            answer = turn.answer.lstrip().removeprefix(THINK_START)
            return Turn(request.prompt, answer.removeprefix(request.final_spaces))
        return turn

    def _with_reasoning_apart(self, request: _Request, message: Message) -> Turn | None:
        """Move the content's reasoning to a key of its own. Return None if that one is ignored."""
        content = message["content"].lstrip().removeprefix(THINK_START)
        reasoning, _, rest = content.partition(THINK_END)
        apart = message | {"reasoning_content": reasoning.strip(), "content": rest.lstrip()}
        turn = self._divide(request, apart)
        return turn if reasoning.strip() in turn.answer else None

    def _divide(self, request: _Request, message: Message) -> Turn:
        """Return as much of the prompt as the template writes before the message, and the rest."""
        prompt = request.prompt
        text = self._renderer.text(request.conversation, [*request.earlier, message])
        if text.startswith(prompt):
            return Turn(prompt, text.removeprefix(prompt))
        if not text.startswith(prompt.rstrip()):
            text = self._realigned(request, message, text)

        # Two different tags may start alike, so the context does not end inside one.
        context = _UNFINISHED_TAG.sub("", _shared_start(prompt, text))
        return Turn(context, text.removeprefix(context))

    def _realigned(self, request: _Request, message: Message, text: str) -> str:
        """Undo in `text` what the message has changed in the turns before it.

        The prompt and the text are lined up at a mark, put at the end of the last of those turns.
        """
        conversation = request.conversation
        *others, last = request.earlier
        marked = [*others, last | {"content": last.get("content", "") + QUESTION_MARK}]
        marked_prompt = self._renderer.prompt(conversation, marked)
        marked_text = self._renderer.text(conversation, [*marked, message])
        if QUESTION_MARK in marked_prompt and QUESTION_MARK in marked_text:
            _, _, prompt_end = marked_prompt.rpartition(QUESTION_MARK)
            _, _, text_end = marked_text.rpartition(QUESTION_MARK)
            if request.prompt.endswith(prompt_end):
                return request.prompt.removesuffix(prompt_end) + text_end

        # They cannot be lined up. That does no harm if they differ only after the earlier turns.
        earlier_text = self._renderer.text(conversation, request.earlier)
        if text.startswith(_shared_start(request.prompt, earlier_text)):
            return text
        raise Unsuited(
            f"{conversation.location}: the chat template does not write message "
            f"{len(request.earlier) + 1} after its prompt, so the answer cannot be told from the "
            "rest. Set data.chat_template to another."
        )


def _reasoning_of(message: Message) -> str:
    for key in REASONING_KEYS:
        if message.get(key):
            return str(message[key])
    return ""


def _shared_start(one: str, other: str) -> str:
    """Return the start that two texts have in common. It bisects, since they may be long."""

    def differs_at(position: int) -> bool:
        return not other.startswith(one[: position + 1])

    return one[: bisect_left(range(len(one)), True, key=differs_at)]
