"""The files of an NxDT checkpoint. Reading needs neither Neuron nor XLA, and runs nothing in them.

Each tensor- and pipeline-parallel rank has a file with its state dict. A tensor is either in that
file, or in one of its own, to which the state dict refers by number.
"""

import pickle
import re
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loomtrain.errors import UserError, short_list

_RANK_FILE = re.compile(
    r"(?:dp_rank_00_)?(?:ep_rank_\d+_)?tp_rank_(?P<tp>\d+)_pp_rank_(?P<pp>\d+)(?:\.pt)?"
)
_LATER_EXPERT_RANK = re.compile(r"ep_rank_0*[1-9]")
_CONSUMED_SAMPLES = re.compile(r"consumed_samples=(\d+)")
_TRAINING_STATE = "user_content.pt"
_BUFFERS = ("inv_freq", "cos_cached", "sin_cached")  # stored, though they are not weights
_UNREADABLE = (OSError, RuntimeError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile)


class Rank(NamedTuple):
    tp: int
    pp: int


class Progress(NamedTuple):
    step: int
    consumed: int | None  # examples, if the folder's name tells


class _ShardLocation(NamedTuple):
    rank_file: Path
    number: int | None  # of the tensor's own file, if it has one


def rank_files(folder: Path) -> dict[Rank, Path]:
    """Return each rank's state dict. There are none if the folder is not an NxDT checkpoint."""
    if (folder / "model").is_dir():
        folder = folder / "model"
    files = {}
    for path in sorted(folder.glob("*tp_rank_*")):
        match = _RANK_FILE.fullmatch(path.name)
        if match:
            rank = Rank(int(match["tp"]), int(match["pp"]))
            files[rank] = path / "checkpoint.pt" if path.is_dir() else path
    return files


class NxdtFiles:
    """A checkpoint's tensors by NxDT's names, as the shards of its tensor-parallel ranks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = rank_files(folder)
        self._used: set[str] = set()  # the tensors that have been read
        self._refuse_expert_parallelism()
        self.tp = 1 + max(rank.tp for rank in self.files)
        self._refuse_if_incomplete()

    def _refuse_expert_parallelism(self) -> None:
        for path in self.files.values():
            if _LATER_EXPERT_RANK.search(str(path.relative_to(self.folder))):
                raise UserError(
                    f"{self.folder} was saved with expert parallelism, which is not imported. "
                    "Join it with NxDT's converter, and shard it again with --ep_size 1."
                )

    def _refuse_if_incomplete(self) -> None:
        pp = 1 + max(rank.pp for rank in self.files)
        lacks_a_rank = len(self.files) < self.tp * pp
        # NxDT writes one marker as it begins to save, and another when it has finished.
        was_begun = (self.folder / "checkpoint").exists()
        was_finished = (self.folder / "done").exists()
        if lacks_a_rank or (was_begun and not was_finished):
            raise UserError(
                f"{self.folder} is not complete: a rank's file or its `done` marker is missing. "
                "Name another."
            )

    @property
    def has_training_state(self) -> bool:
        return (self.folder / _TRAINING_STATE).exists()

    def progress(self) -> Progress:
        """Return how far the run had come. A checkpoint of weights alone is at step 0."""
        if not self.has_training_state:
            return Progress(0, None)
        match = _CONSUMED_SAMPLES.search(self.folder.name)
        consumed = int(match[1]) if match else None
        return Progress(_read_step(self.folder / _TRAINING_STATE), consumed)

    @cached_property
    def entries(self) -> dict[str, dict[int, _ShardLocation]]:
        """Where each tensor lies, by its name and then by tensor-parallel rank.

        Layers have their numbers in the whole model, so the stages' tensors simply add up.
        """
        entries: dict[str, dict[int, _ShardLocation]] = {}
        for rank, path in self.files.items():
            for name, value in _load_state_dict(path).items():
                if isinstance(value, Tensor):
                    entries.setdefault(name, {})[rank.tp] = _ShardLocation(path, None)
                elif isinstance(value, _Reference):
                    entries.setdefault(name, {})[rank.tp] = _ShardLocation(path, int(value.tid))
        return entries

    def shards(self, name: str) -> list[Tensor]:
        """Read each tensor-parallel rank's part of a tensor."""
        locations = self.entries.get(name, {})
        if len(locations) < self.tp:
            raise UserError(
                f"{self.folder} has no tensor {name}. Check the model's layers and model_source."
            )
        self._used.add(name)
        return [_load_shard(name, locations[rank]).detach() for rank in range(self.tp)]

    def notices(self) -> list[str]:
        """Name the tensors that a conversion has not read."""
        unused = [
            name for name in self.entries if name not in self._used and not name.endswith(_BUFFERS)
        ]
        if not unused:
            return []
        return [f"Weights of {self.folder}, unused: {short_list(unused, 4)}."]


class _Reference:
    """Stands for torch-xla's TensorReference: the number of a tensor that has a file of its own."""

    tid: int


def _load(path: Path) -> Any:
    stand_in = (_Reference, "torch_xla.utils.serialization.TensorReference")
    try:
        with torch.serialization.safe_globals([stand_in]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except _UNREADABLE as error:
        reason = str(error)
        if isinstance(error, pickle.UnpicklingError):
            reason = "it holds more than tensors"
        raise UserError(f"{path} cannot be read: {reason}. Copy the checkpoint again.") from error


def _load_state_dict(path: Path) -> dict[str, Any]:
    content = _load(path)
    return content.get("model", content)


def _load_shard(name: str, location: _ShardLocation) -> Tensor:
    if location.number is None:
        return _load_state_dict(location.rank_file)[name]
    return _load(Path(f"{location.rank_file}.tensors", f"tensor_{location.number}.pt"))


def _read_step(path: Path) -> int:
    """Read the step from a pickle that also holds objects of Lightning, NeMo and OmegaConf."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            content = _InertUnpickler(archive.open(name)).load()
            return int(content["global_step"])
    except (*_UNREADABLE, KeyError, TypeError, StopIteration) as error:
        raise UserError(
            f"{path} does not give the step ({error!r}). Set model.weight_init_only=true."
        ) from error


class _Inert(dict[Any, Any]):
    """Stands for any class or function in a pickle. It accepts what a pickle may do to one."""

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = _ignore
    __call__ = _ignore
    __setstate__ = _ignore
    append = _ignore
    extend = _ignore


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle's plain values, and imports nothing."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        return _Inert

    def persistent_load(self, pid: object) -> None:
        return None
