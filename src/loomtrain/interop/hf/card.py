"""The model card of an exported model.

It comes from the checkpoint alone, so every export of a checkpoint has the same one.
"""

import math
import re
import textwrap
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import yaml

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.meta import CheckpointMeta
from loomtrain.config.interpolation import literal
from loomtrain.config.nested import Values, put
from loomtrain.config.run_settings import OPTIONAL_SECTIONS, RunSettings, without_arguments
from loomtrain.config.secrets import expression_of
from loomtrain.config.settings import SETTINGS
from loomtrain.config.values import to_plain
from loomtrain.specs.named_data import HUB
from loomtrain.utils.repositories import Commits, Repository

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_URL_SCHEME = re.compile(r"\w+://")

# A reader expects these, even where they have their defaults.
_ALWAYS_SHOWN = ("seed", "data.global_batch_size", "model.optim.name")
# These may change while a run goes on, and still bear on which model it ends with.
_FREE_KEYS_THAT_COUNT = (
    "trainer.max_steps",
    "trainer.max_epochs",
    "trainer.val_check_interval",
    "trainer.check_val_every_n_epoch",
    "trainer.limit_val_batches",
    "trainer.early_stopping_patience",
    "trainer.callbacks",
    "exp_manager.export_model",
    "exp_manager.checkpoint_callback_params.monitor",
    "exp_manager.checkpoint_callback_params.mode",
    "data.val_dir",
    "data.score_trained_rows",
    "data.always_add_bos",
    "precision.type",
)
_PRIVATE_FOLDERS = "PATH/TO"
_HOW_TO_REPEAT = (
    f"To repeat the run, save this as `run.yaml`, fill in each `{_PRIVATE_FOLDERS}`, and run "
    "`loomtrain train run.yaml`."
)

_USAGE = """```python
from transformers import pipeline

model = pipeline("{pipeline}", "PATH/TO/THIS/FOLDER")
```"""


def model_card(checkpoint: Checkpoint) -> bytes:
    """Return the content of the exported folder's README.md."""
    meta = checkpoint.meta
    pipeline = checkpoint.architecture.family.pipeline_name(checkpoint.head)
    base = meta.settings.values["model.pretrained"]
    paragraphs = [
        _front_matter(pipeline, base),
        f"# A {checkpoint.architecture.model_type} model for {pipeline}",
        _history(meta, base),
        "## Use",
        _USAGE.format(pipeline=pipeline),
    ]
    if meta.train_state.validated:
        paragraphs += ["## Validation", _code_block(_scores(meta))]
    paragraphs += ["## Training", _HOW_TO_REPEAT, _code_block(_config_to_repeat(meta.settings))]
    return "\n\n".join(paragraphs).encode() + b"\n"


def _front_matter(pipeline: str, base: str | None) -> str:
    fields = {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["loomtrain"]}
    name = Repository.parse(base or "").name
    if _HUB_NAME.fullmatch(name):
        fields["base_model"] = name
    return f"---\n{yaml.safe_dump(fields)}---"


def _history(meta: CheckpointMeta, base: str | None) -> str:
    origin = "a pretrained model" if base else "the weights that its settings describe"
    history = f"It was trained with loomtrain for {meta.step:,} steps, from {origin}."
    if meta.model.lora:
        history += " Its LoRA adapter is merged into the weights."
    return history


def _scores(meta: CheckpointMeta) -> dict[str, float]:
    validation = meta.train_state.validation
    return {key: round(value, 4) for key, value in validation.items() if key != "global_step"}


def _config_to_repeat(settings: RunSettings) -> Values:
    """Return, in sections, the settings that decide the model and do not go without saying."""
    values = settings.values
    config: Values = {}
    for section in OPTIONAL_SECTIONS:
        if values.get(section):
            put(config, section, {})

    deciding = {*settings.trained, *_FREE_KEYS_THAT_COUNT}
    for key in SETTINGS:
        if key in deciding and key in values and _is_worth_showing(key, settings):
            put(config, key, _public(without_arguments(key, values[key]), settings.commits))
    return config


def _is_worth_showing(key: str, settings: RunSettings) -> bool:
    setting = SETTINGS[key]
    value = settings.values[key]
    if key in _ALWAYS_SHOWN:
        return True
    if setting.rules.chosen is not None:  # a later version may choose otherwise
        return value is not None or key in settings.given
    return value != to_plain(setting.default)


def _code_block(values: Mapping[str, Any]) -> str:
    """Indent the values as YAML, so that no text of the user's is markup."""
    text = yaml.safe_dump(values, sort_keys=False, width=math.inf)
    return textwrap.indent(text, "    ").rstrip()


def _public(value: Any, commits: Commits) -> Any:
    """Return what a published card may show of a value: a file has no folders and no host."""
    expression = expression_of(value)
    if expression:  # and not the secret that it stands for
        return expression
    if isinstance(value, dict):
        return {key: _public(item, commits) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item, commits) for item in value]
    if not isinstance(value, str):
        return value
    if _URL_SCHEME.match(value):
        value = f"{_PRIVATE_FOLDERS}/{PurePath(urlsplit(value).path).name}"
    elif value.startswith("/"):
        value = f"{_PRIVATE_FOLDERS}/{PurePath(value).name}"
    return literal(_pinned(value, commits))


def _pinned(text: str, commits: Commits) -> str:
    """Give the name of a model or a data set on the Hub the commit that the run read."""
    for snapshot in commits.snapshots:
        repository = snapshot.repository
        pinned = Repository(repository.name, snapshot.commit)
        if repository.kind == "model" and text == str(repository):
            return str(pinned)
        if repository.kind == "dataset" and text.startswith(f"{HUB}{repository}:"):
            return text.replace(f"{HUB}{repository}", f"{HUB}{pinned}", 1)
    return text
