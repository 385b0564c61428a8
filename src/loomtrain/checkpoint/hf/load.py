"""Weights from a Hugging Face folder, a slice at a time."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from loomtrain.errors import UserError, short_list
from loomtrain.models import Model
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils.files import digest, file_digest
from loomtrain.utils.hub import weight_files

_BUFFERS = ("position_ids", "inv_freq")  # older files store these, though they are not weights
_NEW_CLASSES = "head.classifier."


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]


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
        stored = self.found[chunk.name]
        with safe_open(stored.file, "pt") as file:  # opened each time, or the pages read would stay in our memory
            chunk.tensor.copy_(file.get_slice(stored.key)[chunk.slices])


def match_pretrained(source: str, model: Model, keep_classifier: bool) -> Pretrained:
    """Pair a whole model's parameters with the tensors of `source`, without reading any."""
    files = tuple(weight_files(source))
    stored, found, missing = _index(files), {}, []
    aliases = model.aliases()
    for name, parameter in model.named_parameters():
        names = [theirs for alias in aliases[name] for theirs in model.architecture.hugging_face_names(alias)]
        bare = [each.removeprefix(model.architecture.family.prefix) for each in names]
        present = [each for each in dict.fromkeys(names + bare) if each in stored]
        if not present or (name.startswith(_NEW_CLASSES) and not keep_classifier):
            if not name.startswith("head."):
                raise UserError(f"model.pretrained={source} has no tensor {names[0]}. Check model.num_layers.")
            missing.append(names[0])
            continue
        found[name] = tensor = [stored.pop(each) for each in present][0]  # noqa: RUF015
        if tensor.shape != parameter.shape:
            raise UserError(
                f"model.pretrained={source} has {tensor.key} as {list(tensor.shape)}, but the model needs "
                f"{list(parameter.shape)}. Remove the overrides that change the model's sizes."
            )
    unused = [name for name in stored if not name.endswith(_BUFFERS)]
    kinds = {"newly initialized": missing, "unused": unused}
    parts = [f"{title}: {short_list(names, 4)}" for title, names in kinds.items() if names]
    return Pretrained(source, files, found, f"Weights of {source}, {'; '.join(parts)}." if parts else None)


def _index(files: tuple[Path, ...]) -> dict[str, Stored]:
    stored = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    name = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
                    stored[name] = Stored(path, key, tuple(file.get_slice(key).get_shape()))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} cannot be read as safetensors ({error}). Copy or download it again.") from error
    return stored
