"""Reading a run directory or a folder of checkpoints that the user names.

Such a folder may be a stranger's, so it is only data: nothing here imports, interpolates or fetches
what it names.
"""

import json
from contextlib import suppress
from pathlib import Path

from loomtrain.checkpoint import migrate
from loomtrain.checkpoint.manifest import MANIFEST, CorruptCheckpoint, step_folder, steps_in
from loomtrain.checkpoint.meta import Saved, read_meta
from loomtrain.config.run_settings import SOURCE, RunSettings
from loomtrain.config.secrets import expression_of
from loomtrain.errors import UserError
from loomtrain.resolve.locate import Kind, locate
from loomtrain.run.summary import Summary
from loomtrain.specs.data_choices import DataChoices
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.utils.hub import read_json
from loomtrain.utils.storage import Folder

SETTINGS = "settings.json"
SUMMARY = "summary.json"


def settings_in(run_dir: Path) -> RunSettings | None:
    """Return the settings of the run in a directory, or None if it holds no run."""
    if locate(run_dir) is not Kind.RUN:
        return None
    path = run_dir / SETTINGS
    if not path.is_file():
        return _settings_of_old_run(run_dir)
    try:
        stored = json.loads(path.read_bytes())
        return RunSettings.from_json(migrate.upgrade_settings(stored))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} cannot be read ({error!r}). Copy it back from `settings` in a checkpoint's "
            "state.json."
        ) from error


def choices_in(run_dir: Path, settings: RunSettings) -> DataChoices:
    """Return what the run with those settings chose from its data.

    It may have no checkpoint that tells.
    """
    path = run_dir / SETTINGS
    if path.is_file():
        stored = read_json(path).get("choices", {})
    else:
        stored = migrate.choices_of_old_run(settings)
    return DataChoices.from_json(stored)


def _settings_of_old_run(run_dir: Path) -> RunSettings | None:
    incomplete = migrate.settings_of_old_run(run_dir, model_config=None)
    if incomplete is None:
        return None

    # Some of its defaults followed from the model.
    root = _local_checkpoints(run_dir, incomplete)
    saved = latest_readable(root) if root else None
    if saved:
        return migrate.settings_of_old_run(run_dir, saved.meta.model.config)
    exported_config = run_dir / "model/config.json"
    if exported_config.is_file():
        return migrate.settings_of_old_run(run_dir, read_json(exported_config))
    return incomplete


def run_around(source: str) -> Path | None:
    """Return the run directory that `source` is, or whose model or checkpoint it is."""
    folder = Path(source).absolute()
    if locate(source) in (Kind.NAME, Kind.REMOTE):
        return None
    candidates = [folder, folder.parent]
    if folder.parent.name == "checkpoints":
        candidates.append(folder.parent.parent)
    for candidate in candidates:
        if locate(candidate) is Kind.RUN:
            return candidate
    return None


def summary_in(run_dir: Path, name: str = SUMMARY) -> Summary | None:
    """Return how the run's last job ended, or None if it has left no summary."""
    try:
        stored = json.loads((run_dir / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:  # a crash of the machine may have emptied it
        return None
    if not isinstance(stored, dict) or "status" not in stored or "global_step" not in stored:
        return None
    try:
        return Summary.from_json(stored)
    except TypeError:  # no version wrote it
        return None


def has_finished(run_dir: Path) -> bool:
    summary = summary_in(run_dir)
    return summary is not None and summary.status == "finished"


def exported_best(run_dir: Path) -> int | None:
    """Return the step of the run's `model/`, if that is its best one and not its last."""
    summary = summary_in(run_dir)
    if summary is None or summary.exported_step == summary.global_step:
        return None
    # It becomes part of a path, and a stranger's file may hold anything.
    return summary.exported_step if isinstance(summary.exported_step, int) else None


def prompt_form_missing_from(source: str) -> str | None:
    """Return the form of prompt that a run trained, if its chat template does not write that."""
    run_dir = run_around(source)
    summary = summary_in(run_dir) if run_dir else None
    if summary is None:
        return None
    return migrate.prompt_form_of_old_run(summary.metrics)


def classes_of(source: str) -> tuple[str, ...]:
    """Return the classes of a run or a checkpoint. There are none if it holds no such weights."""
    with suppress(UserError, OSError):
        model = read_meta(find_checkpoint(source, prefer_exported=True)).model
        return () if model.head is Head.LM else model.architecture.labels
    with suppress(UserError, OSError):
        return Architecture(read_json(Path(source, "model/config.json")), checked=False).labels
    return ()


def latest_readable(root: Folder) -> Saved | None:
    """Return the newest checkpoint in a folder whose state.json is intact."""
    for step in steps_in(root):
        folder = step_folder(root, step)
        with suppress(CorruptCheckpoint):
            return Saved(folder, read_meta(folder))
    return None


def checkpoints_of(run_dir: Path, settings: RunSettings) -> Folder:
    """Return the folder of a run's checkpoints.

    A URL is refused, since the user has not named it.
    """
    root = _local_checkpoints(run_dir, settings)
    if root:
        return root
    url = settings.values["exp_manager.checkpoint_dir"]
    raise UserError(
        f"The run in {run_dir} has its checkpoints at {expression_of(url) or url}, and loomtrain "
        "opens no URL that only a folder names. If you trust it, name that URL in place of the "
        "run."
    )


def _local_checkpoints(run_dir: Path, settings: RunSettings) -> Folder | None:
    location = settings.values.get("exp_manager.checkpoint_dir") or str(run_dir / "checkpoints")
    return Folder(location) if isinstance(location, str) and "://" not in location else None


def find_checkpoint(source: str, prefer_exported: bool) -> Folder:
    """Find the checkpoint that a path or URL stands for.

    A run or a folder of checkpoints means its newest.

    With `prefer_exported`, a run that exported its best step means that step. Whoever wants the
    run's model sets it.
    """
    settings = settings_in(Path(source)) if locate(source) is Kind.RUN else None
    if settings:
        return _checkpoint_of_run(source, settings, prefer_exported)

    folder = Folder(source)
    if folder.has(MANIFEST):
        return folder
    if not folder.names():
        raise UserError(
            f"{folder} does not exist or is empty. "
            f"Name a checkpoint, such as {_example_for(source)}"
        )
    for root in (folder / "checkpoints", folder):
        steps = steps_in(root)
        if steps:
            return step_folder(root, max(steps))
    return folder  # opening it says what it lacks


def _example_for(missing: str) -> str:
    """Return the newest checkpoint beside one that is not there, or else a made-up one."""
    if locate(missing) is not Kind.REMOTE and locate(Path(missing).parent) is Kind.CHECKPOINTS:
        root = Folder(str(Path(missing).parent))
        steps = steps_in(root)
        if steps:
            return str(step_folder(root, max(steps)))
    return "RUN/checkpoints/step-100"


def _checkpoint_of_run(source: str, settings: RunSettings, prefer_exported: bool) -> Folder:
    run_dir = Path(source)
    root = checkpoints_of(run_dir, settings)
    best = exported_best(run_dir) if prefer_exported else None
    if best is not None:
        return step_folder(root, best)
    steps = steps_in(root)
    if not steps:
        model = run_dir / "model"
        fix = "Train it first."
        if model.is_dir():
            fix = f"To train from its exported model, set {SOURCE}=null model.pretrained={model}"
        raise UserError(f"The run in {source} has no checkpoint in {root}. {fix}")
    return step_folder(root, max(steps))
