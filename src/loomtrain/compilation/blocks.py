"""Compile the two halves of a block. All blocks share the result, so compile time does not grow with depth."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loomtrain import console, torch_private
from loomtrain.config import Config
from loomtrain.data.batch import Shape
from loomtrain.files import cache_root
from loomtrain.models import Model

_TYPICAL_TOKENS = 1024


class Compiler:
    def __init__(self, config: Config, shape: Shape) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = config.compiler_cache_url or str(cache_root() / "graphs")
        torch_private.configure_compiler()
        self.shape, self.works = shape, True

    def compile(self, model: Model) -> None:
        for layer, block in model.blocks.items():
            narrows = self.shape.narrow and int(layer) == model.architecture.layers - 1
            for half, varies in (("project", not self.shape.fixed), ("finish", narrows or not self.shape.fixed)):
                plain = getattr(block, half)
                compiled = torch.compile(plain, fullgraph=True, dynamic=False)
                setattr(block, half, partial(self._call, plain, compiled, varies))

    def _call(self, plain: Callable[..., Any], compiled: Callable[..., Any], varies: bool, *inputs: Tensor) -> Any:
        if self.works:
            for tensor in inputs if varies else ():
                torch_private.mark_length_dynamic(tensor, _TYPICAL_TOKENS * len(tensor) // len(inputs[0]))
            try:
                return compiled(*inputs)
            except torch_private.compiler_error() as error:
                self.works = False
                reason = str(error).strip().splitlines()[0]
                console.say(f"Compiling failed, so the run goes on uncompiled: {reason}")
        return plain(*inputs)
