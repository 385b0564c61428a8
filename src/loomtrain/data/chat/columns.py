"""Which columns of a fine-tuning row hold its prompt and its answers."""

from loomtrain.data.chat import tokenized_rows
from loomtrain.data.chat.fields import Fields
from loomtrain.data.chat.messages import MESSAGE_COLUMNS

SIDES = ("chosen", "rejected")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "input")

# The columns of a prompt and of its answer. The first line that a row has both of is read.
_PROMPTS_AND_ANSWERS = (
    (("instruction",), ("response", "output")),
    (("prompt",), ("completion", "output")),
    (("instruction", "question"), ("response", "output", "completion", "answer")),
    (("prompt", "input"), ("completion", "output", "response", "answer")),
)
_PAIR_PROMPTS = ("prompt", "instruction", "question", *MESSAGE_COLUMNS, "input")


def has_marked_tokens(fields: Fields) -> bool:
    """Tell whether the row has tokens, and says which of them are answers."""
    return bool(fields.has("input_ids") and fields.has("labels", *tokenized_rows.ANSWER_MASKS))


def has_tokenized_pair(fields: Fields) -> bool:
    return all(fields.has(f"{side}_ids", f"{side}_input_ids") for side in SIDES)


def prompt_and_answer(fields: Fields) -> tuple[str, str] | None:
    """Return the columns of a supervised example, if the row has both."""
    for prompt_columns, answer_columns in _PROMPTS_AND_ANSWERS:
        prompt = fields.has(*prompt_columns)
        answer = fields.has(*answer_columns) if prompt else None
        if prompt and answer:
            return prompt, answer
    return None


def sides_of_pair(fields: Fields) -> list[str] | None:
    """Return the columns of the chosen and the rejected answer, if the row has both."""
    chosen = fields.has("chosen", "chosen_response")
    rejected = fields.has("rejected", "rejected_response")
    return [chosen, rejected] if chosen and rejected else None


def prompt_of_pair(fields: Fields) -> str | None:
    return fields.has(*_PAIR_PROMPTS)
