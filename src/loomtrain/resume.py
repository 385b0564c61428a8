"""Where a run starts: its own newest checkpoint, one that the user names, or first weights. And what it saves."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from loomtrain import console
from loomtrain.checkpoint.shelf import Shelf, open_checkpoint
from loomtrain.checkpoint.snapshot import TOKENIZER, Checkpoint, Snapshot, optimizer_state, weight_pieces
from loomtrain.config.identity import differences, identity
from loomtrain.config.load import to_yaml
from loomtrain.errors import UserError
from loomtrain.parallel.shards import Piece
from loomtrain.reference import provide_reference, reference_files
from loomtrain.run import Run
from loomtrain.rundir import SOURCE, RunDirectory


@dataclass
class Progress:
    """All that a run must remember besides its tensors. The schedule, the data and dropout follow from the step."""

    step: int = 0
    skipped_in_a_row: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step
    validation: dict[str, Any] = field(default_factory=dict)  # the last one
    callbacks: dict[str, Any] = field(default_factory=dict)

    @property
    def validated(self) -> bool:
        return self.validation.get("global_step") == self.step


def snapshot(run: Run, progress: Progress, with_optimizer: bool = True) -> Snapshot:
    task, buckets = run.inputs.task, run.stepper.buckets
    moments, counters = optimizer_state(buckets, run.optimizer) if with_optimizer else ([], {})
    dtype = str(run.stepper.dtype).removeprefix("torch.")
    state = asdict(progress) | {
        "data": {
            "consumed": run.order.consumed(progress.step),
            "rows": run.order.size,
            "content": task.contents.get("train"),
        },
        "optimizer": {"name": run.config.model.optim.name, "counters": counters},
        "model": {
            "config": task.architecture.hf,
            "classifies": task.classifies,
            "dtype": dtype,
            "lora": task.lora and asdict(task.lora),
        },
        "trains": identity(run.config),
    }
    files = {"config.yaml": to_yaml(run.config).encode()} | reference_files(run)
    if task.tokenizer and run.mesh.rank == 0:
        files |= {TOKENIZER + path.name: path.read_bytes() for path in task.tokenizer.files}
    return Snapshot(weight_pieces(buckets) + moments, state, files)


def find_start(run: Run, directory: RunDirectory, shelf: Shelf) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to start from, and whether it is the run's own. Refuses a start that would overwrite a run."""
    manager, hosts = run.config.exp_manager, run.mesh.hosts
    earlier, own = hosts.from_first(directory.earlier), shelf.newest()
    if directory.names_own_checkpoint and own and not run.config.model.weight_init_only:
        if own.state["trains"] == identity(run.config) and _same_data(run, own):  # a requeue of the job that named it
            return own, True
        named = open_checkpoint(manager.resume_from_checkpoint or "", hosts)
        if named.state["step"] < own.state["step"]:
            raise UserError(
                f"Going on from {named.folder} would overwrite the later {own.folder}. {directory.afresh()}"
            )
        return named, False
    if earlier is not None:
        directory.require_same(earlier, directory.path)
    if own:
        directory.require_same(own.state["trains"], shelf.root)
        if not _same_data(run, own):
            raise UserError(
                f"The training data or its tokenizer has changed since {own.folder} was saved. {directory.afresh()}\n"
                f"To go on with the new data, add {SOURCE}={own.folder}"
            )
        return own, True
    if run.inputs.position:
        return None, False
    if manager.resume_from_checkpoint:
        return open_checkpoint(manager.resume_from_checkpoint, hosts), False
    if not manager.resume_ignore_no_checkpoint:
        raise UserError(
            f"{shelf.root} has no checkpoint, and exp_manager.resume_ignore_no_checkpoint=false. Set it true."
        )
    return None, False


def take_position(run: Run, checkpoint: Checkpoint | None, own: bool) -> Progress:
    """Set the run's place in its data. No tensor is read yet."""
    if checkpoint is None and (position := run.inputs.position):
        run.order = replace(run.order, start_step=position.step, start_consumed=position.consumed)
        return Progress(step=position.step)
    if checkpoint is None or (run.config.model.weight_init_only and not own):
        return Progress()
    state = checkpoint.state
    consumed = state["data"]["consumed"] if _same_data(run, checkpoint) else 0
    run.order = replace(run.order, start_step=state["step"], start_consumed=consumed)
    return Progress(**{name: state[name] for name in asdict(Progress())})


def load(run: Run, checkpoint: Checkpoint | None, own: bool) -> None:
    buckets = run.stepper.buckets
    fresh = run.config.model.weight_init_only and not own
    provide_reference(run, None if fresh else checkpoint, lambda: starting_weights(run))
    if checkpoint is None:
        if run.inputs.position and run.inputs.position.step:
            console.say(
                f"Warning: going on after step {run.inputs.position.step} of an NxDT checkpoint. "
                "Its optimizer state cannot be trusted, so the moments start anew."
            )
        buckets.fill(run.read_first_weights)
    elif fresh:
        console.say(f"Taking the weights of {checkpoint.folder}.")
        buckets.fill(lambda piece: _read_weights_only(run, checkpoint, piece))
    else:
        console.say(f"Resuming after step {checkpoint.state['step']}, from {checkpoint.folder}.")
        require_same_classes(run, checkpoint)
        _require_same_adapter(run, checkpoint)
        buckets.fill(checkpoint.read_weights)
        now = identity(run.config)
        changes = [change for change in differences(checkpoint.state["trains"], now) if not change.startswith(SOURCE)]
        if not _same_data(run, checkpoint):
            changes.append("the training data differs, and is read from its start")
        if _optimizer_kind(checkpoint.state["trains"]) == _optimizer_kind(now):
            checkpoint.restore_optimizer(buckets, run.optimizer)
        else:
            changes.append("the optimizer differs, so its state starts anew")
        if changes and not own:
            console.say("\n  ".join(["Changed since that checkpoint:", *changes]))


def starting_weights(run: Run) -> Callable[[Piece], None]:
    """How to read the weights that the run began with."""
    named = run.config.exp_manager.resume_from_checkpoint
    if not named or run.inputs.position:
        return run.read_first_weights
    return partial(_read_weights_only, run, open_checkpoint(named, run.mesh.hosts))


def _require_same_adapter(run: Run, checkpoint: Checkpoint) -> None:
    def essence(lora: dict[str, Any] | None) -> str:
        return json.dumps(lora and [lora["rank"], lora["alpha"], lora["targets"]])

    lora = run.inputs.task.lora
    if essence(checkpoint.state["model"].get("lora")) != essence(asdict(lora) if lora else None):
        raise UserError(
            f"{checkpoint.folder} has other LoRA settings than this run. Use its own, or merge it with "
            "`loomtrain export` and name the result as model.pretrained."
        )


def _read_weights_only(run: Run, checkpoint: Checkpoint, piece: Piece) -> None:
    """A new adapter, or a head for another task or for other classes, is drawn anew."""
    if checkpoint.state["model"].get("lora"):
        _require_same_adapter(run, checkpoint)
    is_new_adapter = ".lora_" in piece.name and not checkpoint.has(piece)
    if is_new_adapter or (piece.name.startswith("head.classifier.") and not _same_classes(run, checkpoint)):
        run.read_first_weights(piece)
    elif piece.name.startswith("head.") and checkpoint.state["model"]["classifies"] != run.inputs.task.classifies:
        (checkpoint.read_weights if checkpoint.has(piece) else run.read_first_weights)(piece)
    else:
        checkpoint.read_weights(piece)


def require_same_classes(run: Run, checkpoint: Checkpoint) -> None:
    if not _same_classes(run, checkpoint):
        raise UserError(
            f"{checkpoint.folder} has other classes than this data. Name the data that it was trained on, or train a "
            "new head with model.weight_init_only=true."
        )


def _same_classes(run: Run, checkpoint: Checkpoint) -> bool:
    return checkpoint.state["model"]["config"].get("id2label") == run.inputs.task.architecture.hf.get("id2label")


def _same_data(run: Run, checkpoint: Checkpoint) -> bool:
    data = checkpoint.state["data"]
    return (data["content"], data["rows"]) == (run.inputs.task.contents.get("train"), run.order.size)


def _optimizer_kind(trains: dict[str, Any]) -> tuple[str, bool]:
    name = trains.get("model.optim.name", "adamw")
    return "adam" if name.startswith(("adamw", "fused_adam")) else name, bool(trains.get("model.optim.momentum"))
