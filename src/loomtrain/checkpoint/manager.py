"""The checkpoint manager: saves atomically, keeps the best checkpoints, and finds the latest."""

import json
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from loomtrain.checkpoint.manifest import MANIFEST, CorruptCheckpoint
from loomtrain.checkpoint.state import STATE, Checkpoint, Snapshot
from loomtrain.checkpoint.tensors import INDEX
from loomtrain.collectives.group import Group
from loomtrain.config.schema import Checkpointing
from loomtrain.errors import RunError, UserError
from loomtrain.tasks.base import Metric
from loomtrain.utils import console
from loomtrain.utils.storage import Folder

T = TypeVar("T")

_UNFINISHED = ".unfinished"  # being written, or being removed
_LATE_VALIDATION = "validation.json"  # of a step that was saved before its validation had ended


def steps_in(root: Folder) -> list[int]:
    """Newest first. An object store has no rename, so there a folder without a manifest is an unfinished save."""
    steps = [int(found[1]) for name in root.names() if (found := re.fullmatch(r"step-(0|[1-9]\d*)", name))]
    return sorted((n for n in steps if root.is_local or (root / f"step-{n}").has(MANIFEST)), reverse=True)


def open_checkpoint(url: str, group: Group) -> Checkpoint:
    """One that the user named: a checkpoint, or a run or folder of checkpoints, which means its latest."""

    def find() -> Folder:
        folder = Folder(url)
        if folder.has(MANIFEST):
            return folder
        if not folder.names():
            raise UserError(f"{url} does not exist or is empty. Name a checkpoint, such as RUN/checkpoints/step-100.")
        roots = folder / "checkpoints", folder
        return next((root / f"step-{steps[0]}" for root in roots if (steps := steps_in(root))), folder)

    return Checkpoint.checked(group.broadcast_object(find), group)


class CheckpointManager:
    def __init__(self, root: Folder, keep: Checkpointing, group: Group, metrics: dict[str, Metric]) -> None:
        self.root, self.keep, self.group, self.metrics = root, keep, group, metrics
        self.protected: set[int] = set()  # steps that are never deleted
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._staging: dict[Any, Any] = {}

    def with_latest(self, use: Callable[[Checkpoint | None], T], set_aside: bool = True, deep: bool = True) -> T:
        """Call `use` with the latest checkpoint, if any. If that turns out corrupt, call it with the one before.

        Corrupt ones are then set aside, since their steps will be saved again.
        """
        corrupt: dict[str, str] = {}
        for step in self.group.broadcast_object(lambda: steps_in(self.root)):
            folder = self.root / f"step-{step}"
            try:
                result = use(Checkpoint.checked(folder, self.group, deep))
            except CorruptCheckpoint as error:
                if error.folder != folder:
                    raise
                corrupt[f"step-{step}"] = error.problem
                continue
            for name, problem in corrupt.items() if deep else ():
                console.say(f"The checkpoint {name} is corrupt ({problem}), so step-{step} is used instead.")
                if set_aside and self.group.rank == 0 and _is_ours(self.root / name):
                    (self.root / name).move(self.root / f"damaged-{name}-{int(time.time())}")
            return result
        if corrupt:
            problems = "; ".join(f"{name}: {problem}" for name, problem in corrupt.items())
            raise UserError(f"Every checkpoint in {self.root} is corrupt ({problems}). Restore one, or move them away.")
        return use(None)

    def refuse_foreign_folders(self) -> None:
        """A save would replace a folder that has the name of its step."""
        for name in self.root.names():
            if re.fullmatch(r"step-\d+", name) and not _is_ours(self.root / name):
                raise UserError(
                    f"{self.root / name} is not a loomtrain checkpoint. Move it away, or name another folder with "
                    "exp_manager.checkpoint_dir."
                )

    def save(self, step: int, snapshot: Snapshot, in_background: bool) -> None:
        self.wait()
        if in_background:
            self._saving = self._background.submit(self._save, step, snapshot.staged(self._staging))
        else:
            self._save(step, snapshot)

    def add_validation(self, step: int, validation: dict[str, Any]) -> None:
        self.wait()
        if self.group.rank == 0:
            (self.root / f"step-{step}").write(_LATE_VALIDATION, lambda: [json.dumps(validation).encode()])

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
            if self.root.is_local and self.group.rank == 0:
                draft.remove()  # free the space on a full disk
            raise RunError(f"The checkpoint {final} could not be saved: {error}. Earlier ones are intact.") from error

    def _commit(self, draft: Folder, final: Folder) -> None:
        if draft != final:
            draft.move(final)
        try:
            for step in self._to_delete():
                old = self.root / f"step-{step}"
                if self.root.is_local:
                    old.move(old := self.root / _UNFINISHED)
                old.remove(MANIFEST)
                old.remove()
        except OSError as error:
            console.say(f"Warning: an old checkpoint could not be deleted: {error}")

    def _to_delete(self) -> set[int]:
        if self.keep.save_top_k < 0:
            return set()
        states = {step: self._state(step) for step in steps_in(self.root)}
        # While steps are being skipped the model may have diverged, so those checkpoints displace no others.
        healthy = [step for step, state in states.items() if state and _is_healthy(step, state)]
        scores = {step: self._score(step, states[step]) for step in healthy}
        monitor = self.keep.monitor
        sign = 1 if (self.keep.mode or (monitor != "step" and self.metrics[monitor].mode)) == "min" else -1
        best = sorted((step for step in healthy if math.isfinite(scores[step])), key=lambda step: sign * scores[step])
        kept = {max(states), *healthy[:1], *best[: self.keep.save_top_k], *self.protected}
        return {step for step, state in states.items() if state} - kept

    def _state(self, step: int) -> dict[str, Any] | None:
        """None if it cannot be read. Such a checkpoint is left alone."""
        folder = self.root / f"step-{step}"
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            state = json.loads(folder.read(STATE))
            validation = (
                json.loads(folder.read(_LATE_VALIDATION)) if folder.has(_LATE_VALIDATION) else state["validation"]
            )
            return {"validation": validation, "skipped_in_a_row": state["skipped_in_a_row"]}
        return None

    def _score(self, step: int, state: Any) -> float:
        if self.keep.monitor == "step":
            return step
        validation = state["validation"]
        return validation.get(self.keep.monitor, math.nan) if validation.get("global_step") == step else math.nan


def _is_healthy(step: int, state: dict[str, Any]) -> bool:
    validation = state["validation"]
    loss = validation.get("val_loss", 0) if validation.get("global_step") == step else 0
    return not state["skipped_in_a_row"] and math.isfinite(loss)


def _is_ours(folder: Folder) -> bool:
    """Complete or not. A first save that failed may have left any one rank's file."""
    return (
        folder.has(INDEX)
        or all(re.fullmatch(r"rank-\d+\.(bin|json)", name) for name in folder.names())
        or folder.has("rank-0.bin")
    )
