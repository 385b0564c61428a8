"""What reading fine-tuning rows has to tell the user. It is kept with the tokens, so a cache hit tells it too."""

from enum import Enum
from pathlib import PurePath
from typing import Any

from loomtrain.errors import short_list

_MOST_NAMES = 24


class Note(Enum):
    COLUMNS = "these columns are not used: {names}."
    DROPPED = "the chat template leaves out or changes {names}. To train on that, set data.chat_template."
    QUOTED = "{names} looks like messages in a string, and is read as text. For a conversation, store it as a list."
    ROLES = "turns with the roles {names} are not learned. Only the assistant's are."
    OPENING = "the assistant speaks first. That turn has no prompt, and is not learned."
    UNPROMPTED = "the chat template's prompt ends in {names}, and the answer does not. It is learned without that."
    SPLIT = "the chat template rewrites earlier turns, so the row becomes several examples."
    LAST_ONLY = "the chat template rewrites earlier turns, so only the last answer of each side is scored."
    DATE = "the chat template prints the date. It is given {names}, so that the tokens are the same every day."


class Notes:
    def __init__(self, metadata: dict[str, Any]) -> None:
        metadata.update(notes={}, control_tokens={}, used_keys=[], stops=[], prompt_forms={})
        self._metadata, self.where = metadata, ""
        self._in_row: set[Note] = set()

    def start_row(self, where: str) -> None:
        self.where, self._in_row = where, set()

    def add(self, note: Note, *names: str) -> None:
        entry = self._metadata["notes"].setdefault(note.name, {"rows": 0, "first": self.where, "names": []})
        entry["rows"] += note not in self._in_row
        entry["names"] = list(dict.fromkeys(entry["names"] + [name[:80] for name in names]))[:_MOST_NAMES]
        self._in_row.add(note)

    def spelled(self, control_token: str) -> None:
        counts = self._metadata["control_tokens"]
        counts[control_token] = counts.get(control_token, 0) + 1

    def prompted_as(self, form: str) -> None:
        """For `ChatTask.prompt_form`."""
        counts = self._metadata["prompt_forms"]
        counts[form] = counts.get(form, 0) + 1

    def corrected(self, change: str) -> None:
        """For `Task.corrections`."""
        self._once("corrections", change)

    def used(self, key: str) -> None:
        self._once("used_keys", key)

    def stops_at(self, token: int) -> None:
        self._once("stops", token)

    def _once(self, name: str, value: Any) -> None:
        if value not in self._metadata[name]:
            self._metadata[name].append(value)


def notices_of(metadata: dict[str, Any], location: str) -> list[str]:
    return [
        f"In {entry['rows']:,} of the rows of {location} (first: {PurePath(entry['first']).name}), "
        + Note[name].value.format(names=short_list(entry["names"], _MOST_NAMES - 1))
        for name, entry in metadata["notes"].items()
    ]
