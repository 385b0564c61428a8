"""Which part of each parameter a rank holds, and who else holds the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from loomtrain.layout import share
from loomtrain.models.base import Model, Split
from loomtrain.models.vocabulary import VocabularyRows
from loomtrain.parallel.mesh import Group, Mesh

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Piece:
    """A tensor that is a box within a whole parameter, or within something of that shape."""

    name: str  # in the plain model; a tied weight goes by its first
    shape: tuple[int, ...]  # of the whole
    box: Box
    tensor: Tensor


@dataclass(frozen=True)
class Shard:
    name: str
    shape: tuple[int, ...]
    box: Box
    copies: tuple[Group, ...]  # besides data parallelism: each copy gets a part of the gradient
    trainable: bool
    holders: list[tuple[nn.Module, str]]

    @property
    def size(self) -> int:
        return math.prod(extent(self.box))

    def pieces(self, flat: Tensor, start: int) -> Iterator[Piece]:
        """`flat` holds this shard's elements from `start` on; they make up to three boxes."""
        rows, *rest = self.box
        width = self.size // (rows.stop - rows.start)
        while len(flat):
            row, column = divmod(start, width)
            count = 1 if column or len(flat) < width else len(flat) // width
            taken = min(len(flat), count * width - column)
            columns = [slice(each.start + column, each.start + column + taken // count) for each in rest]
            box = (slice(rows.start + row, rows.start + row + count), *columns)
            yield Piece(self.name, self.shape, box, flat[:taken].view(extent(box)))
            flat, start = flat[taken:], start + taken


def extent(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def cut(model: Model, mesh: Mesh, stages: list[range]) -> list[Shard]:
    """Remove from a meta model what this rank's stages do not run, and describe its share of the rest."""
    names = model.aliases()
    layers = {str(layer) for stage in stages for layer in stage}
    for layer in set(model.blocks) - layers:
        del model.blocks[layer]
    for end, layer in (("embed", "0"), ("head", str(model.architecture.layers - 1))):
        if layer not in layers:
            delattr(model, end)

    here = dict(model.named_parameters(remove_duplicate=False))
    shards = []
    for aliases in names.values():
        places = [name.rpartition(".") for name in aliases if name in here]
        if not places:
            continue
        parameter = here["".join(places[0])]
        box, copies = _box(model, mesh, aliases[0], tuple(parameter.shape))
        holders = [(model.get_submodule(path), leaf) for path, _, leaf in places]
        for module, _ in holders:
            if isinstance(module, VocabularyRows):
                module.first_row = box[0].start
        tied = aliases[0].startswith("embed.") and len(aliases) > 1
        groups = tuple(group for group in (copies, mesh.ends if tied else mesh.alone) if group.size > 1)
        shards.append(Shard(aliases[0], tuple(parameter.shape), box, groups, parameter.requires_grad, holders))
    return shards


def _box(model: Model, mesh: Mesh, name: str, shape: tuple[int, ...]) -> tuple[Box, Group]:
    module, _, leaf = name.rpartition(".")
    split = next((split for pattern, split in model.SHARDING.items() if fnmatchcase(module, pattern)), None)
    dim = 1 if split is Split.ROW else 0
    if split is None or dim >= len(shape) or leaf == ("lora_b" if dim else "lora_a"):  # the side that is not split
        return whole(shape), mesh.tensor
    copies = mesh.kv_copies if split is Split.KEY_VALUE else mesh.alone
    part = share(shape[dim], mesh.tensor.index // copies.size, mesh.tensor.size // copies.size)
    return (*whole(shape[:dim]), slice(part.start, part.stop), *whole(shape[dim + 1 :])), copies
