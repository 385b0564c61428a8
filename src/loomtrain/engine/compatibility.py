"""Whether a checkpoint is of the same data and the same model as a run."""

import json
from dataclasses import asdict
from typing import Any

from loomtrain.checkpoint.state import Checkpoint
from loomtrain.engine.inputs import lora_of
from loomtrain.engine.run import Run
from loomtrain.errors import UserError


def data_state(run: Run) -> dict[str, Any]:
    digests = {name: each for name, each in run.task.digests.items() if name.startswith("train")}
    return {"rows": run.sampler.size, "content": digests.pop("train", None), "digests": digests}


def same_data(run: Run, stored: dict[str, Any]) -> bool:
    now = data_state(run)
    digests = stored.get("digests", {}).items() <= now["digests"].items()
    return digests and all(stored[key] == now[key] for key in ("rows", "content"))


def data_was_corrected(run: Run, stored: dict[str, Any]) -> bool:
    """Version 0.1 stored no further digests, and read this data in a way that has since been corrected."""
    return "digests" not in stored and bool(run.task.corrections)


def base_was_replaced(run: Run, checkpoint: Checkpoint) -> bool:
    record, pretrained = checkpoint.state["model"].get("base"), run.inputs.pretrained
    if not record or not pretrained or record["source"] != pretrained.source:
        return False
    return run.mesh.cpu.broadcast_object(lambda: pretrained.digest) != record["digest"]


def lora_settings(run: Run) -> dict[str, Any] | None:
    return asdict(lora) if (lora := lora_of(run.task)) else None


def require_same_adapter(run: Run, checkpoint: Checkpoint) -> None:
    def essence(lora: dict[str, Any] | None) -> str:
        names = "rank", "alpha", "bias", "targets", "whole"
        return json.dumps(lora and {name: lora[name] for name in names if lora.get(name)})

    if (theirs := essence(checkpoint.state["model"].get("lora"))) != (ours := essence(lora_settings(run))):
        raise UserError(
            f"{checkpoint.folder} has other LoRA settings than this run: {theirs}, not {ours}. Use those of its "
            "config.yaml, or merge it with `loomtrain export` and name the result as model.pretrained."
        )


def same_classes(run: Run, checkpoint: Checkpoint) -> bool:
    return checkpoint.state["model"]["config"].get("id2label") == run.task.architecture.hf.get("id2label")


def require_same_classes(run: Run, checkpoint: Checkpoint) -> None:
    if not same_classes(run, checkpoint):
        raise UserError(
            f"{checkpoint.folder} has other classes than this data. Name the data that it was trained on, or train a "
            "new head with model.weight_init_only=true."
        )


def model_differences(run: Run, checkpoint: Checkpoint) -> list[str]:
    """Those that change what the model computes, even if every tensor fits."""
    return [
        f"{name} is {theirs} there and {ours} here"
        for name, (ours, theirs) in run.task.architecture.differences(checkpoint.architecture).items()
        if not (name == "tied" and theirs)
    ]


def same_optimizer(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two runs' fingerprinted settings: whether one's optimizer state serves the other."""

    def kind(settings: dict[str, Any]) -> tuple[str, bool]:
        name = settings.get("model.optim.name", "adamw")
        return "adam" if name.startswith(("adamw", "fused_adam")) else name, bool(settings.get("model.optim.momentum"))

    return kind(one) == kind(other)
