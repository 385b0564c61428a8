"""Weights from a Hugging Face folder, a slice at a time."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from loomtrain.errors import UserError, some
from loomtrain.hub import weight_files
from loomtrain.models import Model
from loomtrain.parallel.shards import Piece

_BUFFERS = ("position_ids", "inv_freq")  # older files store these, though they are not weights
_NEW_CLASSES = "head.classifier."


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Pretrained:
    found: dict[str, Stored]  # by our names; the rest of the model is drawn from the seed
    notice: str | None

    def read(self, piece: Piece) -> None:
        stored = self.found[piece.name]
        with safe_open(stored.file, "pt") as file:  # opened each time, or the pages read would stay in our memory
            piece.tensor.copy_(file.get_slice(stored.key)[piece.box])


def match(source: str, model: Model, same_classes: bool) -> Pretrained:
    """Pair a whole model's parameters with the tensors of `source`, without reading any."""
    stored, found, missing = _index(source), {}, []
    aliases = model.aliases()
    for name, parameter in model.named_parameters():
        names = [theirs for alias in aliases[name] for theirs in model.hugging_face_names(alias)]
        # A model saved without its head has no `bert.` or `model.` before its names.
        bare = [each.partition(".")[2] for each in names if each.startswith(("model.", "bert.", "roberta."))]
        present = [each for each in names + bare if each in stored]
        if not present or (name.startswith(_NEW_CLASSES) and not same_classes):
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
    parts = [f"{title}: {some(names, 4)}" for title, names in (("newly drawn", missing), ("unused", unused)) if names]
    return Pretrained(found, f"Weights of {source}, {'; '.join(parts)}." if parts else None)


def _index(source: str) -> dict[str, Stored]:
    stored = {}
    for path in weight_files(source):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    name = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
                        "LayerNorm.beta", "LayerNorm.bias"
                    )
                    stored[name] = Stored(path, key, tuple(file.get_slice(key).get_shape()))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} cannot be read as safetensors ({error}). Copy or download it again.") from error
    return stored
