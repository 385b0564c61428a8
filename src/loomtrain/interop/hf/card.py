"""The model card of an exported model.

It comes from the checkpoint alone, so every export of a checkpoint has the same one.
"""

import json
import re
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import yaml

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.meta import CheckpointMeta
from loomtrain.config.run_settings import RunSettings, without_arguments
from loomtrain.config.secrets import expression_of
from loomtrain.specs.tasks import ALIGNMENT_TASKS
from loomtrain.utils.repositories import Repository

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_URL_SCHEME = re.compile(r"\w+://")

# A reader expects these, whether the user or loomtrain chose them.
_ALWAYS_SHOWN = (
    "data.global_batch_size",
    "model.optim.name",
    "model.optim.lr",
    "model.optim.sched.name",
    "model.optim.sched.warmup_ratio",
    "trainer.gradient_clip_val",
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
    paragraphs += ["## Training", "The main settings:", _code_block(_main_settings(meta.settings))]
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


def _main_settings(settings: RunSettings) -> dict[str, Any]:
    """Return what the user asked for, the task, and the settings that are always shown."""
    values = settings.values
    shown = {key: values[key] for key in _ALWAYS_SHOWN}
    shown |= settings.asked
    shown["task"] = values["task"]
    for method in ALIGNMENT_TASKS:
        if values.get(f"model_alignment_strategy.{method}"):
            shown["task"] = method
    return {
        key: without_arguments(key, value)
        for key, value in sorted(shown.items())
        if value is not None
    }


def _code_block(values: dict[str, Any]) -> str:
    """Indent the values and escape them as JSON, so that no text of the user's is markup."""
    lines = []
    for key, value in values.items():
        escaped_key = json.dumps(key).removeprefix('"').removesuffix('"')
        lines.append(f"    {escaped_key}: {json.dumps(_public(value))}")
    return "\n".join(lines)


def _public(value: Any) -> Any:
    """Return what a published card may show of a value: a file has no folders and no host."""
    expression = expression_of(value)
    if expression:  # and not the secret that it stands for
        return expression
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if not isinstance(value, str):
        return value
    if _URL_SCHEME.match(value):
        return PurePath(urlsplit(value).path).name
    if value.startswith("/"):
        return PurePath(value).name
    return value
