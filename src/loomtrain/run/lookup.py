"""Finding the run that a command has begun or starts from, and taking over that run's choices.

This is why a default can change: it decides only for runs that have not begun.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loomtrain.checkpoint.commits import commits_of
from loomtrain.checkpoint.meta import CheckpointMeta, read_meta
from loomtrain.config import Config
from loomtrain.config.run_settings import START_KEYS, RunSettings
from loomtrain.errors import UserError, short_list
from loomtrain.resolve.commits import with_commits_of
from loomtrain.resolve.load import DEFAULT, leaves_quickstart
from loomtrain.resolve.locate import METRICS_FILE, Kind, locate
from loomtrain.resolve.targets import register_users_family
from loomtrain.run.choices import ADAPTER_KEYS, with_choices_of
from loomtrain.run.command import Command
from loomtrain.run.directory import RunDirectory, experiment_dir
from loomtrain.run.held_out import choices_to_keep
from loomtrain.run.moved import only_moved, paths_in
from loomtrain.run.stored import (
    choices_in,
    find_checkpoint,
    has_finished,
    latest_readable,
    settings_in,
)
from loomtrain.utils.hub import has_weights
from loomtrain.utils.storage import Folder

_PRETRAINED = "model.pretrained"
_CHECKPOINT_DIR = "exp_manager.checkpoint_dir"


def continuing(config: Config, remote: bool = False) -> Config:
    """Return the config with the choices of its own run, or of the checkpoint that it forks.

    Only with `remote` are checkpoints at a URL looked at.
    """
    with suppress(UserError):  # which is reported with the config's other problems
        register_users_family(config)
    command = Command(config)
    config = _in_its_directory(command)
    directory = RunDirectory(config)

    latest = _latest_checkpoint(directory, remote)
    if latest:
        return going_on_from(config, latest)

    parent = _named_checkpoint(config, remote)
    stored = settings_in(directory.path)
    if stored:
        config = with_choices_of(config, command.in_todays_terms(stored))
        config = with_commits_of(config, stored.commits)
        choices = choices_in(directory.path, stored)
        # Without a checkpoint or a result the run trains from its start, and can look at its data
        # anew.
        if has_finished(directory.path) or choices.tolerates_mistakes:
            return replace(config, kept=choices_to_keep(config, stored, choices))
    if parent is None:
        return config
    if not config.model.weight_init_only:
        return going_on_from(config, parent)

    # A new run takes only what the weights need: the adapter's form, and the rows that they have
    # not seen.
    config = with_choices_of(config, command.in_todays_terms(parent.settings), among=ADAPTER_KEYS)
    config = with_commits_of(config, commits_of(parent), with_data=False)
    choices = replace(parent.choices, target_scale=None)
    return replace(config, kept=choices_to_keep(config, parent.settings, choices))


def going_on_from(config: Config, meta: CheckpointMeta) -> Config:
    """Return the config with all that a checkpoint's run has chosen."""
    config = with_choices_of(config, Command(config).in_todays_terms(meta.settings))
    config = with_commits_of(config, commits_of(meta))
    return replace(config, kept=choices_to_keep(config, meta.settings, meta.choices))


def has_begun(config: Config, run_dir: Path) -> bool:
    """Return whether a directory holds the run that this config's command began."""
    stored = settings_in(run_dir)
    return stored is not None and not Command(config).changes_from(stored)


def experiment_dirs(config: Config) -> list[Path]:
    """List the folders in which this command may have begun a run."""
    folders = [experiment_dir(config)]
    request = config.origin.request
    if request and leaves_quickstart(request) and config.name == Config.name:
        folders.append(experiment_dir(replace(config, name=DEFAULT)))
    return folders


def unfinished_run_nearby(config: Config) -> str | None:
    """Describe the most similar unfinished run, for a user who may have meant to resume it."""
    if config.exp_manager.explicit_log_dir:
        return None
    command = Command(config)
    own = RunDirectory(config).path
    changes = {}
    for run_dir, stored in _runs_nearby(config):
        can_resume = any(run_dir.glob("checkpoints/step-*")) and not has_finished(run_dir)
        if can_resume and run_dir.resolve() != own:
            changes[run_dir] = command.changes_from(stored)
    if not changes:
        return None
    nearest = min(changes, key=lambda run_dir: len(changes[run_dir]))
    return (
        f"This is not the unfinished run in {nearest}, which differs in "
        f"{short_list(changes[nearest])}. To resume that one, run: loomtrain train "
        f"{nearest / 'config.yaml'}"
    )


def _in_its_directory(command: Command) -> Config:
    """Return the config with the directory of its run.

    That is not always where the fingerprint says: an earlier version may have begun the run, or
    its files may have moved.
    """
    config = command.config
    if config.exp_manager.explicit_log_dir or config.found_in:
        return config
    directory = RunDirectory(config)
    if has_begun(config, directory.path):
        return config

    runs = dict(_runs_nearby(config))
    found = [run_dir for run_dir, stored in runs.items() if not command.changes_from(stored)]
    if not found:
        found = [
            run_dir for run_dir, stored in runs.items() if _has_moved(command, run_dir, stored)
        ]
    if not found and config.exp_manager.checkpoint_dir and directory.names_own_checkpoint:
        # It will write to that run's checkpoints, and only that run's directory knows which of them
        # must stay.
        folder = command.settings.values[_CHECKPOINT_DIR]
        found = [
            run_dir for run_dir, stored in runs.items() if stored.values[_CHECKPOINT_DIR] == folder
        ]
    if not found:
        return config

    run_dir = max(found, key=lambda path: (path / METRICS_FILE).stat().st_mtime)
    name = config.name if config.exp_manager.name else run_dir.parent.name
    return replace(config, found_in=str(run_dir.resolve()), name=name)


def _runs_nearby(config: Config) -> Iterator[tuple[Path, RunSettings]]:
    for folder in experiment_dirs(config):
        for path in sorted(folder.glob("*")):
            # Any other name is a sweep's, or that of a run which the user has set aside.
            if not re.fullmatch(r"[0-9a-f]{8}", path.name):
                continue
            with suppress(UserError, OSError):  # another run's damage must not stop this one
                stored = settings_in(path)
                if stored:
                    yield path, stored


def _has_moved(command: Command, run_dir: Path, stored: RunSettings) -> bool:
    """Return whether the command differs from the run's only in where its files are.

    The start checks their content.
    """
    asked = command.as_read_for(stored).asked
    changes = command.changes_from(stored)
    for key in changes:
        before = stored.asked.get(key)
        now = asked.get(key)
        if before is None or now is None or key in START_KEYS:
            return False
        if any(os.path.lexists(path) for path in paths_in(before) - paths_in(now)):
            return False  # both exist, so the user means another
        if key != _PRETRAINED and not only_moved(before, now):
            return False

    root = Folder(command.config.exp_manager.checkpoint_dir or str(run_dir / "checkpoints"))
    latest = latest_readable(root) if root.is_local else None
    if latest is None:
        return False
    return _PRETRAINED not in changes or _is_base_of(asked[_PRETRAINED], latest.meta)


def _is_base_of(source: str, meta: CheckpointMeta) -> bool:
    if meta.model.base is None or locate(source) is not Kind.MODEL:
        return False
    return has_weights(Path(source), meta.model.base.digest)


def _latest_checkpoint(directory: RunDirectory, remote: bool) -> CheckpointMeta | None:
    root = Folder(directory.checkpoints)
    if root.is_local or remote:
        with suppress(OSError):  # claiming the folder reports that
            latest = latest_readable(root)
            return latest.meta if latest else None
    return None


def _named_checkpoint(config: Config, remote: bool) -> CheckpointMeta | None:
    source = config.exp_manager.resume_from_checkpoint
    if not source or locate(source) is Kind.NXDT or (locate(source) is Kind.REMOTE and not remote):
        return None
    with suppress(UserError, OSError):  # opening it reports that, if the run needs it
        return read_meta(find_checkpoint(source, prefer_exported=config.model.weight_init_only))
    return None
