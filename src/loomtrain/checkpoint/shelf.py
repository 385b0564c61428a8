"""A run's folder of checkpoints: adding one so that it appears whole, keeping the right ones, finding the newest."""

import json
import math
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from loomtrain import console
from loomtrain.checkpoint.manifest import MANIFEST, damage
from loomtrain.checkpoint.snapshot import STATE, Checkpoint, Snapshot
from loomtrain.config.schema import Checkpointing
from loomtrain.errors import RunError, UserError
from loomtrain.parallel.mesh import Group
from loomtrain.storage import Folder

_PROBE = ".probe"
_UNFINISHED = ".unfinished"  # being written, or being removed


def steps_in(root: Folder) -> list[int]:
    """Newest first. An object store has no rename, so there a folder without a manifest is an unfinished save."""
    steps = [int(found[1]) for name in root.names() if (found := re.fullmatch(r"step-(0|[1-9]\d*)", name))]
    return [
        step for step in sorted(steps, reverse=True) if root.is_local or MANIFEST in (root / f"step-{step}").names()
    ]


def open_checkpoint(url: str, group: Group) -> Checkpoint:
    """One that the user named: a checkpoint, or a run or folder of checkpoints, which means its newest."""
    folder = Folder(url)
    if not folder.names():
        raise UserError(f"{url} does not exist or is empty. Name a checkpoint, such as RUN/checkpoints/step-100.")
    for root in (folder, folder / "checkpoints"):
        if steps := steps_in(root):
            folder = root / f"step-{steps[0]}"
    if problem := damage(folder, group):
        raise UserError(f"{folder} is damaged or is not a checkpoint: {problem}. Name another one.")
    return Checkpoint(folder)


class Shelf:
    def __init__(self, root: Folder, keep: Checkpointing, group: Group) -> None:
        self.root, self.keep, self.group = root, keep, group
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._room: dict[Any, Any] = {}

    def newest(self, set_aside: bool = True) -> Checkpoint | None:
        """The newest that is intact. Damaged ones after it are set aside, since their steps will be saved again."""
        damaged: dict[str, str] = {}
        for step in self.group.from_first(lambda: steps_in(self.root)):
            folder = self.root / f"step-{step}"
            if problem := damage(folder, self.group):
                damaged[f"step-{step}"] = problem
                continue
            for name, problem in damaged.items():
                console.say(f"The checkpoint {name} is damaged ({problem}), so step-{step} is taken.")
                if set_aside and self.group.index == 0:
                    (self.root / name).move(self.root / f"damaged-{name}-{int(time.time())}")
            return Checkpoint(folder)
        if damaged:
            problems = "; ".join(f"{name}: {problem}" for name, problem in damaged.items())
            raise UserError(f"Every checkpoint in {self.root} is damaged ({problems}). Restore one, or move them away.")
        return None

    def require_writable(self) -> None:
        """Better found out now than at the first save."""
        try:
            self.root.write(_PROBE, lambda: [b""])
            self.root.remove(_PROBE)
        except OSError as error:
            raise UserError(f"{self.root} cannot be written ({error}). Check exp_manager.checkpoint_dir.") from error

    def save(self, step: int, snapshot: Snapshot, in_background: bool) -> None:
        self.wait()
        if in_background:
            self._saving = self._background.submit(self._save, step, snapshot.detached(self._room))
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
            self.group.from_first(draft.remove)
            snapshot.write(draft, self.group)
            self.group.from_first(lambda: self._commit(draft, final))
        except OSError as error:
            if self.root.is_local:
                draft.remove()  # give a full disk its room back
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
        """Without those that have no figure for the monitored metric."""
        monitor = self.keep.monitor
        lowest = self.keep.mode == "min" or (self.keep.mode is None and monitor in ("val_loss", "val_perplexity"))
        scores = {step: step if monitor == "step" else self._score(step) for step in steps}
        known = {step: score for step, score in scores.items() if score is not None and math.isfinite(score)}
        return sorted(known, key=lambda step: known[step] if lowest else -known[step])

    def _score(self, step: int) -> float | None:
        try:
            validation = json.loads((self.root / f"step-{step}").read(STATE))["validation"]
        except (FileNotFoundError, ValueError, KeyError):
            return None
        return validation.get(self.keep.monitor) if validation.get("global_step") == step else None
