"""What a model family provides, and the forward pass that all of them share."""

from collections.abc import Callable
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loomtrain.architecture import Architecture
from loomtrain.data.batch import MicroBatch
from loomtrain.models.layers import CoreAttention, Part, Seam
from loomtrain.operations import Attend


class Split(Enum):
    """How tensor parallelism divides a module's weight."""

    COLUMN = auto()  # by outputs, bias too
    KEY_VALUE = auto()  # by outputs, in whole heads, which are copied where there are more ranks than heads
    ROW = auto()  # by inputs; the bias is whole
    VOCAB = auto()  # by tokens, in shares that may differ by one


class Block(Part):
    """Attention lies between two functions of the tokens one by one, and those two are what is compiled.

    So a graph depends on the number of tokens alone, however they fall into sequences.
    """

    def __init__(self, architecture: Architecture, seam: Seam) -> None:
        super().__init__()
        self.core = CoreAttention(architecture.attention_dropout)
        self.head_size, self.seam = architecture.head_size, seam

    def project(self, x: Tensor, *positional: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value."""
        raise NotImplementedError

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        raise NotImplementedError

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_size))

    def compute(self, x: Tensor, attend: Attend, positional: tuple[Tensor, ...], picks: Tensor | None) -> Tensor:
        attended = self.core(attend, *self.project(x, *positional))
        if picks is not None:
            x = self.seam.gather(x).index_select(0, self.seam.own(picks))
            attended = attended.index_select(0, picks)
        return self.finish(x, attended)


class Model(nn.Module):
    # Patterns of module names. Whatever SHARDING does not list is whole on every rank.
    SHARDING: ClassVar[dict[str, Split]]
    RECOMPUTED: ClassVar[dict[str, str]]  # by NxDT's names for the parts

    embed: nn.Module
    blocks: nn.ModuleDict  # by layer number, which a pipeline stage keeps
    head: nn.Module

    def __init__(self, architecture: Architecture, classifies: bool, seam: Seam) -> None:
        super().__init__()
        self.architecture, self.classifies = architecture, classifies

    def positional(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """What every block needs to know of the positions."""
        return ()

    def hugging_face_class(self) -> str:
        raise NotImplementedError

    def hugging_face_names(self, name: str) -> list[str]:
        """What `transformers` calls a parameter. Where it has several names, the one to prefer comes first."""
        raise NotImplementedError

    def aliases(self) -> dict[str, list[str]]:
        """All names of each parameter, by its first. One that several modules share is stored under that."""
        names: dict[int, list[str]] = {}
        for name, parameter in self.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        return {each[0]: each for each in names.values()}

    def recompute(self, parts: tuple[str, ...] | None, how: Callable[..., Any]) -> None:
        """Those parts, or with None whole blocks."""
        patterns = [self.RECOMPUTED[part] for part in parts or () if part in self.RECOMPUTED]
        for name, module in self.named_modules():
            if isinstance(module, Part):
                named = any(fnmatchcase(name, pattern) for pattern in patterns)
                module.recompute = how if (isinstance(module, Block) if parts is None else named) else None

    def forward(self, layers: range, x: Tensor | None, batch: MicroBatch, attend: Attend) -> Any:
        """Run some layers: from the tokens if they are the first, and through the head if they are the last."""
        if x is None:
            x = self.embed(batch).requires_grad_(torch.is_grad_enabled())  # even if frozen: one graph for all blocks
        positional, last = self.positional(batch), self.architecture.layers - 1
        for layer in layers:
            x = self.blocks[str(layer)](x, attend, positional, batch.picks if layer == last else None)
        return self.head(x) if last in layers else x


def renamed(name: str, modules: dict[str, str]) -> str:
    """A parameter's name under a map of module names, in which * stands for the layer number."""
    *path, leaf = name.split(".")
    layer = path[1] if path[0] == "blocks" else "*"
    pattern = ".".join("*" if part == layer else part for part in path)
    return f"{modules[pattern].replace('*', layer)}.{leaf}"
