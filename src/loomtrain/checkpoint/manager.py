"""The checkpoint manager: saves atomically, keeps the best checkpoints, and finds the latest."""

import json
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from loomtrain.checkpoint.checkpoint import Checkpoint, OpenBase
from loomtrain.checkpoint.manifest import (
    INDEX,
    MANIFEST,
    RANK_FILE,
    STATE,
    CorruptCheckpoint,
    read_manifest,
    step_folder,
    steps_in,
    unfinished_steps_in,
)
from loomtrain.checkpoint.meta import CheckpointMeta, read_meta
from loomtrain.checkpoint.retention import Candidate, steps_to_keep
from loomtrain.checkpoint.snapshot import Snapshot
from loomtrain.collectives.group import Group
from loomtrain.config.schema import Checkpointing
from loomtrain.errors import RunError, UserError, short_list
from loomtrain.specs.tasks import Metric
from loomtrain.utils.storage import Folder

logger = logging.getLogger(__name__)

T = TypeVar("T")

_UNFINISHED = ".unfinished"  # being written, or being removed
_LATE_VALIDATION = "validation.json"  # of a step that was saved before its validation had ended


class CheckpointManager:
    def __init__(
        self,
        root: Folder,
        keep: Checkpointing,
        group: Group,
        metrics: dict[str, Metric],
        open_base: OpenBase,
    ) -> None:
        """`group` is for this class alone, since a background save uses it from another thread."""
        self.root = root
        self.keep = keep
        self.group = group
        self.metrics = metrics
        self.protected: set[int] = set()  # steps that are never deleted
        self._open_base = open_base
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._staging: dict[Any, Any] = {}
        # Steps that hold someone else's files, of which the user has been told.
        self._spared: set[int] = set()

    def steps(self) -> list[int]:
        """List the saved steps, newest first. All ranks call this, and get the same list."""
        self.wait()  # a background save would be using the group
        return self.group.on_first_rank(lambda: steps_in(self.root))

    def open(self, step: int, deep: bool = True) -> Checkpoint:
        return Checkpoint.checked(step_folder(self.root, step), self.group, self._open_base, deep)

    def with_latest(
        self, use: Callable[[Checkpoint | None], T], set_aside: bool = True, deep: bool = True
    ) -> T:
        """Call `use` with the latest checkpoint, or with None if there is none.

        If that turns out to be corrupt, call it again with the one before. Corrupt ones are then
        set aside, since their steps will be saved again. Without `deep`, the tensors are neither
        verified nor to be read, and nothing is said or moved.
        """
        problems: dict[str, str] = {}  # by the checkpoint's name
        for step in self.steps():
            name = f"step-{step}"
            try:
                result = use(self.open(step, deep))
            except CorruptCheckpoint as error:
                if error.folder != self.root / name:  # another one, which `use` has opened
                    raise
                problems[name] = error.problem
                continue
            if deep:
                self._pass_over(problems, used=name, set_aside=set_aside)
            return result

        if problems:
            listed = "; ".join(f"{name}: {problem}" for name, problem in problems.items())
            raise UserError(
                f"Every checkpoint in {self.root} is corrupt ({listed}). "
                "Restore one, or move them away."
            )
        return use(None)

    def _pass_over(self, problems: dict[str, str], used: str, set_aside: bool) -> None:
        for name, problem in problems.items():
            logger.info(f"The checkpoint {name} is corrupt ({problem}), so {used} is used instead.")
            folder = self.root / name
            if set_aside and self.group.rank == 0 and _is_ours(folder):
                folder.move(self.root / f"damaged-{name}-{int(time.time())}")

    def refuse_foreign_folders(self) -> None:
        """Refuse someone else's folder that is named like a step. A save would replace it."""
        for name in self.root.names():
            if re.fullmatch(r"step-\d+", name) and not _is_ours(self.root / name):
                raise UserError(
                    f"{self.root / name} is not a loomtrain checkpoint. Move it away, or name "
                    "another folder with exp_manager.checkpoint_dir."
                )

    def save(self, step: int, snapshot: Snapshot, in_background: bool) -> None:
        self.wait()
        if in_background:
            self._saving = self._background.submit(self._save, step, snapshot.staged(self._staging))
        else:
            self._save(step, snapshot)

    def add_validation(self, step: int, validation: dict[str, Any]) -> None:
        """Store the scores of a step that was saved before its validation had ended."""
        self.wait()
        if self.group.rank == 0:
            content = json.dumps(validation).encode()
            step_folder(self.root, step).write_bytes(_LATE_VALIDATION, content)

    def wait(self, block: bool = True) -> None:
        """Raise a background save's error. With `block`, first wait for it to end."""
        saving = self._saving
        if saving and (block or saving.done()):
            self._saving = None
            saving.result()

    def _save(self, step: int, snapshot: Snapshot) -> None:
        final = step_folder(self.root, step)
        # An object store cannot rename. There the manifest, written last, marks a complete save.
        draft = self.root / _UNFINISHED if self.root.is_local else final
        try:
            self.group.on_first_rank(lambda: _clear(draft, snapshot))
            snapshot.write(draft, self.group)
            self.group.on_first_rank(lambda: self._commit(draft, final, snapshot))
        except OSError as error:
            if self.root.is_local and self.group.rank == 0:
                draft.remove()  # free the space on a full disk
            raise RunError(
                f"The checkpoint {final} could not be saved: {error}. Earlier ones are intact."
            ) from error

    def _commit(self, draft: Folder, final: Folder, snapshot: Snapshot) -> None:
        if draft != final:
            if final.has(MANIFEST):  # this step again, as a callback has changed its weights
                self._replace(final, draft)
            else:
                draft.move(final)
        try:
            meta = read_meta(final)
            self._prune(meta)
            self._prune_unfinished(meta, snapshot)
        except OSError as error:
            logger.info(f"Warning: an old checkpoint could not be deleted: {error}")

    def _replace(self, final: Folder, draft: Folder) -> None:
        """Put the draft in the place of a local checkpoint, but keep others' files there."""
        replaced = self.root / f".replaced-{time.time_ns()}"  # a killed job may have left another
        foreign = _foreign_names(final)
        final.move(replaced)
        draft.move(final)
        for name in foreign:
            Path(replaced.url, name).rename(Path(final.url, name))
        replaced.remove()

    def _prune(self, newest: CheckpointMeta) -> None:
        if self.keep.save_top_k < 0:  # all are kept
            return
        candidates = []
        for step in steps_in(self.root):
            meta = self._meta_of(step)
            if meta is None or meta.step != step or meta.run_id != newest.run_id:
                continue  # someone else has put it here
            was_skipped = meta.train_state.skipped_in_a_row > 0
            # A score on other validation data must not displace one on today's.
            is_comparable = meta.validation_digest in (None, newest.validation_digest)
            candidates.append(Candidate(step, was_skipped, self._validation(meta), is_comparable))
        kept = steps_to_keep(candidates, self.keep, self.metrics, self.protected)
        for candidate in candidates:
            if candidate.step not in kept:
                self._delete(candidate.step)

    def _prune_unfinished(self, newest: CheckpointMeta, snapshot: Snapshot) -> None:
        """Delete what earlier saves, and deletions, have left when they were cut off."""
        for step in unfinished_steps_in(self.root):
            if step > newest.step or step in self.protected:
                continue
            folder = step_folder(self.root, step)
            names = folder.names()
            has_only_ours = names == _written_by_us(names, snapshot)
            if has_only_ours and not _is_of_another_run(folder, newest.run_id):
                _erase(folder, names)

    def _meta_of(self, step: int) -> CheckpointMeta | None:
        """Return None for a link, or for a checkpoint that cannot be read. Those are left alone."""
        folder = step_folder(self.root, step)
        if folder.is_local and Path(folder.url).is_symlink():
            return None
        try:
            return read_meta(folder)
        except UserError:
            return None

    def _validation(self, meta: CheckpointMeta) -> dict[str, Any]:
        """Return the validation of the checkpoint's own step, if it had one."""
        validation = meta.train_state.validation
        with suppress(FileNotFoundError, ValueError):
            validation = json.loads(step_folder(self.root, meta.step).read(_LATE_VALIDATION))
        return validation if validation.get("global_step") == meta.step else {}

    def _delete(self, step: int) -> None:
        folder = step_folder(self.root, step)
        foreign = _foreign_names(folder)
        if foreign:
            if step not in self._spared:
                logger.info(
                    f"{folder} is kept, since it holds {short_list(foreign)}, "
                    "which loomtrain did not write."
                )
            self._spared.add(step)
            return
        if not folder.is_local:
            _erase(folder, folder.names())
            return
        # So that a kill cannot leave half of a checkpoint under its name.
        folder.move(self.root / _UNFINISHED)
        self.root.remove(_UNFINISHED)


def _foreign_names(checkpoint: Folder) -> list[str]:
    written = {*read_manifest(checkpoint).files, MANIFEST, _LATE_VALIDATION}
    unlisted = [name for name in checkpoint.names() if name not in written]
    return [name for name in unlisted if not RANK_FILE.fullmatch(name)]


def _is_ours(folder: Folder) -> bool:
    """Return whether loomtrain wrote a folder, completely or not."""
    if folder.has(INDEX) or folder.has("rank-0.bin"):
        return True
    # A first save that failed may have left any rank's file.
    return all(RANK_FILE.fullmatch(name) for name in folder.names())


def _is_of_another_run(unfinished: Folder, run_id: str | None) -> bool:
    """Tell that from state.json, if the folder has one. Someone may be copying it here."""
    try:
        return json.loads(unfinished.read(STATE))["run_id"] != run_id
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):
        return True


def _written_by_us(names: list[str], snapshot: Snapshot) -> list[str]:
    return [name for name in names if snapshot.would_write(name) or name == _LATE_VALIDATION]


def _clear(draft: Folder, snapshot: Snapshot) -> None:
    """Remove what an unfinished save has left."""
    if draft.is_local:
        draft.remove()
        return
    # In an object store the draft is `step-N` itself, which may hold others' files.
    _erase(draft, _written_by_us(draft.names(), snapshot))


def _erase(folder: Folder, names: list[str]) -> None:
    """Delete a checkpoint's files from an object store, where this may be cut off.

    The manifest goes first, so that the rest is no checkpoint. The index goes last, so that the
    rest is still known to be ours.
    """
    folder.remove_files([name for name in names if name == MANIFEST])
    folder.remove_files([name for name in names if name not in (MANIFEST, INDEX)])
    folder.remove_files([name for name in names if name == INDEX])
