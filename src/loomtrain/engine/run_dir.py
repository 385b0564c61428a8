"""The run directory: where it is, who may write to it, and its small files."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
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
from loomtrain.errors import Interrupted, UserError, short_list
from loomtrain.utils import console
from loomtrain.utils.files import atomic_write, digest

SOURCE = "exp_manager.resume_from_checkpoint"
_START = {SOURCE, "model.weight_init_only"}
_OUTPUTS = ("config.yaml", "metrics.jsonl", "summary.json", "loggers.json", "model", "adapter", ".weights")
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

    def begin(self, step: int, validated: bool) -> None:
        """Forget the metrics that the run is about to produce again."""
        kept = [
            each for each in self._records() if each["global_step"] < step + (validated or "val_samples" not in each)
        ]
        if (summary := self.summary()) and summary["status"] == "finished":
            self.write_summary(summary, f"summary-step-{summary['global_step']}.json")
            console.say(
                f"The run had finished at step {summary['global_step']}. That result will be kept beside the new one."
            )
        (self.path / "summary.json").unlink(missing_ok=True)
        atomic_write(self.path / "metrics.jsonl", "".join(f"{json.dumps(record)}\n" for record in kept))
        atomic_write(self.path / "config.yaml", to_yaml(self.config))

    def finished_steps(self) -> list[int]:
        """At which the run had finished before it was continued."""
        found = (re.fullmatch(r"summary-step-(\d+)\.json", path.name) for path in self.path.iterdir())
        return sorted(int(each[1]) for each in found if each)

    def keep_earlier_exports(self) -> None:
        """They are renamed, never deleted: the user may have added to them, or be using them."""
        suffixes = [f"step-{step}" for step in self.finished_steps()[-1:]]
        for folder in filter(_has_content, (self.model, self.path / "adapter")):
            names = (f"{folder.name}-{each}" for each in chain(suffixes, (f"earlier-{n}" for n in count(1))))
            kept = next(path for name in names if not (path := folder.with_name(name)).exists())
            console.say(f"The earlier {folder.name} is now {folder.rename(kept)}")

    def record(self, metrics: dict[str, Any]) -> None:
        try:
            with (self.path / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(_finite(metrics)) + "\n")
        except OSError as error:
            if not self._warned:
                console.say(
                    f"Warning: metrics.jsonl cannot be written, and will miss steps. Training continues. {error}"
                )
            self._warned = True

    def _records(self) -> Iterator[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # cut short by a kill
                if isinstance(record := json.loads(line), dict) and "global_step" in record:
                    yield record

    def summary(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # a crash of the machine may have emptied it
            summary = json.loads((self.path / "summary.json").read_bytes())
            return summary if isinstance(summary, dict) and {"status", "global_step"} <= summary.keys() else None
        return None

    def status(self) -> str:
        return (self.summary() or {}).get("status", "failed")

    def write_summary(self, summary: dict[str, Any], name: str = "summary.json") -> None:
        atomic_write(self.path / name, json.dumps(_finite(summary), indent=2) + "\n")

    def record_failure(self, error: Exception, ranks_are_gone: bool) -> None:
        """For a run that began, and whose ranks could not write its summary."""
        if not saved_config(self.path) or self.summary():
            return
        if ranks_are_gone:
            with FileLock(self.path / ".lock", timeout=0):
                pass  # it raises if the directory is another job's
        last: dict[str, Any] = {"global_step": 0}
        for record in self._records():
            last |= record
        status = "interrupted" if isinstance(error, Interrupted) else "failed"
        self.write_summary({"status": status, **last, "error": str(error)})
        with (self.path / "log.txt").open("a", encoding="utf-8") as log:
            log.write(f"{error}\n")


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
