"""Messages, from the many ways that data sets spell them to the one that chat templates read."""

from typing import Any

from loomtrain.data.chat import findings
from loomtrain.data.chat.conversation import (
    REASONING_KEYS,
    Conversation,
    Message,
    as_json,
    in_openai_form,
)
from loomtrain.data.chat.fields import Fields
from loomtrain.data.chat.prompt_parts import contexts, history, system_prompt
from loomtrain.data.chat.quoted_messages import quoted_messages
from loomtrain.data.sources.row import decoded
from loomtrain.errors import UserError

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "ipython",
}
_KEY_ALIASES = {"role": "from", "content": "value", "tool_calls": "function_call"}
_WEIGHT_KEYS = ("weight", "train", "training")  # 0 or false: the turn is not learned
_WEIGHTS_AS_TEXT = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
# This key marks a turn that is not learned, until `conversation_of` removes it.
_UNLEARNED = "\0unlearned"


def conversation_of(fields: Fields, messages: list[Message], first: int = 0) -> Conversation:
    """Add the row's system prompt and tools to the messages.

    The answers are the assistant's turns from number `first` on.
    """
    system = _separate_system_prompt(fields, messages)
    if system:
        messages = [{"role": "system", "content": system}, *messages]
        first += 1

    learned = []
    for number, message in enumerate(messages):
        if number < first or message["role"] != "assistant" or _UNLEARNED in message:
            continue
        if number == 0:
            fields.report(findings.ASSISTANT_OPENS)
        else:
            learned.append(number)
    if len(messages) > 1 and messages[-1]["role"] not in _ROLES:
        fields.report(findings.UNKNOWN_LAST_ROLE, repr(messages[-1]["role"]))

    unmarked = [_without_mark(message) for message in messages]
    return Conversation(unmarked, learned, _template_variables(fields), fields.location)


def _separate_system_prompt(fields: Fields, messages: list[Message]) -> str:
    """Return the system prompt in the row's own column, unless the messages begin with one."""
    if not messages or messages[0]["role"] != "system":
        return system_prompt(fields)
    if fields.peek("system") == messages[0].get("content"):
        fields.take("system")  # it only repeats the message, so it is not named as unused
    return ""


def _without_mark(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != _UNLEARNED}


def _template_variables(fields: Fields) -> dict[str, Any]:
    tools = fields.items("tools", "functions")
    documents = fields.items("documents")
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError(
            f"{fields.location}: tools is not a list of JSON objects. Give each tool's schema."
        )

    variables = dict(fields.mapping("chat_template_kwargs"))
    if tools:
        variables["tools"] = tools
    if documents:
        variables["documents"] = documents
    return variables


def is_conversational(fields: Fields, *columns: str) -> bool:
    """Return whether any of these columns holds messages, as opposed to a text."""
    return any(isinstance(fields.peek(column), list | dict) for column in columns)


def unquote(fields: Fields, column: str, only_answer: bool = False) -> None:
    """Have a column that holds messages in a string read as those messages.

    With `only_answer` they must begin with the assistant's, since a whole dialogue may be the very
    text that was asked for.
    """
    messages = quoted_messages(fields.peek(column))
    if not messages:
        return
    if only_answer and not _is_assistants(messages[0]):
        return
    fields.put(column, messages)
    fields.diagnostics.use("data.prompt_form")


def prompt_messages(fields: Fields, column: str) -> list[Message]:
    """Read a prompt as messages. A text is the user's, and follows the row's history."""
    if is_conversational(fields, column) or column == fields.has(*MESSAGE_COLUMNS):
        return messages_in(fields, column)
    earlier = history_messages(fields)
    context = contexts(fields, column)
    question = "\n".join([fields.text(column), *context])
    return [*earlier, {"role": "user", "content": question}]


def drop_last_answer(fields: Fields, column: str) -> None:
    """Have a conversation read without its last message, if that is the assistant's."""
    given = decoded(fields.peek(column))
    if not isinstance(given, list) or not given:
        return
    last = decoded(given[-1])
    if isinstance(last, dict) and _is_assistants(last):
        fields.put(column, given[:-1])


def _is_assistants(given: dict[str, Any]) -> bool:
    speaker = str(given.get("role") or given.get("from"))
    return _ROLES.get(speaker.strip().casefold()) == "assistant"


def history_messages(fields: Fields) -> list[Message]:
    messages = []
    for earlier in history(fields):
        messages.append({"role": "user", "content": earlier.question})
        messages.append({"role": "assistant", "content": earlier.answer})
    return messages


def answer_messages(fields: Fields, column: str) -> list[Message]:
    """Read an answer as messages. A text is the assistant's."""
    if is_conversational(fields, column):
        return messages_in(fields, column)
    return [{"role": "assistant", "content": fields.text(column)}]


def messages_in(fields: Fields, column: str) -> list[Message]:
    """Read a column that holds a list of messages, or a single one."""
    if isinstance(fields.peek(column), dict):
        given = [fields.take(column)]
    else:
        given = fields.items(column)
    return [
        _parse_message(fields, message, f"{fields.location}: {column}[{number}]")
        for number, message in enumerate(given)
    ]


def _parse_message(fields: Fields, given: Any, subject: str) -> Message:
    """Return a message in the standard form. `subject` names it in errors."""
    message = _with_standard_keys(given) if isinstance(given, dict) else {}
    if not isinstance(message.get("role"), str):
        raise UserError(f'{subject} is not a message. Write it as {{"role": ..., "content": ...}}.')

    given_role = message["role"].strip().casefold()
    if given_role in _ROLES:
        message["role"] = _ROLES[given_role]
    else:
        fields.report(findings.UNKNOWN_ROLES, repr(message["role"]))

    if given_role == "function_call" and "content" in message:  # then the content is the call
        calls = _parse_calls(message.pop("content"), subject)
        message["tool_calls"] = [in_openai_form(call) for call in calls]
    elif "tool_calls" in message:
        calls = _parse_calls(message["tool_calls"], subject)
        if "function_call" in given:
            calls = [in_openai_form(call) for call in calls]
        if calls:
            message["tool_calls"] = calls
        else:
            del message["tool_calls"]

    if "content" in message:
        message["content"] = _content_text(fields, message, subject)
    elif not message.keys() & {"tool_calls", *REASONING_KEYS}:
        raise UserError(f"{subject} has no content. Give it a text, or remove it.")

    _apply_weights(fields, message)
    return message


def _with_standard_keys(given: dict[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value not in (None, [])}
    for key, alias in _KEY_ALIASES.items():
        if alias in message and key not in message:
            message[key] = message.pop(alias)
    return message


def _apply_weights(fields: Fields, message: Message) -> None:
    """Remove the keys that say whether a turn is learned, and mark the message if it is not.

    A value that cannot be obeyed stays, and is named with the other keys that have no effect.
    """
    is_assistant = message["role"] == "assistant"
    for key in _WEIGHT_KEYS:
        if key not in message:
            continue
        weight = message[key]
        if isinstance(weight, str):
            weight = _WEIGHTS_AS_TEXT.get(weight.strip().casefold(), weight)

        if weight == 0:
            del message[key]
            message[_UNLEARNED] = True
        elif weight == 1 and is_assistant:
            del message[key]
        else:
            message[key] = weight
            if is_assistant:
                fields.report(findings.WEIGHTED_TURN, repr(key))


def _content_text(fields: Fields, message: Message, subject: str) -> str:
    """Return a message's content as one text. A tool's result may also be any JSON value."""
    content = message["content"]
    if type(content) in (str, int, float):
        return str(content)

    parts = _text_parts(content)
    other_keys = _other_keys(parts)
    if message["role"] in ("tool", "ipython"):
        # A result is made of parts only if each says so. Otherwise `text` is one of its own keys.
        if not parts or other_keys or not all("type" in part for part in parts):
            return as_json(content)
    if not parts:
        raise UserError(
            f"{subject} holds more than text. Make its content a string, or parts as "
            '{"text": ...}.'
        )

    for key in other_keys:
        fields.report(findings.DROPPED, f"the key {key!r} of content parts")
    return "".join(part["text"] for part in parts)


def _text_parts(content: Any) -> list[dict[str, Any]]:
    """Return the parts of a content that is a list of texts, and none for any other."""
    if not isinstance(content, list):
        return []
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            return []
    return parts


def _other_keys(parts: list[dict[str, Any]]) -> list[str]:
    keys: set[str] = set()
    for part in parts:
        keys.update(key for key, value in part.items() if value is not None)
    return sorted(keys - {"type", "text"})


def _parse_calls(value: Any, subject: str) -> list[dict[str, Any]]:
    """Read one tool call or a list of them, each of which may be JSON in a string."""
    value = decoded(value or [])
    calls = [decoded(call) for call in value] if isinstance(value, list) else [value]
    if not all(_is_call(call) for call in calls):
        raise UserError(
            f'{subject} has a malformed tool call. Write it as {{"name": ..., "arguments": ...}}.'
        )
    return calls


def _is_call(call: Any) -> bool:
    if not isinstance(call, dict):
        return False
    function = in_openai_form(call)["function"]
    return isinstance(function, dict) and isinstance(function.get("name"), str)
