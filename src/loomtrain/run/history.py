"""Finding what a command's weights have been trained on, in the directories of their runs."""

import shutil
from pathlib import Path

from loomtrain.config import Config
from loomtrain.config.run_settings import OPTIONAL_SECTIONS, RunSettings
from loomtrain.errors import UserError
from loomtrain.run.directory import TRAINED_KEYS, RunDirectory
from loomtrain.run.held_out import shares_a_source
from loomtrain.run.stored import choices_in, run_around, settings_in
from loomtrain.specs.held_out import HeldOut
from loomtrain.tasks.reading.trained import History, is_file_of_keys
from loomtrain.utils.files import writing

_FRACTION = "data.val_fraction"
_SPLITS = "data.splits_string"
_TASK_KEYS = ("task", *(key for key in OPTIONAL_SECTIONS if not key.endswith(".peft")))
_WHOLE = "whole"  # an empty file, if the keys of the run's own data are among the others
# Of two texts' passages. Unrelated texts share some too, such as headings and notices.
_SHARE_OF_RELATED_TEXTS = 0.1


def history_of(config: Config) -> History:
    """Collect the keys of the run that the command scores or continues, and of its origins."""
    own_run = None
    if config.scored:
        own_run = run_around(config.scored)
    elif config.kept is not None:
        own_run = RunDirectory(config).path

    # A run has copied the keys of its origins, which may have been trained further since.
    if own_run and (own_run / TRAINED_KEYS).is_dir():
        is_whole = bool(config.scored) and (own_run / TRAINED_KEYS / _WHOLE).exists()
        return History(_files_in(own_run), is_whole)
    return History(_files_of_origins(config))


def keep_history(directory: RunDirectory, own_keys: tuple[Path, ...], continues: bool) -> None:
    """Store the keys of what the run trains on. If it `continues`, those that it has stay."""
    directory.fence.exit_if_replaced()
    folder = directory.path / TRAINED_KEYS
    if not continues:
        shutil.rmtree(folder, ignore_errors=True)
    is_new = not folder.exists()
    inherited = _files_of_origins(directory.config) if is_new else ()

    with writing(folder):
        folder.mkdir(exist_ok=True)
        for path in (*inherited, *own_keys):
            if not (folder / path.name).exists():
                draft = shutil.copyfile(path, folder / ".partial")
                draft.replace(folder / path.name)
        if not own_keys:
            (folder / _WHOLE).unlink(missing_ok=True)
        elif is_new:
            (folder / _WHOLE).touch()


def require_honest_split(config: Config, rule: HeldOut | None, own_keys: tuple[Path, ...]) -> None:
    """Refuse to hold out other parts of some data than the run did that made `model.pretrained`.

    That is for the data whose held-out parts cannot be looked up among that run's keys.
    """
    base_run = run_around(config.model.pretrained) if config.model.pretrained else None
    before = settings_in(base_run) if base_run else None
    if base_run is None or before is None or config.kept:
        return
    now = RunSettings.of(config)
    if any(now.values.get(key) != before.values.get(key) for key in _TASK_KEYS):
        return

    fix = None
    if config.data.data_prefix:
        fix = _fix_for_documents(now, before)
    elif rule and (shares_a_source(now, before) or _repeats_text(config, own_keys, base_run)):
        has_keys = (base_run / TRAINED_KEYS / _WHOLE).exists()
        is_looked_up = has_keys and rule.by == "content" and rule.passages is None
        if not is_looked_up:
            fix = _fix_for_fraction(now, before, rule, choices_in(base_run, before).held_out)
    if fix:
        raise UserError(
            f"The validation could take rows that {config.model.pretrained} was trained on, since "
            f"the split is not the one that its run had. {fix}"
        )


def _repeats_text(config: Config, own_keys: tuple[Path, ...], base_run: Path) -> bool:
    """Return whether the running text is partly that run's, whatever its files are called."""
    share = History(own_keys).share_of_text_in(History(_files_in(base_run)), config)
    return share >= _SHARE_OF_RELATED_TEXTS


def _fix_for_documents(now: RunSettings, before: RunSettings) -> str | None:
    same_files = now.values["data.data_prefix"] == before.values["data.data_prefix"]
    if same_files and now.values[_SPLITS] != before.values[_SPLITS]:
        return f"Use that one, with {_SPLITS}={before.values[_SPLITS]}"
    return None


def _fix_for_fraction(
    now: RunSettings, before: RunSettings, rule: HeldOut, rule_before: HeldOut | None
) -> str | None:
    same_fraction = now.trained[_FRACTION] == before.trained.get(_FRACTION)
    same_order = all(now.values[key] == before.values[key] for key in ("seed", "data.shuffle"))
    if rule == rule_before and (rule.by == "content" or (same_fraction and same_order)):
        return None
    if rule_before and rule_before.by == "content" and not same_fraction:
        return f"Use that one, with {_FRACTION}={before.trained[_FRACTION]}"
    return f"Name rows that it has not seen with data.val_dir, or set {_FRACTION}=0"


def _files_of_origins(config: Config) -> tuple[Path, ...]:
    files: dict[str, Path] = {}
    for source in (config.model.pretrained, config.exp_manager.resume_from_checkpoint):
        run_dir = run_around(source) if source else None
        if run_dir:
            files |= {path.name: path for path in _files_in(run_dir)}
    return tuple(files.values())


def _files_in(run_dir: Path) -> tuple[Path, ...]:
    paths = sorted((run_dir / TRAINED_KEYS).glob("[!.]*"))
    return tuple(path for path in paths if is_file_of_keys(path))
