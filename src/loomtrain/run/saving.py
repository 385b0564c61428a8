"""From a rank's run to a checkpoint."""

from collections.abc import Container
from dataclasses import asdict, dataclass

from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.meta import BaseModel, CheckpointMeta, ModelMeta, TrainingData, TrainState
from loomtrain.checkpoint.snapshot import Snapshot, stored_name, tensors_to_save
from loomtrain.config.run_settings import RunSettings, to_yaml
from loomtrain.config.secrets import without_passwords
from loomtrain.engine.rank import RankRun
from loomtrain.interop.base_model import base_opener
from loomtrain.resolve.sources import pretrained_of
from loomtrain.resolve.tasks import validation_metrics
from loomtrain.run.directory import RunDirectory
from loomtrain.utils.files import digest


@dataclass(frozen=True)
class Lineage:
    """What a run's start has settled, and each of its checkpoints repeats."""

    run_id: str | None = None
    base: BaseModel | None = None
    code: str | None = None
    began_from: str | None = None


def checkpoint_manager(run: RankRun, directory: RunDirectory) -> CheckpointManager:
    config = run.config
    keep = config.exp_manager.checkpoint_callback_params
    root = directory.checkpoint_folder
    open_base = base_opener(elsewhere=pretrained_of(config))
    return CheckpointManager(root, keep, run.mesh.checkpoint, validation_metrics(config), open_base)


def snapshot(
    run: RankRun, train_state: TrainState, lineage: Lineage, with_optimizer: bool = True
) -> Snapshot:
    """Collect this rank's part of a checkpoint. The tensors are not copied."""
    optimizer = run.optimizer if with_optimizer else None
    pretrained = run.spec.pretrained
    in_base: Container[str] = ()
    if pretrained and lineage.base and lineage.base.holds_frozen_weights:
        in_base = pretrained.found
    tensors = tensors_to_save(run.buckets, optimizer, in_base)
    if run.mesh.rank != 0:
        return Snapshot(tensors)

    files = {"config.yaml": to_yaml(run.config).encode(), **run.spec.objective.state_dict()}
    for name, content in run.spec.model_files().items():
        files[stored_name(name)] = content
    meta = meta_of(run, train_state, lineage, tensors.counters)
    return Snapshot(tensors, meta.to_json(), files)


def meta_of(
    run: RankRun, train_state: TrainState, lineage: Lineage, counters: dict[str, float]
) -> CheckpointMeta:
    return CheckpointMeta(
        train_state=train_state,
        consumed=run.sampler.consumed(train_state.step),
        data=training_data(run),
        model=model_meta(run, lineage.base),
        optimizer_counters=counters,
        settings=RunSettings.of(run.config),
        choices=run.spec.data.choices,
        code=lineage.code,
        run_id=lineage.run_id,
        began_from=without_passwords(lineage.began_from) if lineage.began_from else None,
        validation_digest=validation_digest(run),
    )


def training_data(run: RankRun) -> TrainingData:
    digests = run.spec.data.training_digests
    others = {name: value for name, value in digests.items() if name != "train"}
    return TrainingData(rows=run.sampler.size, content=digests.get("train"), digests=others)


def data_digest(run: RankRun) -> str:
    return digest(asdict(training_data(run)))


def validation_digest(run: RankRun) -> str:
    return digest(run.spec.data.validation_digests)


def model_meta(run: RankRun, base: BaseModel | None) -> ModelMeta:
    lora = run.spec.lora
    return ModelMeta(
        config=run.spec.architecture.hf,
        head=run.spec.head,
        dtype=str(run.dtype).removeprefix("torch."),
        lora=asdict(lora) if lora else None,
        base=base,
    )
