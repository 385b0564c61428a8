"""Weights from a Hugging Face folder, a slice at a time."""

import pickle
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from loomtrain.errors import UserError, short_list
from loomtrain.families.architecture import Architecture
from loomtrain.models import Model
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils.files import cached, digest, file_digest
from loomtrain.utils.hub import weight_files

_BUFFERS = ("position_ids", "inv_freq")  # older files store these, though they are not weights
_NEW_CLASSES = "head.classifier."
_FLOATS = ("F16", "BF16", "F32", "F64")
_ROWS = 4096  # that are compared at a time


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, slices: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        with safe_open(self.file, "pt") as file:  # opened each time, or the pages read would stay in our memory
            return file.get_slice(self.key)[slices]

    def equals(self, other: "Stored") -> bool:
        parts = ((slice(top, min(top + _ROWS, self.shape[0])),) for top in range(0, self.shape[0], _ROWS))
        return self.shape == other.shape and all(self.read(x).float().equal(other.read(x).float()) for x in parts)


@dataclass(frozen=True)
class Pretrained:
    source: str
    files: tuple[Path, ...]  # that hold its weights
    found: dict[str, Stored]  # by our names; the rest of the model is initialized from the seed
    notice: str | None

    @cached_property
    def digest(self) -> str:
        """Of the weights' content, wherever they lie."""
        return digest([file_digest(path) for path in self.files])

    def read(self, chunk: TensorChunk) -> None:
        chunk.tensor.copy_(self.found[chunk.name].read(chunk.slices))


def match_pretrained(source: str, model: Model, keep_classifier: bool) -> Pretrained:
    """Pair a whole model's parameters with the tensors of `source`. Only one that is stored twice is read."""
    files = weight_files(source)
    stored, found, missing = _index(files), {}, []
    aliases, untied = model.aliases(), model.architecture.replace(tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        present = _spellings(aliases[name], untied, stored)
        if not present or (name.startswith(_NEW_CLASSES) and not keep_classifier):
            theirs = model.architecture.hugging_face_names(name)[0]
            if not name.startswith("head."):
                raise UserError(f"model.pretrained={source} has no tensor {theirs}. Check model.num_layers.")
            missing.append(theirs)
            continue
        found[name] = tensor = stored.pop(present[0])
        if tensor.shape != parameter.shape:
            raise UserError(
                f"model.pretrained={source} has {tensor.key} as {list(tensor.shape)}, but the model needs "
                f"{list(parameter.shape)}. Remove the overrides that change the model's sizes."
            )
        if tensor.dtype not in _FLOATS:
            raise UserError(f"model.pretrained={source} has {tensor.key} as {tensor.dtype}. Use unquantized weights.")
        for copy in present[1:]:
            if tensor.equals(stored[copy]):
                del stored[copy]
    unused = [name for name in stored if not name.endswith(_BUFFERS)]
    kinds = {"newly initialized": missing, "unused": unused}
    parts = [f"{title}: {short_list(names, 4)}" for title, names in kinds.items() if names]
    return Pretrained(source, tuple(files), found, f"Weights of {source}, {'; '.join(parts)}." if parts else None)


def has_own_head(source: str, architecture: Architecture) -> bool:
    """Whether the LM head is stored and differs from the embedding. Then `transformers` does not tie the two."""
    stored = _index(weight_files(source))
    embedding, head = (
        _spellings([name], architecture, stored) for name in ("embed.tokens.weight", "head.output.weight")
    )
    return bool(embedding and head) and not stored[embedding[0]].equals(stored[head[0]])


def _spellings(names: list[str], architecture: Architecture, stored: dict[str, Stored]) -> list[str]:
    """The stored tensors that go by one of a parameter's names, the preferred one first."""
    theirs = [each for name in names for each in architecture.hugging_face_names(name)]
    bare = [each.removeprefix(architecture.family.prefix) for each in theirs]
    return [each for each in dict.fromkeys(theirs + bare) if each in stored]


def _index(files: dict[Path, list[str]]) -> dict[str, Stored]:
    stored = {}
    for original, promised in files.items():
        path = _as_safetensors(original) if original.suffix == ".bin" else original
        try:
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} cannot be read as safetensors ({error}). Copy or download it again.") from error
        for key, tensor in tensors.items():
            name = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
            stored[name] = Stored(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
        if lost := [key for key in promised if key not in tensors]:
            raise UserError(
                f"{original} lacks {lost[0]}, which the index puts there. Copy or download the model again."
            )
    return stored


def _as_safetensors(path: Path) -> Path:
    """A pickled state dict cannot be read a slice at a time, so it is converted once. Nothing in it is run."""

    def convert(folder: Path) -> None:
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # a damaged pickle can raise anything
            reason = (
                "it is damaged, or holds more than tensors" if isinstance(error, pickle.PickleError) else repr(error)
            )
            raise UserError(f"{path} cannot be read: {reason}. Copy or download it again.") from error
        if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
            raise UserError(f"{path} is not a model's state dict. Save the model with save_pretrained.")
        tensors, seen = {}, set()
        for name, tensor in content.items():  # safetensors refuses tensors that share memory, as tied ones do
            memory = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if memory in seen else tensor).detach().contiguous()
            seen.add(memory)
        save_file(tensors, folder / "model.safetensors")

    return cached("safetensors", file_digest(path), convert) / "model.safetensors"
