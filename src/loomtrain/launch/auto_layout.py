"""Settling `parallel=auto` for one attempt. A run notes how its layout has fared, for each number of ranks."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import UserError
from loomtrain.launch.environment import RankEnv
from loomtrain.preflight.plan.auto import choose_layout, layout_settings, with_settings
from loomtrain.tasks.base import Task
from loomtrain.utils.files import atomic_write


def choose(config: Config, task: Task, device: Device, rank_env: RankEnv, resumes: bool) -> tuple[Config, Path | None]:
    """The config to run, and the file for the note. There is none if no layout would need less memory."""
    arguments = config, task, device, rank_env.ranks, rank_env.local_ranks
    if not (resumes and config.distributed_strategy.auto):
        return choose_layout(*arguments), None
    path = RunDirectory(config).path / f".layout-{rank_env.ranks}.json"
    note = _read(path)
    try:
        return choose_layout(*arguments, keep=note.get("keep"), too_large=note.get("too_large")), path
    except UserError:  # the smallest gets another try, since memory may have been freed
        return choose_layout(*arguments, keep=note.get("too_large")), None


def agreed(config: Config, store: Any, rank: int) -> Config:
    """The first rank's choice. Another may have chosen differently, if its node has more memory or less."""
    if not config.distributed_strategy.auto:
        return config
    if rank == 0:
        store.set("layout", json.dumps(layout_settings(config)))
        return config
    return with_settings(config, json.loads(store.get("layout")))


def note_in_use(path: Path, config: Config) -> None:
    settings = json.loads(json.dumps(layout_settings(config)))
    if _read(path) != {"too_large": settings}:  # as another rank may just have found
        with suppress(OSError):
            atomic_write(path, json.dumps({"keep": settings}))


def note_too_large(path: Path, config: Config) -> bool:
    """Whether the next start will know."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(path, json.dumps({"too_large": layout_settings(config)}))
        return True
    return False


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}
