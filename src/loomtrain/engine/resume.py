"""Where a run starts: its own latest checkpoint, one that the user names, or initial weights. And what it saves."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from loomtrain import models
from loomtrain.checkpoint.hf.load import match_pretrained
from loomtrain.checkpoint.manager import CheckpointManager, open_checkpoint
from loomtrain.checkpoint.state import Checkpoint, Snapshot, optimizer_state, stored_name, weight_chunks
from loomtrain.config.fingerprint import differences, fingerprinted_settings
from loomtrain.config.load import to_yaml
from loomtrain.config.registry import validation_metrics
from loomtrain.engine.dpo_reference import provide_reference, reference_files
from loomtrain.engine.inputs import lora_of
from loomtrain.engine.run import Run
from loomtrain.engine.run_dir import SOURCE, RunDirectory
from loomtrain.errors import UserError
from loomtrain.families.family import Head
from loomtrain.parallel.sharding import ReadChunk, TensorChunk
from loomtrain.utils import console
from loomtrain.utils.storage import Folder


@dataclass
class TrainState:
    """All that a run must remember besides its tensors. The schedule, the data and dropout follow from the step."""

    step: int = 0
    skipped_in_a_row: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step
    validation: dict[str, Any] = field(default_factory=dict)  # the last one
    callbacks: dict[str, Any] = field(default_factory=dict)

    @property
    def validated(self) -> bool:
        return self.validation.get("global_step") == self.step


def snapshot(run: Run, train_state: TrainState, with_optimizer: bool = True) -> Snapshot:
    task, buckets = run.task, run.buckets
    optimizer_chunks, counters = optimizer_state(buckets, run.optimizer) if with_optimizer else ([], {})
    dtype = str(run.dtype).removeprefix("torch.")
    data = {"consumed": run.sampler.consumed(train_state.step), "rows": run.sampler.size}
    model = {"config": task.architecture.hf, "classifies": task.head is Head.CLASSIFICATION, "dtype": dtype}
    state = asdict(train_state) | {
        "data": data | {"content": task.digests.get("train")},
        "optimizer": {"name": run.config.model.optim.name, "counters": counters},
        "model": model | {"lora": _lora_settings(run)},
        "trains": fingerprinted_settings(run.config),
    }
    files = {"config.yaml": to_yaml(run.config).encode()} | reference_files(run)
    if run.mesh.rank == 0:
        files |= {stored_name(name): content for name, content in run.inputs.model_files().items()}
    return Snapshot(weight_chunks(buckets) + optimizer_chunks, state, files)


def checkpoint_manager(run: Run, directory: RunDirectory) -> CheckpointManager:
    keep = run.config.exp_manager.checkpoint_callback_params
    return CheckpointManager(Folder(directory.checkpoints), keep, run.mesh.checkpoint, validation_metrics(run.config))


def named_checkpoint(run: Run) -> Checkpoint | None:
    """That of resume_from_checkpoint. One of NxDT's is not opened here: it has become the initial weights."""
    named = run.config.exp_manager.resume_from_checkpoint
    return open_checkpoint(named, run.mesh.cpu) if named and not run.inputs.position else None


def find_checkpoint(run: Run, directory: RunDirectory, own: Checkpoint | None) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to start from, and whether it is the run's own. Refuses a start that would overwrite a run."""
    manager, earlier = run.config.exp_manager, run.mesh.cpu.broadcast_object(directory.earlier_settings)
    if directory.names_own_checkpoint and own and not run.config.model.weight_init_only:
        if own.state["trains"] == fingerprinted_settings(run.config) and _same_data(run, own):  # a requeued job
            return own, True
        named = open_checkpoint(manager.resume_from_checkpoint or "", run.mesh.cpu)
        if named.state["step"] < own.state["step"]:
            raise UserError(f"Resuming from {named.folder} would overwrite {own.folder}. {directory.new_run_hint()}")
        return named, False
    if earlier is not None:
        directory.require_same(earlier, directory.path)
    if own:
        directory.require_same(own.state["trains"], directory.checkpoints)
        if not _same_data(run, own):
            raise UserError(
                f"The training data or its tokenizer has changed since {own.folder} was saved.\n"
                f"{directory.new_run_hint()}\nTo continue with the new data, add {SOURCE}={own.folder}"
            )
        return own, True
    if manager.resume_from_checkpoint:
        return named_checkpoint(run), False
    if not manager.resume_ignore_no_checkpoint:
        raise UserError(f"{directory.checkpoints} has no checkpoint. Set exp_manager.resume_ignore_no_checkpoint=true.")
    return None, False


def restore_position(run: Run, checkpoint: Checkpoint | None, own: bool) -> TrainState:
    """Set the run's position in its data. No tensor is read yet."""
    if checkpoint is None and (position := run.inputs.position):
        run.sampler = replace(run.sampler, start_step=position.step, start_consumed=position.consumed)
        return TrainState(step=position.step)
    if checkpoint is None or (run.config.model.weight_init_only and not own):
        return TrainState()
    state = checkpoint.state
    consumed = state["data"]["consumed"] if _same_data(run, checkpoint) else 0
    run.sampler = replace(run.sampler, start_step=state["step"], start_consumed=consumed)
    return TrainState(**{name: state[name] for name in asdict(TrainState())})


def load(run: Run, checkpoint: Checkpoint | None, own: bool) -> None:
    buckets = run.buckets
    fresh = run.config.model.weight_init_only and not own
    provide_reference(run, None if fresh else checkpoint, lambda: initial_weights(run))
    if checkpoint is None:
        if run.inputs.position and run.inputs.position.step:
            console.say(
                f"Warning: resuming after step {run.inputs.position.step} of an NxDT checkpoint. NxDT leaves most "
                "ZeRO-1 shards of the optimizer state out of its checkpoints, so the optimizer state is reset."
            )
        buckets.load_params(run.read_initial_weights)
    elif fresh:
        console.say(f"Loading only the weights of {checkpoint.folder}.")
        buckets.load_params(lambda chunk: _read_weights_only(run, checkpoint, chunk))
    else:
        console.say(f"Resuming after step {checkpoint.state['step']}, from {checkpoint.folder}.")
        _require_same_classes(run, checkpoint)
        _require_same_adapter(run, checkpoint)
        buckets.load_params(checkpoint.read_weights)
        now = fingerprinted_settings(run.config)
        changes = [change for change in differences(checkpoint.state["trains"], now) if not change.startswith(SOURCE)]
        if not _same_data(run, checkpoint):
            changes.append("the training data differs, and is read from its start")
        if _optimizer_kind(checkpoint.state["trains"]) == _optimizer_kind(now):
            checkpoint.restore_optimizer(buckets, run.optimizer)
        else:
            changes.append("the optimizer differs, so its state is reset")
        if changes and not own:
            console.say("\n  ".join(["Changed since that checkpoint:", *changes]))


def load_for_evaluation(run: Run) -> int:
    """Load the run's latest checkpoint, or else its exported model, or else its initial weights. Returns their step."""
    config, directory = run.config, RunDirectory(run.config)
    own = None if directory.names_own_checkpoint else checkpoint_manager(run, directory).latest(set_aside=False)
    checkpoint = own or named_checkpoint(run)
    provide_reference(run, checkpoint, lambda: initial_weights(run))
    if checkpoint:
        console.say(f"Scoring the checkpoint {checkpoint.folder}.")
        _require_same_classes(run, checkpoint)
        run.buckets.load_params(checkpoint.read_weights)
        return checkpoint.state["step"]
    if directory.model.exists():
        console.say(f"Scoring the run's exported model, {directory.model}.")
        merged = match_pretrained(str(directory.model), models.create(run.task.architecture, run.task.head), True)
        run.buckets.load_params(partial(run.read_weights, merged))
        return (directory.summary() or {}).get("global_step", 0)
    if not run.inputs.pretrained:
        raise UserError(f"{directory.path} has no weights to score. Train first, or set model.pretrained.")
    source = config.exp_manager.resume_from_checkpoint or f"model.pretrained={config.model.pretrained}"
    console.say(f"Scoring {source}, since {directory.path} has no weights.")
    run.buckets.load_params(run.read_initial_weights)
    return 0


def initial_weights(run: Run) -> ReadChunk:
    """How to read the weights that the run began with."""
    named = named_checkpoint(run)
    return partial(_read_weights_only, run, named) if named else run.read_initial_weights


def _lora_settings(run: Run) -> dict[str, Any] | None:
    return asdict(lora) if (lora := lora_of(run.task)) else None


def _require_same_adapter(run: Run, checkpoint: Checkpoint) -> None:
    def essence(lora: dict[str, Any] | None) -> str:
        return json.dumps(lora and [lora["rank"], lora["alpha"], lora["targets"]])

    if essence(checkpoint.state["model"].get("lora")) != essence(_lora_settings(run)):
        raise UserError(
            f"{checkpoint.folder} has other LoRA settings than this run. Use its own, or merge it with "
            "`loomtrain export` and name the result as model.pretrained."
        )


def _read_weights_only(run: Run, checkpoint: Checkpoint, chunk: TensorChunk) -> None:
    """A new adapter, or a head for another task or for other classes, is initialized from the seed."""
    if checkpoint.state["model"].get("lora"):
        _require_same_adapter(run, checkpoint)
    is_new_adapter = ".lora_" in chunk.name and not checkpoint.has(chunk)
    if is_new_adapter or (chunk.name.startswith("head.classifier.") and not _same_classes(run, checkpoint)):
        run.read_initial_weights(chunk)
    elif chunk.name.startswith("head.") and checkpoint.head is not run.task.head:
        (checkpoint.read_weights if checkpoint.has(chunk) else run.read_initial_weights)(chunk)
    else:
        checkpoint.read_weights(chunk)


def _require_same_classes(run: Run, checkpoint: Checkpoint) -> None:
    if not _same_classes(run, checkpoint):
        raise UserError(
            f"{checkpoint.folder} has other classes than this data. Name the data that it was trained on, or train a "
            "new head with model.weight_init_only=true."
        )


def _same_classes(run: Run, checkpoint: Checkpoint) -> bool:
    return checkpoint.state["model"]["config"].get("id2label") == run.task.architecture.hf.get("id2label")


def _same_data(run: Run, checkpoint: Checkpoint) -> bool:
    data = checkpoint.state["data"]
    return (data["content"], data["rows"]) == (run.task.digests.get("train"), run.sampler.size)


def _optimizer_kind(trains: dict[str, Any]) -> tuple[str, bool]:
    name = trains.get("model.optim.name", "adamw")
    return "adam" if name.startswith(("adamw", "fused_adam")) else name, bool(trains.get("model.optim.momentum"))
