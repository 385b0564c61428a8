"""How a run read its rows. An export carries this, so a copy reads new rows in the same way."""

from typing import Any

from loomtrain.config.run_settings import RunSettings, without_arguments
from loomtrain.utils.hub import ModelSource, model_file, read_json

INPUT_SETTINGS = "loomtrain.json"

# None of these names code, a file or a URL, since the folder may be a stranger's.
INPUT_KEYS = (
    "data.text_column",
    "data.text_pair_column",
    "data.label_column",
    "data.label_names",
    "data.label_delimiter",
    "data.column_names",
    "data.delimiter",
    "data.quoting",
    "data.chat_template_kwargs",
    "data.always_add_bos",
    "data.split_special_tokens",
    "data.split_long_rows",
)


def input_settings(settings: RunSettings) -> dict[str, Any]:
    """Return the content of the file, by dotted key. Of a user's own task it has only the name."""
    values = {key: settings.values[key] for key in INPUT_KEYS}
    values["task"] = without_arguments("task", settings.values["task"])
    return values


def read_input_settings(source: ModelSource) -> dict[str, Any] | None:
    """Return an exported model's settings, or None if it has none. They are only data."""
    path = model_file(source, INPUT_SETTINGS)
    if path is None:
        return None
    stored = read_json(path)
    return {key: stored[key] for key in (*INPUT_KEYS, "task") if key in stored}
