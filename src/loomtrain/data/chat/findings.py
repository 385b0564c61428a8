"""What can be odd about a fine-tuning row."""

from loomtrain.data.diagnostics import Finding

UNUSED_COLUMNS = Finding("unused-columns", "{rows}, these columns are not used: {names}.")
DROPPED = Finding(
    "dropped-by-template",
    "{rows}, the chat template leaves out or changes {names}. To train on that, set "
    "data.chat_template.",
)
UNKNOWN_ROLES = Finding(
    "unknown-roles",
    "{rows}, turns with the roles {names} are not learned. Only the assistant's are.",
)
ASSISTANT_OPENS = Finding(
    "assistant-opens",
    "{rows}, the assistant speaks first. That turn has no prompt, and is not learned.",
)
SEVERAL_EXAMPLES = Finding(
    "several-examples",
    "{rows}, the chat template rewrites earlier turns, so the row becomes several examples.",
)
FIXED_DATE = Finding(
    "fixed-date",
    "{rows}, the chat template prints the date. It is given {names}, so that the tokens are the "
    "same every day.",
)

QUOTED_MESSAGES = Finding(
    "quoted-messages",
    "{rows}, {names} holds messages written as a string. For a conversation, store them as a list "
    "in JSONL or Parquet. If the string itself is meant, make it the content of a message.",
    is_fault=True,
)
LOST = Finding(
    "lost-by-template",
    "{rows}, the chat template leaves out or changes {names}. Set data.chat_template to one that "
    "writes all of it, or remove it from the rows.",
    is_fault=True,
)
CLOSING_IS_TEXT = Finding(
    "closing-is-text",
    "{rows}, the chat template ends answers with {names}, which is no token of this tokenizer. The "
    "model would spell it out after each answer. Set data.chat_template to one that ends them with "
    "eos_token, or use a model whose tokenizer has that token.",
    is_fault=True,
)
WEIGHTED_TURN = Finding(
    "weighted-turn",
    "{rows}, assistant messages have a {names} that is neither 0 nor 1. A turn is learned or not: "
    "write 1 or 0.",
    is_fault=True,
)
UNPROMPTED_ANSWER = Finding(
    "unprompted-answer",
    "{rows}, the chat template's prompt ends in {names}, and the answer does not follow on from "
    "that. Set data.chat_template_kwargs, such as enable_thinking, to suit the answers, or set "
    "data.chat_template.",
    is_fault=True,
)
UNREAD_CONTEXT = Finding(
    "unread-context",
    "{rows}, {names} is not read beside a prompt, so the answer would be learned without it. "
    "Rename the prompt's column to `instruction`. If the model should not see {names}, rename or "
    "remove that column.",
    is_fault=True,
)
UNKNOWN_LAST_ROLE = Finding(
    "unknown-last-role",
    "{rows}, the conversation ends on a turn of {names}, which is no known role, so that answer "
    "would not be learned. Rename the role to `assistant`, or remove the turn.",
    is_fault=True,
)
ONLY_LAST_ANSWER = Finding(
    "only-last-answer",
    "{rows}, the chat template rewrites earlier turns, so only the last answer of each side can be "
    "scored. Give each side one answer, or set data.chat_template to one that keeps earlier turns.",
    is_fault=True,
)
