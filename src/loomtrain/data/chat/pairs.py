"""A preference pair of conversations: what was asked, and where its two sides part."""

from dataclasses import dataclass

from loomtrain.data.chat import findings
from loomtrain.data.chat.conversation import Message
from loomtrain.data.chat.fields import Fields
from loomtrain.data.chat.messages import answer_messages, prompt_messages


@dataclass(frozen=True)
class PairMessages:
    asked: list[Message]  # all that both sides begin with
    answers: list[list[Message]]  # the rest of the chosen side, and of the rejected one


def pair_messages(fields: Fields, prompt: str | None, sides: list[str]) -> PairMessages:
    asked = prompt_messages(fields, prompt) if prompt else []
    chosen, rejected = [answer_messages(fields, side) for side in sides]
    shared = _shared_messages(chosen, rejected)

    # The sides may be whole conversations. Then their prompt must not be written twice.
    if asked and shared and shared[0]["role"] in ("system", "user"):
        if asked[-1] in shared:
            asked = _up_to_any_of(asked, shared)
        elif asked[-1]["role"] == "user":
            fields.report(findings.UNUSED_COLUMNS, repr(prompt))
            asked = []
    return PairMessages(asked + shared, [chosen[len(shared) :], rejected[len(shared) :]])


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Return the messages that both sides begin with. Each keeps its last one for itself."""
    shared = []
    for message, counterpart in zip(chosen[:-1], rejected[:-1], strict=False):
        if message != counterpart:
            break
        shared.append(message)
    return shared


def _up_to_any_of(messages: list[Message], others: list[Message]) -> list[Message]:
    for number, message in enumerate(messages):
        if message in others:
            return messages[:number]
    return messages
