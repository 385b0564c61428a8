"""Running a compiled function's forward and backward graphs without torch's wrappers.

The wrappers serve graphs that change their inputs, return views of them, or take subclasses of
Tensor. A block's graphs do none of that, and would spend a fifth of the host's time in them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loomtrain.utils import torch_private
from loomtrain.utils.torch_private import CompiledPasses

Function = Callable[..., Sequence[Tensor]]


def direct_form(
    function: Function, arguments: Sequence[Any], outputs: Sequence[Tensor]
) -> Function:
    """Return the quickest form of a compiled function, which has just made those outputs."""
    passes = torch_private.compiled_passes(arguments, outputs)
    if passes is None:
        return function
    return partial(_Graphs.apply, passes)


class _Graphs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: CompiledPasses, *arguments: Any) -> tuple[Tensor, ...]:
        results = passes.forward(list(arguments))
        first_size = len(results) - passes.saved_sizes
        ctx.passes = passes
        ctx.save_for_backward(*results[passes.outputs : first_size])
        ctx.sizes = results[first_size:]
        # Autograd would forbid changing a view in place, though nothing else shares its memory.
        return tuple([torch_private.without_base(output) for output in results[: passes.outputs]])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # No local names a saved tensor, so each is freed as soon as the graph has used it.
        arguments = [*ctx.sizes, *torch_private.take_saved_tensors(ctx)]
        arguments += [d_output.contiguous() for d_output in d_outputs]
        return None, *ctx.passes.backward(arguments)
