"""The run directory: where it is, who may write to it, and its small files."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from loomtrain.checkpoint.claim import Owner
from loomtrain.config import Config
from loomtrain.config.run_settings import START_KEYS, RunSettings, fingerprint, to_yaml
from loomtrain.config.secrets import without_passwords
from loomtrain.errors import UserError, short_list
from loomtrain.resolve.locate import METRICS_FILE
from loomtrain.run.records import Record, Restart, finite, read_records, survives_restart, work_lost
from loomtrain.run.stored import SETTINGS, SUMMARY, settings_in, summary_in
from loomtrain.run.summary import Status, Summary
from loomtrain.specs.data_choices import DataChoices
from loomtrain.utils.fencing import Fence
from loomtrain.utils.files import atomic_write, digest, writing
from loomtrain.utils.storage import Folder

logger = logging.getLogger(__name__)

LOGGER_IDS = "loggers.json"
TRAINED_KEYS = ".trained"
_CONFIG = "config.yaml"
_STARTS = "starts.jsonl"
_WEIGHTS = ".weights"
# What every run may replace.
_OUTPUTS = (
    _CONFIG,
    SETTINGS,
    METRICS_FILE,
    SUMMARY,
    LOGGER_IDS,
    _STARTS,
    "model",
    "adapter",
    _WEIGHTS,
    TRAINED_KEYS,
)

_LOCK_TIMEOUT = 3  # seconds: the ranks of a killed job take a moment to go


def experiment_dir(config: Config) -> Path:
    """Return the folder around the runs of one name."""
    return Path(config.exp_manager.exp_dir or "runs", config.exp_manager.name or config.name)


class RunDirectory:
    """The place of a config's run. Making one touches no file.

    A training job passes its rank's `fence`, and writes to the run's folders only through this
    class and the `Folder`s that it gives out. A stale rank then ends at its first write.
    """

    def __init__(self, config: Config, fence: Fence | None = None) -> None:
        manager = config.exp_manager
        default = config.found_in or experiment_dir(config) / fingerprint(config)
        self.config = config
        self.fence = fence or Fence()
        self.path = Path(manager.explicit_log_dir or default).resolve()
        self.checkpoints = manager.checkpoint_dir or str(self.path / "checkpoints")
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.profile = self.path / "profile"
        self.report = self.path / "report.html"
        self.transcript = self.path / "log.txt"
        self.lock_file = self.path / ".lock"
        self._has_warned_of_metrics = False
        self._began_at = time.monotonic()
        self._seconds_before = 0.0  # of the run's earlier jobs

    @property
    def folder(self) -> Folder:
        return Folder(str(self.path), self.fence)

    @property
    def checkpoint_folder(self) -> Folder:
        return Folder(self.checkpoints, self.fence)

    @property
    def weights_folder(self) -> Folder:
        """Where a run without checkpoints keeps the weights that it is going to export."""
        return self.folder / _WEIGHTS

    @property
    def names_own_checkpoint(self) -> bool:
        """Whether `resume_from_checkpoint` is this run, or lies among its checkpoints."""
        source = self.config.exp_manager.resume_from_checkpoint or ""
        if source == str(self.path):
            return True
        return f"{source}/".startswith(self.checkpoints.rstrip("/") + "/")

    def new_run_hint(self) -> str:
        free = _first_unused(f"{self.path}-", 2)
        hint = f"To start a new run, add exp_manager.explicit_log_dir={free}"
        if self.config.exp_manager.checkpoint_dir:
            hint += f" exp_manager.checkpoint_dir={self._unused_checkpoint_dir(free)}"
        return hint

    def _unused_checkpoint_dir(self, run_dir: Path) -> str:
        """Name a folder beside this run's checkpoints, for the new run in `run_dir`."""
        location = without_passwords(self.checkpoints).rstrip("/")
        if "://" in location:
            return f"{location}-{run_dir.name}"
        return str(_first_unused(f"{location}-", 2))

    # Taking the directory

    @contextmanager
    def lock(self) -> Iterator[None]:
        lock = FileLock(self.lock_file, _LOCK_TIMEOUT)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is running in {self.path}. {self.new_run_hint()}"
            ) from None
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written: {error.strerror}. Set exp_manager.exp_dir."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def earlier_settings(self) -> RunSettings | None:
        """Return the settings of the run that is already here, if there is one.

        A folder without a run is refused if a run would replace someone's files in it.
        """
        settings = settings_in(self.path)
        if settings:
            return settings
        outputs = list(_OUTPUTS)
        if self.config.trainer.profile_steps:
            outputs.append(self.profile.name)
        in_the_way = [name for name in outputs if _has_content(self.path / name)]
        if in_the_way:
            raise UserError(
                f"{self.path} is not the directory of a loomtrain run, and a run would replace its "
                f"{short_list(in_the_way)}. {self.new_run_hint()}"
            )
        return None

    def owner(self) -> Owner:
        """Return what tells this run from others that name the same folder of checkpoints."""
        if self.checkpoints == str(self.path / "checkpoints"):
            return {"run_dir": None}  # the two may be moved together
        trained = RunSettings.of(self.config).trained
        whatever_the_start = {key: trained[key] for key in trained.keys() - START_KEYS}
        return {"run_dir": str(self.path), "trains": digest(whatever_the_start)}

    def begin(self, step: int, validated: bool, layout: str, choices: DataChoices) -> None:
        """Note this start, and forget the metrics that the run is about to produce again."""
        self.fence.exit_if_replaced()
        records = self.records()
        self._seconds_before = self._seconds_of_earlier_jobs(records)
        start = self._describe_start(step, layout, records)
        self._retire_summary()

        kept = [record for record in records if survives_restart(record, step, validated)]
        self.write_file(METRICS_FILE, "".join(f"{json.dumps(record)}\n" for record in kept))
        settings = RunSettings.of(self.config).to_json() | {"choices": asdict(choices)}
        self.write_file(SETTINGS, json.dumps(settings, indent=1) + "\n")
        self.write_file(_CONFIG, to_yaml(self.config))
        self._append(_STARTS, start | {"seconds_before": round(self._seconds_before, 1)})

    def _seconds_of_earlier_jobs(self, records: list[Record]) -> float:
        summary = self.summary()
        if summary and summary.seconds is not None:
            return summary.seconds
        # The last job did not end in order, so only its steps tell how long it ran.
        starts = read_records(self.path / _STARTS, "seconds_before")
        last_start: Record = starts[-1] if starts else {"step": 0, "seconds_before": 0.0}
        _, seconds = work_lost(records, last_start["step"])
        return last_start["seconds_before"] + seconds

    def seconds_so_far(self) -> float:
        """Return the time of the run's earlier jobs, and of the one that has made this object."""
        return self._seconds_before + time.monotonic() - self._began_at

    def _describe_start(self, step: int, layout: str, records: list[Record]) -> Record:
        now = datetime.now().astimezone().isoformat(" ", "seconds")
        if not self._is_restart(layout):
            return {"time": now, "layout": layout, "step": step}
        steps_lost, repeated_seconds = work_lost(records, step)
        idle_seconds = max(0, time.time() - (self.path / METRICS_FILE).stat().st_mtime)
        seconds = round(idle_seconds + repeated_seconds, 1)
        return asdict(Restart(now, layout, step, steps_lost, seconds))

    def _is_restart(self, layout: str) -> bool:
        """Return whether this start follows a failure, or a change of the job's nodes.

        A stop that was asked for, by Ctrl-C, a signal or a time limit, is neither.
        """
        if settings_in(self.path) is None:
            return False
        status = self.status()
        if status != "interrupted" or not self.config.trainer.min_nodes:
            return status == "failed"
        starts = read_records(self.path / _STARTS, "layout")
        return bool(starts) and starts[-1]["layout"] != layout

    def _retire_summary(self) -> None:
        """Make room for this job's summary. That of a finished run is kept under another name."""
        summary = self.summary()
        if summary is None or summary.status != "finished":
            (self.path / SUMMARY).unlink(missing_ok=True)
            return
        (self.path / SUMMARY).replace(self.path / f"summary-step-{summary.global_step}.json")
        logger.info(
            f"The run had finished at step {summary.global_step}. "
            "That result will be kept beside the new one."
        )

    # Reading

    def records(self) -> list[Record]:
        """Return the lines of metrics.jsonl."""
        return read_records(self.path / METRICS_FILE, "global_step")

    def restarts(self) -> list[Restart]:
        restarts = []
        for start in read_records(self.path / _STARTS, "steps_lost"):
            values = {member.name: start[member.name] for member in fields(Restart)}
            restarts.append(Restart(**values))
        return restarts

    def summary(self) -> Summary | None:
        return summary_in(self.path)

    def status(self) -> Status:
        """Return how the last job ended. One that left no summary has failed."""
        summary = self.summary()
        return summary.status if summary else "failed"

    def finished_steps(self) -> list[int]:
        """Return the steps at which the run had finished before it was continued, in order."""
        steps = []
        for path in self.path.iterdir():
            match = re.fullmatch(r"summary-step-(\d+)\.json", path.name)
            if match:
                steps.append(int(match[1]))
        return sorted(steps)

    # Writing

    def write_file(self, name: str, text: str) -> None:
        self.fence.exit_if_replaced()
        atomic_write(self.path / name, text)

    def _append(self, name: str, record: Record) -> None:
        self.fence.exit_if_replaced()
        with writing(self.path / name), (self.path / name).open("a") as file:
            file.write(json.dumps(finite(record)) + "\n")

    def record(self, metrics: Record) -> None:
        """Add a line to metrics.jsonl. A failure to do so does not end the run."""
        try:
            self._append(METRICS_FILE, metrics)
        except OSError as error:
            if not self._has_warned_of_metrics:
                logger.info(
                    "Warning: metrics.jsonl cannot be written, and will miss steps. "
                    f"Training continues. {error}"
                )
            self._has_warned_of_metrics = True

    def write_summary(self, summary: Summary, replace: bool = True) -> None:
        """Write summary.json. Without `replace`, raise FileExistsError if there is one."""
        text = json.dumps(finite(summary.to_json()), indent=2) + "\n"
        if replace:
            self.write_file(SUMMARY, text)
            return
        self.fence.exit_if_replaced()
        with writing(self.path / SUMMARY), (self.path / SUMMARY).open("x") as file:
            file.write(text)

    def keep_earlier_exports(self) -> None:
        """Rename `model/` and `adapter/`, to make room for new ones.

        They are never deleted: the user may have added to them, or be using them.
        """
        self.fence.exit_if_replaced()
        for folder in (self.model, self.adapter):
            if _has_content(folder):
                kept = folder.rename(self._name_for_earlier(folder))
                logger.info(f"The earlier {folder.name} is now {kept}")

    def _summary_of_exports(self) -> Summary | None:
        """Return the summary of the last job that finished, which says what `model/` holds."""
        if self.status() == "finished":
            return self.summary()
        finished_steps = self.finished_steps()
        if not finished_steps:
            return None
        return summary_in(self.path, f"summary-step-{finished_steps[-1]}.json")

    def _name_for_earlier(self, folder: Path) -> Path:
        summary = self._summary_of_exports()
        if summary:
            by_step = Path(f"{folder}-step-{summary.step_of_model}")
            if not by_step.exists():
                return by_step
        return _first_unused(f"{folder}-earlier-", 1)


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    if path.is_symlink():
        return True
    return path.exists() and path.stat().st_size > 0


def _first_unused(prefix: str, number: int) -> Path:
    """Return the first path, counting up from `prefix` and `number`, at which nothing exists."""
    while Path(f"{prefix}{number}").exists():
        number += 1
    return Path(f"{prefix}{number}")
