"""The checkpoint manager: saves atomically, keeps the best checkpoints, and finds the latest."""

import json
import math
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from loomtrain.checkpoint.manifest import MANIFEST, find_corruption
from loomtrain.checkpoint.state import STATE, Checkpoint, Snapshot
from loomtrain.collectives.group import Group
from loomtrain.config.schema import Checkpointing
from loomtrain.errors import RunError, UserError
from loomtrain.tasks.base import Metric
from loomtrain.utils import console
from loomtrain.utils.storage import Folder

_PROBE = ".probe"
_UNFINISHED = ".unfinished"  # being written, or being removed


def steps_in(root: Folder) -> list[int]:
    """Newest first. An object store has no rename, so there a folder without a manifest is an unfinished save."""
    steps = [int(found[1]) for name in root.names() if (found := re.fullmatch(r"step-(0|[1-9]\d*)", name))]
    return sorted((n for n in steps if root.is_local or MANIFEST in (root / f"step-{n}").names()), reverse=True)


def open_checkpoint(url: str, group: Group) -> Checkpoint:
    """One that the user named: a checkpoint, or a run or folder of checkpoints, which means its latest."""
    folder = Folder(url)
    if not folder.names():
        raise UserError(f"{url} does not exist or is empty. Name a checkpoint, such as RUN/checkpoints/step-100.")
    for root in (folder, folder / "checkpoints"):
        if steps := steps_in(root):
            folder = root / f"step-{steps[0]}"
    if problem := find_corruption(folder, group):
        raise UserError(f"{folder} is corrupt or is not a checkpoint: {problem}. Name another one.")
    return Checkpoint(folder)


class CheckpointManager:
    def __init__(self, root: Folder, keep: Checkpointing, group: Group, metrics: dict[str, Metric]) -> None:
        self.root, self.keep, self.group, self.metrics = root, keep, group, metrics
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._staging: dict[Any, Any] = {}

    def latest(self, set_aside: bool = True, only: str | None = None) -> Checkpoint | None:
        """The latest that is intact. Corrupt ones after it are set aside, since their steps will be saved again."""
        corrupt: dict[str, str] = {}
        for step in self.group.broadcast_object(lambda: steps_in(self.root)):
            folder = self.root / f"step-{step}"
            if problem := find_corruption(folder, self.group, only):
                corrupt[f"step-{step}"] = problem
                continue
            for name, problem in corrupt.items():
                console.say(f"The checkpoint {name} is corrupt ({problem}), so step-{step} is used instead.")
                if set_aside and self.group.rank == 0:
                    (self.root / name).move(self.root / f"damaged-{name}-{int(time.time())}")
            return Checkpoint(folder)
        if corrupt:
            problems = "; ".join(f"{name}: {problem}" for name, problem in corrupt.items())
            raise UserError(f"Every checkpoint in {self.root} is corrupt ({problems}). Restore one, or move them away.")
        return None

    def require_writable(self) -> None:
        """Fail now rather than at the first save."""
        try:
            self.root.write(_PROBE, lambda: [b""])
            self.root.remove(_PROBE)
        except OSError as error:
            raise UserError(f"{self.root} cannot be written ({error}). Check exp_manager.checkpoint_dir.") from error

    def save(self, step: int, snapshot: Snapshot, in_background: bool) -> None:
        self.wait()
        if in_background:
            self._saving = self._background.submit(self._save, step, snapshot.staged(self._staging))
        else:
            self._save(step, snapshot)

    def wait(self, block: bool = True) -> None:
        """Raise a background save's error."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def _save(self, step: int, snapshot: Snapshot) -> None:
        final = self.root / f"step-{step}"
        draft = self.root / _UNFINISHED if self.root.is_local else final
        try:
            self.group.broadcast_object(draft.remove)
            snapshot.write(draft, self.group)
            self.group.broadcast_object(lambda: self._commit(draft, final))
        except OSError as error:
            if self.root.is_local:
                draft.remove()  # free the space on a full disk
            raise RunError(f"The checkpoint {final} could not be saved: {error}. Earlier ones are intact.") from error

    def _commit(self, draft: Folder, final: Folder) -> None:
        if draft != final:
            draft.move(final)
        steps = steps_in(self.root)
        if self.keep.save_top_k < 0:
            return
        for step in set(steps[1:]) - set(self._best_first(steps)[: self.keep.save_top_k]):
            old = self.root / f"step-{step}"
            if self.root.is_local:
                old.move(old := self.root / _UNFINISHED)
            old.remove(MANIFEST)
            old.remove()

    def _best_first(self, steps: list[int]) -> list[int]:
        """Without those that have no value for the monitored metric."""
        monitor = self.keep.monitor
        lowest = (self.keep.mode or (monitor != "step" and self.metrics[monitor].mode)) == "min"
        scores = {step: step if monitor == "step" else self._score(step) for step in steps}
        known = {step: score for step, score in scores.items() if score is not None and math.isfinite(score)}
        return sorted(known, key=lambda step: known[step] if lowest else -known[step])

    def _score(self, step: int) -> float | None:
        try:
            validation = json.loads((self.root / f"step-{step}").read(STATE))["validation"]
        except (FileNotFoundError, ValueError, KeyError):
            return None
        return validation.get(self.keep.monitor) if validation.get("global_step") == step else None
