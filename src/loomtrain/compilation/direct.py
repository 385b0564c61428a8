"""Running a compiled function's forward and backward graphs without torch's wrappers.

The wrappers serve graphs that change their inputs, return views of them, or take subclasses of
Tensor. A block's graphs do none of that, and would spend a fifth of the host's time in them.

A backward graph may overwrite what was saved for it. So it runs once, even under `retain_graph`.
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
    boxed_grads_call = True  # `backward` gets the gradients in a list, which it may empty

    @staticmethod
    def forward(ctx: Any, passes: CompiledPasses, *arguments: Any) -> tuple[Tensor, ...]:
        results = passes.forward(list(arguments))
        first_size = len(results) - passes.size_count
        ctx.passes = passes
        # Inductor's results are no views to autograd, so none can hold an output alive in a cycle.
        ctx.save_for_backward(*results[passes.output_count : first_size])
        ctx.sizes = results[first_size:]
        return tuple(results[: passes.output_count])

    @staticmethod
    def backward(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        if passes is None:
            raise RuntimeError("A compiled block's backward pass can run only once.")
        ctx.passes = None

        # Only this list refers to the tensors, so the graph frees each after its last use.
        arguments = [*ctx.sizes, *torch_private.take_saved_tensors(ctx)]
        arguments += [d_output.contiguous() for d_output in d_outputs]
        d_outputs.clear()
        return None, *passes.backward(arguments)
