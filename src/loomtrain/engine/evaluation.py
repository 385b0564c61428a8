"""A validation's scores, and which weights `loomtrain evaluate` scores."""

from functools import partial
from typing import Any

from loomtrain import models
from loomtrain.checkpoint.hf.load import match_pretrained
from loomtrain.checkpoint.manager import steps_in
from loomtrain.checkpoint.state import Checkpoint
from loomtrain.engine.compatibility import model_differences, require_same_adapter, require_same_classes
from loomtrain.engine.dpo_reference import provide_reference
from loomtrain.engine.resume import checkpoint_manager, initial_weights, named_checkpoint
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import SOURCE, RunDirectory, exported_best, saved_config
from loomtrain.errors import UserError, short_list
from loomtrain.tasks.base import Task
from loomtrain.utils import console


def validation_scores(task: Task, sums: dict[str, Any], batches: list[tuple[str, range]]) -> dict[str, Any]:
    """From each set's flattened loss: the metrics of all the sets together, and then those of each named one."""
    scores: dict[str, Any] = {}
    for name, values in (sums | {"": sum(sums.values())}).items():
        loss, suffix = task.unflatten(values), name and f"/{name}"
        metrics = {"loss": loss.total / loss.count, **task.compute_metrics(loss)} if loss.count else {}
        scores |= {f"val_{metric}{suffix}": float(value) for metric, value in metrics.items()}
        scores[f"val_samples{suffix}"] = sum(len(rows) for own, rows in batches if name in ("", own))
    return dict(sorted(scores.items(), key=lambda item: "/" in item[0]))


def load_for_evaluation(run: Run) -> int:
    """Load the run's best or latest checkpoint, else its exported model, else its initial weights. Returns the step."""
    directory, named = RunDirectory(run.config), run.config.exp_manager.resume_from_checkpoint

    def load(own: Checkpoint | None) -> int:
        # A run that began from the named checkpoint has something later. Any other run's is not what was asked for.
        if own and named and (directory.names_own_checkpoint or own.state["trains"].get(SOURCE) != named):
            own = None
        checkpoint = own or named_checkpoint(run, named)
        return _load_checkpoint(run, checkpoint) if checkpoint else _load_without_checkpoint(run, directory)

    if directory.names_own_checkpoint:
        return load(None)
    checkpoints, group = checkpoint_manager(run, directory), run.mesh.cpu
    best = group.broadcast_object(lambda: exported_best(directory.path))
    if best is None:
        return checkpoints.with_latest(load, set_aside=False)
    console.say(f"The run exported its best step, {best}.")
    saved = best in group.broadcast_object(lambda: steps_in(checkpoints.root))
    return load(Checkpoint.checked(checkpoints.root / f"step-{best}", group) if saved else None)


def _load_checkpoint(run: Run, checkpoint: Checkpoint) -> int:
    fix = f"To score it as it was trained, run: loomtrain evaluate {checkpoint.folder / 'config.yaml'}"
    try:
        require_same_classes(run, checkpoint)
        require_same_adapter(run, checkpoint)
    except UserError as error:
        raise UserError(f"{error}\n{fix}") from None
    if changes := model_differences(run, checkpoint):
        raise UserError(f"{checkpoint.folder} holds a different model: {'; '.join(changes)}.\n{fix}")
    checkpoint.base_elsewhere = run.config.model.pretrained
    provide_reference(run, checkpoint, lambda: initial_weights(run, checkpoint.state["trains"].get(SOURCE)))
    run.buckets.load_params(checkpoint.read_weights)
    console.say(f"Scoring the checkpoint {checkpoint.folder}.")
    return checkpoint.state["step"]


def _load_without_checkpoint(run: Run, directory: RunDirectory) -> int:
    config, named = run.config, run.config.exp_manager.resume_from_checkpoint
    provide_reference(run, None, lambda: run.read_initial_weights)
    if (summary := directory.summary()) and directory.model.exists():
        console.say(f"Scoring the run's exported model, {directory.model}.")
        merged = match_pretrained(str(directory.model), models.create(run.task.architecture, run.task.head), True)
        run.buckets.load_params(partial(run.read_weights, merged))
        return summary.get("exported_step", summary["global_step"])
    if config.exp_manager.explicit_log_dir and saved_config(directory.path):
        raise UserError(
            f"The run in {directory.path} has neither a checkpoint nor an exported model. Train it, or score its "
            "model.pretrained with exp_manager.explicit_log_dir set to a new folder."
        )
    others = sorted(
        path for path in directory.path.parent.glob("*/config.yaml") if path.with_name("metrics.jsonl").exists()
    )
    hint = f" To score a run with other settings, name its config: {short_list(others, 3)}" if others else ""
    if not run.inputs.pretrained:
        raise UserError(f"{directory.path} has no weights to score. Train first, or set model.pretrained.{hint}")
    source = named or f"model.pretrained={config.model.pretrained}"
    console.say(f"Scoring {source}, since {directory.path} has no weights.{hint}")
    run.buckets.load_params(run.read_initial_weights)
    return 0
