"""`train -m`: each combination of the overrides' values in turn, and a table that compares them."""

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from loomtrain.commands.train import problems, train
from loomtrain.config import Config
from loomtrain.config.overrides import parse_request, swept
from loomtrain.config.request import ConfigRequest
from loomtrain.config.run_settings import SOURCE, fingerprint
from loomtrain.errors import Interrupted, RunError, UserError
from loomtrain.launch.environment import detect_launcher
from loomtrain.launch.process import SubprocessCall
from loomtrain.resolve.effects import accounting_for
from loomtrain.resolve.load import load_request
from loomtrain.resolve.tasks import validation_metrics
from loomtrain.run.directory import RunDirectory, experiment_dir
from loomtrain.run.lookup import continuing, experiment_dirs, has_begun
from loomtrain.run.report import shown, write_sweep_report
from loomtrain.run.section import Table
from loomtrain.run.summary import Status
from loomtrain.utils import console
from loomtrain.utils.files import digest
from loomtrain.utils.signals import SIGNALS, handlers_restored

_MOST_RUNS = 1000
_LONGEST_NAME = 64  # of a run's folder, before its hash
_HASH_LENGTH = 8
# These name the folder around the runs, so they have an effect although each run's own is set.
_NAMING_KEYS = ("name", "exp_manager.name", "exp_manager.exp_dir")
_COLUMN_TITLES = {"global_step": "step", "reduced_train_loss": "loss"}


@dataclass(frozen=True)
class _Result:
    """How one combination went."""

    status: Status
    directory: RunDirectory | None = None  # None if its config was refused
    figures: dict[str, Any] = field(default_factory=dict)  # as in summary.json
    was_signalled: bool = False  # then the sweep ends with it


def sweep(name: str, overrides: Sequence[str]) -> Status:
    """Train every combination, and return the worst way in which one ended."""
    launched = detect_launcher()
    if not launched.is_alone:
        raise UserError(
            f"A sweep needs one process, but {launched.launcher} started several. "
            "Submit a job per value."
        )
    runs = _load_all(combinations(parse_request(name, overrides)))

    results: dict[str, _Result] = {}
    for number, (title, run) in enumerate(runs.items(), start=1):
        console.say(f"\nRun {number} of {len(runs)}: {title}")
        if isinstance(run, UserError):
            console.say(str(run))
            results[title] = _Result("failed")
        else:
            results[title] = _train_in_subprocess(run)
        if results[title].was_signalled:
            break

    _compare(f"Sweep of {name}", results)
    if any(result.was_signalled or result.status == "interrupted" for result in results.values()):
        return "interrupted"
    if any(result.status == "failed" for result in results.values()):
        return "failed"
    return "finished"


def combinations(request: ConfigRequest) -> dict[str, ConfigRequest]:
    """Return each run's request, under a title made of the overrides that vary."""
    choices = [list(islice(swept(override), _MOST_RUNS + 1)) for override in request.overrides]
    if math.prod(len(values) for values in choices) > _MOST_RUNS:
        raise UserError(f"This sweep has more than {_MOST_RUNS:,} combinations. Split it.")

    varying = [position for position, values in enumerate(choices) if len(values) > 1]
    requests = {}
    for overrides in product(*choices):
        title = " ".join(overrides[position].word for position in varying)
        requests[title or str(request.described)] = replace(request, overrides=overrides)
    return requests


def _load_all(requests: dict[str, ConfigRequest]) -> dict[str, Config | UserError]:
    """Load each config before any trains. A mistake stops the sweep only if all have one."""
    runs: dict[str, Config | UserError] = {}
    mistakes = []
    for title, request in requests.items():
        try:
            runs[title] = load_request(request, problems, partial(_in_own_directory, title=title))
        except UserError as error:
            runs[title] = error
            mistakes.append(error)
    if mistakes and len(mistakes) == len(runs):
        raise mistakes[0]
    return runs


def _in_own_directory(config: Config, title: str) -> Config:
    run_dir = _directory_for(config, title)
    manager = replace(config.exp_manager, explicit_log_dir=str(run_dir))
    if manager.checkpoint_dir:
        own_checkpoints = f"{manager.checkpoint_dir.rstrip('/')}/{run_dir.name}"
        manager = replace(manager, checkpoint_dir=own_checkpoints)
    config = accounting_for(replace(config, exp_manager=manager), _NAMING_KEYS)
    return continuing(config, remote=True)


def _directory_for(config: Config, title: str) -> Path:
    """Name a run's folder by its title. The fingerprint is the same for any layout or length."""
    named_root = config.exp_manager.explicit_log_dir
    root = Path(named_root or experiment_dir(config)).absolute()
    readable = folder_name(title)
    suffix = digest([title, fingerprint(config)])[:_HASH_LENGTH]
    run_dir = root / f"{readable}-{suffix}"
    if run_dir.exists():
        return run_dir

    # An earlier version may have begun this run, under another fingerprint.
    any_suffix = "[0-9a-f]" * _HASH_LENGTH
    folders = [root] if named_root else experiment_dirs(config)
    for folder in folders:
        for earlier in sorted(folder.absolute().glob(f"{readable}-{any_suffix}")):
            if has_begun(config, earlier):
                return earlier
    return run_dir


def folder_name(title: str) -> str:
    """Shorten a title to safe characters: "model.optim.lr=0.1 seed=2" is "lr-0.1-seed-2"."""
    without_sections = re.sub(r"[\w.]+\.(?=\w+=)", "", title)
    safe = re.sub(r"[^\w.]+", "-", without_sections)
    return safe[:_LONGEST_NAME].strip("-.")


def _train_in_subprocess(config: Config) -> _Result:
    """Train in a new interpreter, since a process can set up only one device and layout."""
    directory = RunDirectory(config)
    call = SubprocessCall(train, config)
    was_signalled = False

    def ask_to_stop(number: int, frame: object) -> None:
        nonlocal was_signalled
        was_signalled = True
        call.process.terminate()

    with handlers_restored():
        for number in SIGNALS:
            signal.signal(number, ask_to_stop)
        try:
            summary = call.result()
        except (UserError, RunError, Interrupted) as error:
            _explain(error, directory)
            status: Status = "interrupted" if was_signalled else "failed"
            return _Result(status, directory, was_signalled=was_signalled)
    return _Result(summary["status"], directory, summary, was_signalled)


def _explain(error: Exception, directory: RunDirectory) -> None:
    console.say(str(error))
    # If that advice were given to the sweep, every run would go on from this one.
    if f"{SOURCE}=" in str(error):
        console.say(
            "Give those overrides to this run alone, as in: "
            f"loomtrain train {directory.path / 'config.yaml'} ..."
        )


def _compare(title: str, results: dict[str, _Result]) -> None:
    """Print the table. If several runs have begun, write a report beside them too."""
    table = _table(results)
    begun = {}
    for name, result in results.items():
        if result.directory and result.directory.path.is_dir():
            begun[name] = result.directory
    if len(begun) > 1:
        first = next(iter(begun.values()))
        write_sweep_report(first.path.parent, title, table, begun)
    console.say(f"\n{console.table(table)}")


def _table(results: dict[str, _Result]) -> Table:
    keys = _figures_to_compare(list(results.values()))
    titles = [_COLUMN_TITLES.get(key, key) for key in keys]
    rows = [["run", "status", *titles, "directory"]]
    for name, result in results.items():
        figures = [shown(result.figures.get(key)) for key in keys]
        folder = result.directory.path.name if result.directory else "-"
        rows.append([name, result.status, *figures, folder])
    return rows


def _figures_to_compare(results: list[_Result]) -> list[str]:
    """List the summaries' keys that get a column. At least one run has each."""
    candidates = list(_COLUMN_TITLES)
    reported: set[str] = set()
    for result in results:
        reported.update(result.figures)
        if result.directory:
            candidates += validation_metrics(result.directory.config)
    candidates.append("best_step")
    return [key for key in dict.fromkeys(candidates) if key in reported]
