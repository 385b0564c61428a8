"""From the name that `predict` is given to a model that `transformers` can load."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from loomtrain.errors import RunError, UserError, short_list
from loomtrain.inference.workers import in_turn
from loomtrain.interop.hf.input_settings import read_input_settings
from loomtrain.resolve.locate import METRICS_FILE, Kind, locate
from loomtrain.run.stored import find_checkpoint, has_finished, run_around, settings_in
from loomtrain.utils.files import DiskFullError, writing
from loomtrain.utils.hub import ModelSource, model_file, model_source, refuse_adapter
from loomtrain.utils.repositories import Repository


@dataclass(frozen=True)
class Weights:
    name: str  # as the user is told
    model: ModelSource
    trained: dict[str, Any] | None  # the settings of the model's run by dotted key, if known


def find_weights(source: str, scratch: Path) -> Weights:
    """Find the model that `source` stands for. A checkpoint is exported into `scratch`."""
    model = _exported_model(source)
    if model is None:
        # In a process of its own, so that this one stays without threads and can fork the ranks.
        [weights] = in_turn([partial(_export_checkpoint, source, scratch / "model")], scratch)
        return weights
    return Weights(str(model), model, read_input_settings(model) or _settings_around(source))


def _settings_around(source: str) -> dict[str, Any] | None:
    """Return the settings of the run that a model lies in, for one that does not carry them."""
    run_dir = run_around(source)
    settings = settings_in(run_dir) if run_dir else None
    return settings.values if settings else None


def _exported_model(source: str) -> ModelSource | None:
    """Return the folder or Hub commit of a model. None means that a checkpoint must be exported."""
    folder = Path(source)
    kind = locate(source)
    if kind is Kind.RUN:
        # An unfinished run's `model/` is from before it was continued.
        is_current = has_finished(folder) and (folder / "model").is_dir()
        return folder / "model" if is_current else None
    if kind in (Kind.CHECKPOINT, Kind.CHECKPOINTS, Kind.REMOTE):
        return None

    cannot_be_on_the_hub = (
        source.startswith(("/", ".")) or Repository.parse(source).name.count("/") > 1
    )
    if folder.is_file() or (cannot_be_on_the_hub and not folder.exists()):
        raise UserError(
            f"{source} is not a folder. "
            "Name a run directory, a checkpoint, a model folder or a Hub model."
        )
    model = model_source(source)
    refuse_adapter(model)
    if model_file(model, "config.json"):
        return model

    runs = sorted(path.parent for path in folder.glob(f"*/{METRICS_FILE}"))
    if runs:
        raise UserError(f"{source} holds no model. Name one of its runs: {short_list(runs, 3)}")
    raise UserError(f"{source} holds no model. Name a run, a checkpoint or a model.")


def _export_checkpoint(source: str, out: Path) -> Iterator[Weights]:
    from loomtrain.interop.base_model import open_checkpoint  # these load torch
    from loomtrain.interop.hf.export import export

    checkpoint = open_checkpoint(find_checkpoint(source, prefer_exported=True))
    try:
        with writing(out):
            export(checkpoint, out)
    except DiskFullError as error:
        raise RunError(
            f"A checkpoint's model is written to a temporary folder first, and {out.parent.parent} "
            "is full. Set the variable TMPDIR to a folder with room, or run `loomtrain export` on "
            "the checkpoint and name the result."
        ) from error
    yield Weights(str(checkpoint.folder), out, checkpoint.meta.settings.values)
