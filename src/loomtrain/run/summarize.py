"""Making the summary of a job that has come to its end."""

from dataclasses import dataclass

from loomtrain.checkpoint.meta import TrainState
from loomtrain.config import Config
from loomtrain.config.run_settings import shareable
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.rank import RankRun
from loomtrain.resolve.sources import splits_of
from loomtrain.run.best import BestStep
from loomtrain.run.compare import Identity
from loomtrain.run.directory import RunDirectory
from loomtrain.run.finished import model_digest
from loomtrain.run.saving import data_digest, validation_digest
from loomtrain.run.summary import Summary
from loomtrain.run.validation_details import class_scores_of, confusion_of, worst_examples_of
from loomtrain.specs.layout import Layout


@dataclass(frozen=True)
class RankUsage:
    peak_bytes: int
    peak_reserved_bytes: int
    graphs_compiled: int
    graphs_from_cache: int


def gather_usage(run: RankRun) -> list[RankUsage]:
    """Return on the first rank what each rank has used. All ranks call this."""
    compiled, from_cache = run.device.graph_counts()
    usage = RankUsage(
        run.device.peak_bytes(), run.device.peak_reserved_bytes(), compiled, from_cache
    )
    return run.mesh.object_group.gather_object(usage)


def make_summary(
    run: RankRun,
    identity: Identity,
    directory: RunDirectory,
    train_state: TrainState,
    best: BestStep,
    usage: list[RankUsage],
    details: ValidationDetails,
    *,
    interrupted: bool,
    first_step_seconds: float | None,
    exported_step: int | None,
) -> Summary:
    metrics = train_state.validation | train_state.metrics
    metrics.pop("global_step", None)
    stopped_early = best.out_of_patience and train_state.step < run.total_steps and not interrupted
    restarts = directory.restarts()
    return Summary(
        status="interrupted" if interrupted else "finished",
        global_step=train_state.step,
        metrics=metrics,
        max_steps=run.total_steps,
        base_model=_base_model(run.config),
        model_type=run.spec.architecture.model_type,
        parameters=run.parameters,
        train_data=_train_data(run.config),
        validation_data=_validation_data(run.config) if run.validation_batches else [],
        seconds=round(directory.seconds_so_far(), 1),
        monitor=best.monitor.metric if run.validation_batches else None,
        best_step=best.step,
        best_validation=best.validation or None,
        stopped_early=stopped_early,
        validations_since_best=best.validations_since if stopped_early else None,
        exported_step=exported_step,
        data_digest=data_digest(run),
        model_digest=model_digest(identity),
        validation_digest=validation_digest(run),
        restarts=len(restarts),
        restart_seconds=round(sum(restart.seconds for restart in restarts), 1),
        device=run.device.name,
        precision=run.precision,
        layout=_sizes_of(run.mesh.layout),
        peak_bytes=[rank.peak_bytes for rank in usage],
        peak_reserved_bytes=[rank.peak_reserved_bytes for rank in usage],
        first_step_seconds=first_step_seconds,
        graphs_compiled=sum(rank.graphs_compiled for rank in usage),
        graphs_from_cache=sum(rank.graphs_from_cache for rank in usage),
        run_dir=str(directory.path),
        class_scores=class_scores_of(run.spec, details) or None,
        confusion=confusion_of(run.spec, details) or None,
        worst_examples=worst_examples_of(run.spec, details) or None,
    )


def _base_model(config: Config) -> str | None:
    # These values hold no password, and nothing that came from the environment.
    settings = shareable(config)
    return settings["model"]["pretrained"] or settings["exp_manager"]["resume_from_checkpoint"]


def _train_data(config: Config) -> list[str]:
    data = shareable(config)["data"]
    if data["data_prefix"]:
        return [entry for entry in data["data_prefix"] if isinstance(entry, str)]
    if isinstance(data["train_dir"], list):
        return [source["path"] for source in data["train_dir"]]
    return [data["train_dir"]]


def _validation_data(config: Config) -> list[str]:
    val_dir = shareable(config)["data"]["val_dir"]
    if val_dir:
        return list(val_dir.values()) if isinstance(val_dir, dict) else [val_dir]
    share = splits_of(config).validation if config.data.data_prefix else config.data.val_fraction
    return [f"{100 * share:.3g}% of the training data"]


def _sizes_of(layout: Layout) -> dict[str, int]:
    sizes = {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp, "virtual_pp": layout.virtual_pp}
    if layout.cp > 1:
        sizes["cp"] = layout.cp
    if layout.ep > 1:
        sizes["ep"] = layout.ep
    return sizes
