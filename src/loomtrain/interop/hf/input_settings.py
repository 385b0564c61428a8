"""How a run read its rows. An export carries this, so a copy reads new rows in the same way."""

from pathlib import PurePath
from typing import Any

from loomtrain.config.run_settings import RunSettings, without_arguments
from loomtrain.config.settings import SETTINGS
from loomtrain.specs.tasks import ALIGNMENT_TASKS
from loomtrain.utils.hub import ModelSource, model_file, read_json

INPUT_SETTINGS = "loomtrain.json"

# None of these names code, a file or a URL, since the folder may be a stranger's.
INPUT_KEYS = (
    "data.text_column",
    "data.text_pair_column",
    "data.label_column",
    "data.label_names",
    "data.merge_numeric_labels",
    "data.read_numpy_lists",
    "data.label_delimiter",
    "data.decimal_mark",
    "data.column_names",
    "data.delimiter",
    "data.quoting",
    "data.chat_template_kwargs",
    "data.always_add_bos",
    "data.split_special_tokens",
    "data.split_long_rows",
    "data.spaces_begin_words",
)
# These decide the length at which a row was cut, and whether it was a prompt.
_TASK_KEYS = ("task", "data.seq_length", "model.encoder_seq_length")
_METHODS = tuple(f"model_alignment_strategy.{name}" for name in ALIGNMENT_TASKS)


def input_settings(settings: RunSettings) -> dict[str, Any]:
    """Return the content of the file, by dotted key."""
    values = settings.values
    keys = [key for key in (*INPUT_KEYS, *_TASK_KEYS, *_METHODS) if key in values]
    return {key: values[key] for key in keys} | {"task": _public_task(values["task"])}


def _public_task(stored: str | dict[str, Any]) -> str | dict[str, Any]:
    """Return only the name of a user's own task, since an export may be published."""
    task = without_arguments("task", stored)
    # What came from the environment is stored as a placeholder, which is no string.
    if isinstance(task, dict) and isinstance(task.get("_target_"), str):
        return {"_target_": PurePath(task["_target_"]).name}
    return task


def read_input_settings(source: ModelSource) -> dict[str, Any] | None:
    """Return an exported model's settings as `RunSettings.values` has them, if it has any.

    They are only data. One that the file lacks has its default.
    """
    path = model_file(source, INPUT_SETTINGS)
    if path is None:
        return None
    stored = read_json(path)
    values = {key: stored.get(key, SETTINGS[key].default) for key in (*INPUT_KEYS, *_TASK_KEYS)}
    return values | {method: True for method in _METHODS if stored.get(method)}
