"""The lines at start-up that say what will be trained, and how."""

from collections.abc import Iterable

from loomtrain import models
from loomtrain.config.values import shown
from loomtrain.engine.rank import RankRun
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.utils.notice import Notice

_SCHEDULE_SHAPES = {
    "constant": "constant",
    "WarmupPolicy": "constant",
    "WarmupHoldPolicy": "constant",
    "LinearAnnealingWithWarmUp": "linear decay",
    "WarmupAnnealing": "linear decay",
    "CosineAnnealing": "cosine decay",
    "SquareAnnealing": "quadratic decay",
    "NoamAnnealing": "Noam's decay",
    "WarmupStableDecay": "constant, with a final decay",
}
OF_INITIAL_WEIGHTS = ("unmatched-weights", "head-replaced")


def describe_training(run: RankRun) -> list[str]:
    return [_model(run), _weights(run), *_commits(run), _data(run), _optimizer(run)]


def without_those_of_initial_weights(notices: Iterable[Notice]) -> list[Notice]:
    """Leave out what would be false of the weights in a checkpoint, such as that a head is new."""
    return [notice for notice in notices if notice.code not in OF_INITIAL_WEIGHTS]


def _model(run: RankRun) -> str:
    model = f"{run.spec.architecture.model_type} ({run.parameters:,} parameters)"
    purpose = task_spec_of(run.config).name
    return f"Training {model} for {purpose} on {run.device.name}: {_layout(run)}, {run.precision}."


def _layout(run: RankRun) -> str:
    strategy = run.config.distributed_strategy
    text = str(run.mesh.layout)
    if run.mesh.layout.zero_ranks() == 1 or not strategy.zero1:
        return text
    joint = "and" if " with " in text else "with"
    return f"{text} {joint} ZeRO-{strategy.zero_stage}"


def _weights(run: RankRun) -> str:
    source = run.config.exp_manager.resume_from_checkpoint or run.config.model.pretrained
    origin = f"The weights come from {source}" if source else "The weights are new"
    lora = run.spec.lora
    if lora is None:
        return f"{origin}, and all of them train."

    whole_model = models.create(run.spec.architecture, run.spec.head, lora)
    trainable = sum(weight.numel() for weight in whole_model.parameters() if weight.requires_grad)
    targets = lora.targets if isinstance(lora.targets, str) else ", ".join(lora.targets)
    return f"{origin}. LoRA of rank {lora.rank} adapts {targets}: {trainable:,} parameters train."


def _commits(run: RankRun) -> list[str]:
    """Name what is read from the Hub as a config would pin it."""
    pins = [f"{each.repository.name}@{each.commit}" for each in run.config.commits.snapshots]
    return [f"From the Hub: {', '.join(pins)}."] if pins else []


def _data(run: RankRun) -> str:
    sampler = run.sampler
    epochs = sampler.consumed(run.total_steps) / sampler.size
    unit = "epoch" if epochs == 1 else "epochs"
    text = (
        f"{sampler.size:,} examples of up to {run.spec.fitted_length} tokens; "
        f"{run.total_steps:,} steps of {sampler.batch_size}, which is {epochs:.3g} {unit}."
    )
    if not run.validation_batches:
        text += " There is no validation."
    elif "trainer.val_check_interval" in run.config.origin.chosen:
        text += f" It validates every {run.config.trainer.val_check_interval} steps."
    return text


def _optimizer(run: RankRun) -> str:
    optim = run.config.model.optim
    schedule = _SCHEDULE_SHAPES[optim.sched.name]
    warmup_steps = optim.sched.warmup_in(run.total_steps)
    if warmup_steps:
        schedule = f"warm-up until step {warmup_steps:,}, then {schedule}"
    clip = run.config.trainer.gradient_clip_val
    clipping = f"Gradients are clipped at {shown(clip)}." if clip else "Gradients are not clipped."
    return f"The learning rate of {optim.name} is {optim.lr:g}: {schedule}. {clipping}"
