"""The run directory: where it is, who may write to it, and its small files."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import chain, count, pairwise
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from loomtrain.config import Config
from loomtrain.config.fingerprint import differences, fingerprint, fingerprinted_settings
from loomtrain.config.load import to_yaml
from loomtrain.config.parse import parse
from loomtrain.engine.report import Table, run_sections, write_report
from loomtrain.errors import Interrupted, UserError, short_list
from loomtrain.utils import console, fencing
from loomtrain.utils.files import atomic_write, digest

SOURCE = "exp_manager.resume_from_checkpoint"
_START = {SOURCE, "model.weight_init_only"}
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "loggers.json",
    "starts.jsonl",
    "model",
    "adapter",
    ".weights",
)
_LOCK_TIMEOUT = 3  # seconds: the ranks of a killed job take a moment to go


def experiment_dir(config: Config) -> Path:
    return Path(config.exp_manager.exp_dir or "runs", config.exp_manager.name or config.name)


def saved_config(folder: Path) -> dict[str, Any] | None:
    """The config.yaml of a run directory. A user's own lacks some sections, or has no metrics.jsonl beside it."""
    path = folder / "config.yaml"
    if not (path.is_file() and path.with_name("metrics.jsonl").is_file()):
        return None
    try:
        settings: Any = yaml.safe_load(path.read_bytes())
        with suppress(OmegaConfBaseException):  # version 0.1 did not escape every `${`
            settings = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read ({error}). Copy it back from one of the run's checkpoints.") from error
    sections = {"trainer", "exp_manager", "distributed_strategy", "compile", "launcher"}
    return settings if isinstance(settings, dict) and sections <= set(settings) else None


def exported_best(folder: Path) -> int | None:
    """The step of the run's `model/`, if that is its best one and not its last."""
    summary = summary_in(folder) or {}
    step = summary.get("exported_step")
    return None if step == summary.get("global_step") else step


def checkpoint_of(source: str) -> str:
    """A run means its checkpoints, wherever they are: the best one if it exported that, and else the latest."""
    if not (settings := saved_config(Path(source))):
        return source
    root = settings["exp_manager"].get("checkpoint_dir") or f"{source}/checkpoints"
    best = exported_best(Path(source))
    return root if best is None else f"{root.rstrip('/')}/step-{best}"


def summary_in(folder: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # a crash of the machine may have emptied it
        summary = json.loads((folder / "summary.json").read_bytes())
        return summary if isinstance(summary, dict) and {"status", "global_step"} <= summary.keys() else None
    return None


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.is_symlink() or (path.exists() and path.stat().st_size > 0)


class RunDirectory:
    def __init__(self, config: Config) -> None:
        manager = config.exp_manager
        default = experiment_dir(config) / fingerprint(config)
        self.config, self.path = config, Path(manager.explicit_log_dir or default).resolve()
        self.checkpoints = manager.checkpoint_dir or str(self.path / "checkpoints")
        self.model = self.path / "model"
        self._warned = False

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", _LOCK_TIMEOUT))
            except Timeout:
                raise UserError(f"Another job is running in {self.path}. {self.new_run_hint()}") from None
            except OSError as error:
                raise UserError(f"{self.path} cannot be written: {error.strerror}. Set exp_manager.exp_dir.") from error
            yield

    def new_run_hint(self) -> str:
        free = next(path for number in count(2) if not (path := Path(f"{self.path}-{number}")).exists())
        also = " and another exp_manager.checkpoint_dir" if self.config.exp_manager.checkpoint_dir else ""
        return f"To start a new run, add exp_manager.explicit_log_dir={free}{also}"

    @property
    def names_own_checkpoint(self) -> bool:
        source = self.config.exp_manager.resume_from_checkpoint or ""
        return source == str(self.path) or f"{source}/".startswith(self.checkpoints.rstrip("/") + "/")

    def earlier_settings(self) -> dict[str, Any] | None:
        """What the run that is already here trains. Refuses a folder in which a run would replace someone's files."""
        if settings := saved_config(self.path):
            return fingerprinted_settings(parse(Config, settings, {}))
        names = _OUTPUTS + ("profile",) * bool(self.config.trainer.profile_steps)
        if theirs := [name for name in names if _has_content(self.path / name)]:
            raise UserError(
                f"{self.path} is not the directory of a loomtrain run, and a run would replace its "
                f"{short_list(theirs)}. {self.new_run_hint()}"
            )
        return None

    def owner(self) -> dict[str, Any]:
        """What tells this run from others that name the same folder of checkpoints."""
        if self.checkpoints == str(self.path / "checkpoints"):
            return {"run_dir": None}  # the two may be moved together
        settings = fingerprinted_settings(self.config)
        return {"run_dir": str(self.path), "trains": digest({key: settings[key] for key in settings.keys() - _START})}

    def require_same(self, earlier: dict[str, Any], location: object) -> None:
        if not self.config.exp_manager.resume_if_exists:
            raise UserError(f"{location} holds a run, and exp_manager.resume_if_exists=false. {self.new_run_hint()}")
        now = fingerprinted_settings(self.config)
        if SOURCE not in now:  # resuming need not repeat where the run began
            earlier = {key: value for key, value in earlier.items() if key not in _START}
        if changes := differences(earlier, now):
            listed = "\n  ".join([f"{location} holds a run that trains something else:", *changes])
            raise UserError(f"{listed}\n{self.new_run_hint()}")

    def begin(self, step: int, validated: bool, layout: str) -> None:
        """Note this start, and forget the metrics that the run is about to produce again."""
        fencing.exit_if_replaced()
        records = list(self.records())
        kept = [each for each in records if each["global_step"] < step + (validated or "val_samples" not in each)]
        start = {"time": datetime.now().astimezone().isoformat(" ", "seconds"), "layout": layout, "step": step}
        if (self.path / "metrics.jsonl").exists() and saved_config(self.path) and self.status() != "finished":
            start |= self._cost_of_restart(step, records)
        if (summary := self.summary()) and summary["status"] == "finished":
            self.write_summary(summary, f"summary-step-{summary['global_step']}.json")
            console.say(
                f"The run had finished at step {summary['global_step']}. That result will be kept beside the new one."
            )
        (self.path / "summary.json").unlink(missing_ok=True)
        atomic_write(self.path / "metrics.jsonl", "".join(f"{json.dumps(record)}\n" for record in kept))
        atomic_write(self.path / "config.yaml", to_yaml(self.config))
        with (self.path / "starts.jsonl").open("a") as file:
            file.write(f"{json.dumps(start)}\n")

    def _cost_of_restart(self, step: int, records: list[dict[str, Any]]) -> dict[str, Any]:
        """The time since the last attempt's last metrics, and that of the steps which are done again."""
        pace = {each["global_step"]: each.get("step_seconds") or 0 for each in records if "val_samples" not in each}
        lost = [step, *(number for number in pace if number > step)]  # not every step is logged
        repeated = sum((later - earlier) * pace[later] for earlier, later in pairwise(lost))
        idle = max(0, time.time() - (self.path / "metrics.jsonl").stat().st_mtime)
        return {"steps_lost": lost[-1] - step, "seconds": round(idle + repeated, 1)}

    def finished_steps(self) -> list[int]:
        """At which the run had finished before it was continued."""
        found = (re.fullmatch(r"summary-step-(\d+)\.json", path.name) for path in self.path.iterdir())
        return sorted(int(each[1]) for each in found if each)

    def keep_earlier_exports(self) -> None:
        """They are renamed, never deleted: the user may have added to them, or be using them."""
        fencing.exit_if_replaced()
        suffixes = [f"step-{step}" for step in self.finished_steps()[-1:]]
        for folder in filter(_has_content, (self.model, self.path / "adapter")):
            names = (f"{folder.name}-{each}" for each in chain(suffixes, (f"earlier-{n}" for n in count(1))))
            kept = next(path for name in names if not (path := folder.with_name(name)).exists())
            console.say(f"The earlier {folder.name} is now {folder.rename(kept)}")

    def record(self, metrics: dict[str, Any]) -> None:
        fencing.exit_if_replaced()
        try:
            with (self.path / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(finite(metrics)) + "\n")
        except OSError as error:
            if not self._warned:
                console.say(
                    f"Warning: metrics.jsonl cannot be written, and will miss steps. Training continues. {error}"
                )
            self._warned = True

    def records(self, key: str = "global_step", name: str = "metrics.jsonl") -> Iterator[dict[str, Any]]:
        """The lines that have that key."""
        path = self.path / name
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # cut short by a kill
                if isinstance(record := json.loads(line), dict) and key in record:
                    yield record

    def restarts(self) -> list[dict[str, Any]]:
        return list(self.records("steps_lost", "starts.jsonl"))

    def summary(self) -> dict[str, Any] | None:
        return summary_in(self.path)

    def status(self) -> str:
        return (self.summary() or {}).get("status", "failed")

    def write_summary(self, summary: dict[str, Any], name: str = "summary.json") -> None:
        atomic_write(self.path / name, json.dumps(finite(summary), indent=2) + "\n")

    def write_report(self, tables: Callable[[], dict[str, Table]] = dict) -> None:
        def sections() -> Iterable[str]:
            config = to_yaml(self.config)
            return run_sections(self.summary() or {}, list(self.records()), self.restarts(), tables(), config)

        write_report(self.path, "/".join(self.path.parts[-2:]), sections)

    def record_failure(self, error: Exception, ranks_are_gone: bool, is_first: bool = True) -> None:
        """For a run that began, and whose ranks could not write its summary.

        Each side of a broken network blames the other, so the first node's account replaces another's.
        """
        fencing.exit_if_replaced()
        if not saved_config(self.path) or self.status() != "failed":
            return
        if ranks_are_gone:
            with FileLock(self.path / ".lock", timeout=0):
                pass  # it raises if the directory is another job's
        last: dict[str, Any] = {"global_step": 0}
        for record in self.records():
            last |= record
        status = "interrupted" if isinstance(error, Interrupted) else "failed"
        summary = {"status": status, **last, "error": str(error)}
        if is_first:
            self.write_summary(summary)
        else:
            with (self.path / "summary.json").open("x") as file:
                file.write(json.dumps(summary, indent=2) + "\n")
        with (self.path / "log.txt").open("a", encoding="utf-8") as log:
            log.write(f"{error}\n")
        self.write_report()


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
