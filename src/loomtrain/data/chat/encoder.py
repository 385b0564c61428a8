"""Prompts and answers to tokens, with labels on the answers alone."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from loomtrain.config.schema.data import Data
from loomtrain.data.chat.control_tokens import ControlTokens, has_marks, marked_as_text
from loomtrain.data.chat.conversation import Conversation
from loomtrain.data.chat.markup import Markup
from loomtrain.data.chat.renderer import Renderer
from loomtrain.data.chat.summary import ChatSummary
from loomtrain.data.chat.template import ChatTemplate
from loomtrain.data.chat.tokens import Segment, TokenizedChat, Transcript, shared_length
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.location import Location
from loomtrain.data.sources.row import has_lone_surrogate
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.errors import UserError

_NEAR = 32  # characters on either side of a border that can bear on the tokens there


@dataclass(frozen=True)
class ChatSettings:
    """The keys under `data` that decide how a row becomes tokens."""

    variables: dict[str, Any]  # for the chat template
    always_add_bos: bool
    split_special: bool
    plain: bool  # strings stay clear of the chat template

    @classmethod
    def of(cls, data: Data) -> "ChatSettings":
        return cls(
            variables=data.chat_template_kwargs or {},
            always_add_bos=data.always_add_bos,
            split_special=data.split_special_tokens,
            plain=data.prompt_form == "plain",
        )


@dataclass(frozen=True)
class _Encoding:
    tokens: list[int]
    answers: list[range]  # among the tokens

    @property
    def chat(self) -> TokenizedChat:
        is_answer = np.zeros(len(self.tokens), bool)
        for answer in self.answers:
            is_answer[answer.start : answer.stop] = True
        return TokenizedChat(np.array(self.tokens, int), is_answer)

    @property
    def answer_ends(self) -> list[int]:
        return [min(answer.stop, len(self.tokens)) for answer in self.answers if answer]


class ChatEncoder:
    """Tokenizes texts and conversations, for training and for `predict` alike."""

    def __init__(
        self, tokenizer: Tokenizer, settings: ChatSettings, diagnostics: Diagnostics
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.diagnostics = diagnostics
        self.summary = ChatSummary()
        self.controls = ControlTokens(tokenizer)
        self.eos_text: str = tokenizer.hf.eos_token or ""
        self._eos = tokenizer.info.eos
        self._templates: dict[str, ChatTemplate] = {}  # by their source

    @cached_property
    def markup(self) -> Markup:
        return Markup.of(self.tokenizer.hf, self.settings.variables, self.controls.added_pattern)

    def starts_with_control_token(self, text: str) -> bool:
        if self.settings.split_special:
            return False
        return self.controls.pattern.match(text.lstrip()) is not None

    def reads_as_text(self, markup: str) -> bool:
        """Return whether in a user's text this would not give the control tokens that it spells."""
        return self.settings.split_special and self.controls.pattern.search(markup) is not None

    def screen(self, text: str) -> str:
        """Mark the control tokens in a user's text as ordinary text, or else count them.

        Each text goes through here before a template mixes its own control tokens with them.
        """
        self.diagnostics.use("data.split_special_tokens")
        return self.controls.pattern.sub(self._screen_token, text)

    def _screen_token(self, found: re.Match[str]) -> str:
        name = found.group()
        if self.settings.split_special and self.controls.can_be_text(name):
            return marked_as_text(name)
        self.diagnostics.control_tokens[name] += 1
        return name

    def from_texts(
        self, segments: list[Segment], location: Location, before: list[int] | None = None
    ) -> TokenizedChat:
        """Tokenize the joined text, and end an answer with EOS.

        It begins with `before`, or else with what the tokenizer starts a text with.
        """
        if before is None:
            before = self.tokenizer.start_tokens(self.settings.always_add_bos)
            self.diagnostics.use("data.always_add_bos")
        for segment in segments:
            _refuse_surrogates(segment.text, location)

        *prompt, last = segments
        if prompt and not self._can_join(prompt[-1].text, last.text):
            chat = self._joined(prompt).followed_by(self._joined([last]))
        else:
            chat = self._joined(segments)

        has_start = chat.tokens[: len(before)].tolist() == before
        opening = [] if has_start else before
        closing = []
        if last.is_learned and self._eos is not None:
            has_eos = chat.tokens[chat.is_answer][-1:].tolist() == [self._eos]
            closing = [] if has_eos else [self._eos]
        return chat.framed(opening, closing)

    def from_rendered(self, prompt: str, answer: str | None) -> TokenizedChat:
        """Tokenize a prompt that holds the chat template's markup already.

        The template's start and end are added where they are missing.
        """
        bos = self.markup.start.rstrip()
        if not prompt.startswith(bos):
            start = bos if prompt.startswith(" ") else self.markup.start
            prompt = start + prompt
        if answer is None:
            return self._joined([Segment(prompt, is_learned=False)])

        end = self.markup.end
        closings = tuple(closing for closing in (end.strip(), self.eos_text) if closing)
        if answer.rstrip().endswith(closings):
            answer = answer.rstrip()
        else:
            answer += end
        text = prompt + answer
        transcript = Transcript(text, [range(len(prompt), len(text))])
        return self._with_stop_token(transcript, ends_turns=bool(end))

    def from_conversation(
        self, conversation: Conversation, room: int | None = None
    ) -> list[TokenizedChat]:
        """Tokenize a conversation. Answers that start after `room` tokens may be left unmarked."""
        if not conversation.messages:
            return [self._joined([])]

        def fits(prompt: str) -> bool:
            if not room:
                return True
            _refuse_surrogates(prompt, conversation.location)
            return len(self.controls.encode(prompt)) < room

        conversation = self._with_variables(conversation)
        template = self._template_for(conversation)
        chats = []
        for transcript in template.transcripts(conversation, fits):
            _refuse_surrogates(transcript.text, conversation.location)
            chats.append(self._with_stop_token(transcript, template.frame.ends_turns))
        return chats

    def prompt_for(self, conversation: Conversation) -> TokenizedChat:
        """Tokenize a conversation as the context of the assistant's next message."""
        if not conversation.messages:
            return self._joined([])
        conversation = self._with_variables(conversation)
        text = self._template_for(conversation).prompt(conversation)
        _refuse_surrogates(text, conversation.location)
        return self._joined([Segment(text, is_learned=False)])

    def _with_variables(self, conversation: Conversation) -> Conversation:
        return replace(conversation, variables=self.settings.variables | conversation.variables)

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        """Return the tokenizer's template. It may have a second one for rows with tools."""
        hf = self.tokenizer.hf
        try:
            source = hf.get_chat_template(tools=conversation.variables.get("tools"))
        except ValueError as error:
            lack = "no default chat template" if hf.chat_template else "no chat template"
            raise UserError(
                f"{conversation.location} is a conversation, and the tokenizer has {lack}. "
                "Set data.chat_template."
            ) from error

        if source not in self._templates:
            self._templates[source] = ChatTemplate(
                Renderer(hf, source),
                conversation,
                self.controls.added_pattern,
                self.diagnostics,
                self.settings.plain,
            )
            self.diagnostics.use("data.chat_template", "data.chat_template_kwargs")
        return self._templates[source]

    def _with_stop_token(self, transcript: Transcript, ends_turns: bool) -> TokenizedChat:
        """Tokenize a transcript, and add EOS if its last answer ends in no stop token.

        Without one, the model would never stop.
        """
        encoding = self._encode(transcript)
        ends = encoding.answer_ends
        is_stopped = True  # until there is an answer
        for end in ends:
            token = encoding.tokens[end - 1]
            is_stopped = token == self._eos or (ends_turns and token in self.controls.added)
            if is_stopped:
                self.summary.add_stop_token(token)

        if is_stopped or self._eos is None:
            return encoding.chat
        return encoding.chat[: ends[-1]].framed([], [self._eos])

    def _can_join(self, prompt: str, answer: str) -> bool:
        """Return False where two words of a whole-word vocabulary would make an unknown one."""
        unknown = self._unknown_token
        if unknown is None:
            return True
        prompt = prompt[-_NEAR:]
        answer = answer[:_NEAR]
        joined = self.controls.encode(prompt + answer)
        apart = self.controls.encode(prompt) + self.controls.encode(answer)
        return joined.count(unknown) <= apart.count(unknown)

    @cached_property
    def _unknown_token(self) -> int | None:
        hf = self.tokenizer.hf
        name = hf.unk_token
        if not name and hf.is_fast:  # its model may have one, though a Unigram has no such field
            name = getattr(hf.backend_tokenizer.model, "unk_token", None)
        return hf.convert_tokens_to_ids(name) if name else None

    def _joined(self, segments: list[Segment]) -> TokenizedChat:
        return self._encode(Transcript.of(segments)).chat

    def _encode(self, transcript: Transcript) -> _Encoding:
        """Tokenize the text whole. A token that spans the start of an answer belongs to it."""
        if self.tokenizer.hf.is_fast and not has_marks(transcript.text):
            return self._encode_with_offsets(transcript)
        return self._encode_by_prefixes(transcript)

    def _encode_with_offsets(self, transcript: Transcript) -> _Encoding:
        text = transcript.text
        result = self.tokenizer.hf(text, add_special_tokens=False, return_offsets_mapping=True)
        token_starts, token_ends = np.array(result["offset_mapping"]).reshape(-1, 2).T

        answers = []
        for characters in transcript.answers:
            first = token_ends.searchsorted(characters.start, "right")
            # Trimmed offsets put a token of white space at the very end of the text.
            side = "right" if characters.stop == len(text) else "left"
            stop = token_starts.searchsorted(characters.stop, side)
            answers.append(range(first, stop))
        return _Encoding(result["input_ids"], answers)

    def _encode_by_prefixes(self, transcript: Transcript) -> _Encoding:
        """Find the answers without offsets, by tokenizing the text up to each of their edges."""
        text = transcript.text
        tokens = self.controls.encode(text)
        answers = []
        for characters in transcript.answers:
            first = shared_length(self.controls.encode(text[: characters.start]), tokens)
            stop = len(self.controls.encode(text[: characters.stop]))
            answers.append(range(first, stop))
        return _Encoding(tokens, answers)


def _refuse_surrogates(text: str, location: Location) -> None:
    if has_lone_surrogate(text):
        raise UserError(f"{location} has half of a surrogate pair. Remove that \\u escape.")
