"""The run directory: where it is, who may write to it, and its small files."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from loomtrain.config import Config
from loomtrain.config.fingerprint import differences, fingerprint, fingerprinted_settings
from loomtrain.config.load import to_yaml
from loomtrain.config.parse import parse
from loomtrain.errors import Interrupted, UserError
from loomtrain.utils.files import atomic_write

SOURCE = "exp_manager.resume_from_checkpoint"
_LOCK_TIMEOUT = 3  # seconds: the ranks of a killed job take a moment to go


def experiment_dir(config: Config) -> Path:
    return Path(config.exp_manager.exp_dir or "runs", config.exp_manager.name or config.name)


class RunDirectory:
    def __init__(self, config: Config) -> None:
        manager = config.exp_manager
        default = experiment_dir(config) / fingerprint(config)
        self.config, self.path = config, Path(manager.explicit_log_dir or default).resolve()
        self.checkpoints = manager.checkpoint_dir or str(self.path / "checkpoints")
        self.model = self.path / "model"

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
        """What the run that is already here trains."""
        path = self.path / "config.yaml"
        if not path.exists():
            if self.model.exists():
                raise UserError(f"{self.model} exists, and was not written by a loomtrain run. {self.new_run_hint()}")
            return None
        return fingerprinted_settings(parse(Config, OmegaConf.to_container(OmegaConf.load(path), resolve=True), {}))

    def require_same(self, earlier: dict[str, Any], location: object) -> None:
        if not self.config.exp_manager.resume_if_exists:
            raise UserError(f"{location} holds a run, and exp_manager.resume_if_exists=false. {self.new_run_hint()}")
        now = fingerprinted_settings(self.config)
        if SOURCE not in now:  # resuming need not repeat where the run began
            earlier = {key: value for key, value in earlier.items() if key not in (SOURCE, "model.weight_init_only")}
        if changes := differences(earlier, now):
            listed = "\n  ".join([f"{location} holds a run that trains something else:", *changes])
            raise UserError(f"{listed}\n{self.new_run_hint()}")

    def begin(self, step: int, validated: bool) -> None:
        """Forget the metrics that the run is about to produce again."""

        def is_kept(line: str) -> bool:
            try:
                record = json.loads(line)
            except ValueError:  # cut short by a kill
                return False
            return record["global_step"] < step + (validated or "val_loss" not in record)

        metrics = self.path / "metrics.jsonl"
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        (self.path / "summary.json").unlink(missing_ok=True)
        atomic_write(metrics, "".join(f"{line}\n" for line in lines if is_kept(line)))
        atomic_write(self.path / "config.yaml", to_yaml(self.config))

    def record(self, metrics: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(_finite(metrics)) + "\n")

    def summary(self) -> dict[str, Any] | None:
        path = self.path / "summary.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        atomic_write(self.path / "summary.json", json.dumps(_finite(summary), indent=2) + "\n")

    def record_failure(self, error: Exception, ranks_are_gone: bool) -> None:
        """For a run that began, and whose ranks could not write its summary."""
        metrics = self.path / "metrics.jsonl"
        if not metrics.exists() or self.summary():
            return
        if ranks_are_gone:
            with FileLock(self.path / ".lock", timeout=0):
                pass  # it raises if the directory is another job's
        last: dict[str, Any] = {"global_step": 0}
        for line in metrics.read_text().split("\n")[:-1]:
            last |= json.loads(line)
        status = "interrupted" if isinstance(error, Interrupted) else "failed"
        self.write_summary({"status": status, **last, "error": str(error)})
        with (self.path / "log.txt").open("a", encoding="utf-8") as log:
            log.write(f"{error}\n")


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
