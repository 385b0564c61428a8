"""The tensors of a Hugging Face folder's files, read a slice at a time."""

import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from loomtrain.errors import UserError
from loomtrain.interop.hf.names import Rows
from loomtrain.parallel.sharding import Slices, full_slices
from loomtrain.utils.files import cached, file_digest

_ROWS_AT_A_TIME = 4096  # of a tensor that is compared or summed
_CONVERTED_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, or one expert's part of one."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    # Where it is some rows of one expert's matrix, and the file has all experts under `key`.
    expert: int | None = None
    first_row: int = 0

    def read(self, slices: Slices) -> Tensor:
        # The file is opened each time, or the pages that were read would stay in our memory.
        with safe_open(self.file, "pt") as file:
            stored = file.get_slice(self.key)
            if self.expert is None:
                return stored[slices]
            rows, *columns = slices
            own_rows = slice(self.first_row + rows.start, self.first_row + rows.stop)
            return stored[(self.expert, own_rows, *columns)]

    def pieces(self) -> Iterator[Tensor]:
        """Yield the whole tensor, some rows at a time."""
        rows = self.shape[0]
        for top in range(0, rows, _ROWS_AT_A_TIME):
            yield self.read((slice(top, min(top + _ROWS_AT_A_TIME, rows)),))

    def equals(self, other: "StoredTensor") -> bool:
        if self.shape != other.shape:
            return False
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return all(piece.float().equal(other_piece.float()) for piece, other_piece in pairs)


@dataclass(frozen=True)
class StoredRows:
    """Some rows of one of our parameters, and the tensor that holds them."""

    place: Rows
    tensor: StoredTensor
    transposed: bool

    def read(self, rows: slice, columns: Slices) -> Tensor | None:
        """Return those of the parameter's `rows` that are here, or None if none is."""
        start = max(rows.start, self.place.rows.start)
        stop = min(rows.stop, self.place.rows.stop)
        if start >= stop:
            return None
        shift = self.place.first - self.place.rows.start
        stored_rows = slice(start + shift, stop + shift)
        if self.transposed:
            return self.tensor.read((*columns, stored_rows)).T
        return self.tensor.read((stored_rows, *columns))


@dataclass(frozen=True)
class StoredParameter:
    """One of our parameters, as rows of stored tensors. Any rows past those are for new tokens."""

    shape: tuple[int, ...]
    parts: list[StoredRows]  # in the order of the parameter's rows

    @property
    def stored_rows(self) -> int:
        return self.parts[-1].place.rows.stop

    @property
    def has_new_rows(self) -> bool:
        return self.stored_rows < self.shape[0]

    def read(self, slices: Slices | None = None) -> Tensor:
        """Return a rectangle of the parameter, or by default all of it."""
        if slices is None:
            slices = full_slices(self.shape)
        rows = slices[0]
        columns = slices[1:]  # a vector has none

        pieces = []
        for part in self.parts:
            piece = part.read(rows, columns)
            if piece is not None:
                pieces.append(piece)

        new_rows = rows.stop - max(rows.start, self.stored_rows)
        if new_rows > 0:
            mean = self._mean_row[columns]
            pieces = [piece.float() for piece in pieces]
            pieces.append(mean.expand(new_rows, *mean.shape))
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    @cached_property
    def _mean_row(self) -> Tensor:
        """The start of a new token's row. It leaves the model's predictions nearly as they were."""
        tensor = self.parts[0].tensor
        # In numpy, whose order of summing is the same on any rank.
        total = sum(piece.double().numpy().sum(axis=0) for piece in tensor.pieces())
        return torch.from_numpy(np.asarray(total / tensor.shape[0], np.float32))


def index_tensors(files: dict[Path, list[str]]) -> dict[str, StoredTensor]:
    """Return the tensors of those files by name, without reading their values.

    Each file comes with the keys that the folder's index says it has.
    """
    tensors = {}
    for path, promised_keys in files.items():
        in_file = _tensors_in(_as_safetensors(path) if path.suffix == ".bin" else path)
        for key in promised_keys:
            if key not in in_file:
                raise UserError(
                    f"{path} lacks {key}, which the index puts there. "
                    "Copy or download the model again."
                )
        for key, tensor in in_file.items():
            # The first BERT files have TensorFlow's names for the parameters of a norm.
            name = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
            tensors[name] = tensor
    return tensors


def _tensors_in(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                tensors[key] = StoredTensor(
                    path, key, tuple(header.get_shape()), header.get_dtype()
                )
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} cannot be read as safetensors ({error}). Copy or download it again."
        ) from error
    return tensors


def _as_safetensors(path: Path) -> Path:
    """Convert a pickled state dict, once, since it cannot be read a slice at a time."""
    folder = cached("safetensors", file_digest(path), partial(_convert_pickle, path))
    return folder / _CONVERTED_FILE


def _convert_pickle(path: Path, folder: Path) -> None:
    tensors = {}
    addresses = set()
    for name, tensor in _load_state_dict(path).items():
        address = tensor.untyped_storage().data_ptr()
        if address in addresses:  # safetensors refuses tensors that share memory, as tied ones do
            tensor = tensor.clone()
        addresses.add(address)
        tensors[name] = tensor.detach().contiguous()
    save_file(tensors, folder / _CONVERTED_FILE)


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a pickle of tensors. Nothing in it is run."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        reason = repr(error)
        if isinstance(error, pickle.PickleError):
            reason = "it is damaged, or holds more than tensors"
        raise UserError(f"{path} cannot be read: {reason}. Copy or download it again.") from error
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise UserError(f"{path} is not a model's state dict. Save the model with save_pretrained.")
    return content
