"""The model card of an exported model. It comes from the checkpoint alone, so every export of it has the same one."""

import json
import re
from pathlib import PurePath
from typing import Any

import yaml

from loomtrain.checkpoint.state import Checkpoint
from loomtrain.config.registry import ALIGNMENT_TASKS
from loomtrain.families.family import Head

_PIPELINES = {"CLASSIFICATION": "text-classification", "TOKEN_CLASSIFICATION": "token-classification"}


def model_card(checkpoint: Checkpoint) -> bytes:
    state, model = checkpoint.state, checkpoint.architecture
    trains = state["trains"]
    language = "text-generation" if model.causal else "fill-mask"
    pipeline = language if checkpoint.head is Head.LM else _PIPELINES[checkpoint.head.name]
    front: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["loomtrain"]}
    if re.fullmatch(r"[\w.-]+/[\w.-]+", base := trains.get("model.pretrained") or ""):
        front["base_model"] = base
    methods = [name for name in ALIGNMENT_TASKS if f"model_alignment_strategy.{name}" in trains]
    task = methods[0] if methods else trains.get("task", "causal_lm")
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# A {model.model_type} model for {pipeline}",
        f"It was trained with loomtrain for {state['step']:,} steps, "
        f"from {'a pretrained model' if base else 'the weights that its settings describe'}."
        + " Its LoRA adapter is merged into the weights."
        * bool(state["model"].get("lora")),
        "## Use",
        f'```python\nfrom transformers import pipeline\n\nmodel = pipeline("{pipeline}", "PATH/TO/THIS/FOLDER")\n```',
    ]
    if state["validation"].get("global_step") == state["step"]:
        scores = {key: round(value, 4) for key, value in state["validation"].items() if key != "global_step"}
        parts += ["## Validation", _block(scores)]
    parts += ["## Training", "The settings that differ from loomtrain's defaults:", _block({"task": task} | trains)]
    return "\n\n".join(parts).encode() + b"\n"


def _block(values: dict[str, Any]) -> str:
    """Indented, so that no text of the user's is markup."""
    return "\n".join(f"    {json.dumps(key)[1:-1]}: {json.dumps(_public(value))}" for key, value in values.items())


def _public(value: Any) -> Any:
    """A card gets published, and a path's folders and a URL's keys are private."""
    if isinstance(value, dict):
        return {key: _public(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_public(each) for each in value]
    return PurePath(value.partition("?")[0]).name if isinstance(value, str) and re.match(r"/|\w+://", value) else value
