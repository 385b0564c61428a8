"""The regions of a model that are compiled: a block's halves, its experts, and the loss's core.

All blocks share their graphs, so compile time does not grow with depth. The embedding stays eager:
its compiled backward pass would add with atomics, in an order that changes from run to run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from loomtrain.data.batch import BatchShape
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.kernels import operators
from loomtrain.models import Model
from loomtrain.models.experts import Experts
from loomtrain.models.lm_head import VocabParallelLinear
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.utils import torch_private

# Graphs are tuned for this many tokens, not for the first length that they meet. So a resumed run
# gets the same graphs.
_TYPICAL_TOKENS = 1024
_LARGE_VOCABULARY = 10_000  # below it, the loss takes less time than compiling it would

RegionFunction = Callable[..., Any]  # from tensors to one tensor or several


@dataclass(frozen=True)
class Region:
    """A method of a module that is compiled as one graph."""

    name: str  # of the method
    varies: bool  # whether its number of tokens changes from call to call
    ranks: int  # that share a micro-batch's tokens

    def has_graph_for(self, inputs: tuple[Tensor, ...]) -> bool:
        """Return whether the inputs suit a graph. One for any length needs at least two tokens."""
        return not self.varies or len(inputs[0]) >= 2

    def mark_lengths(self, inputs: tuple[Tensor, ...]) -> None:
        """Tell the compiler that the inputs' lengths vary, if they do.

        The first input has this rank's tokens. Another may have those of all ranks.
        """
        if not self.varies:
            return
        typical = max(2, _TYPICAL_TOKENS // self.ranks)
        local_tokens = len(inputs[0])
        for tensor in inputs:
            torch_private.mark_length_dynamic(tensor, typical * len(tensor) // local_tokens)


LOSS = Region("exponentiate", varies=True, ranks=1)
# Under expert parallelism, the routes decide how many tokens a rank's experts get.
EXPERTS = Region("on_chosen_tokens", varies=True, ranks=1)


class RegionRunner(Protocol):
    """What runs in place of a region: the compiler, or a tool that observes the call."""

    def __call__(self, region: Region, eager: RegionFunction, /, *inputs: Tensor) -> Any: ...


def wrap_regions(model: Model, shape: BatchShape, runner: RegionRunner) -> None:
    """Make the model call `runner` in place of each of its regions."""
    varies = not shape.fixed
    for layer, block in model.blocks.items():
        before = Region("pre_attention", varies, shape.multiple)
        narrows = _narrows_to_labels(model, int(layer), shape)
        after = Region("post_attention", varies or narrows, shape.multiple)
        _wrap(block, before, runner)
        _wrap(block, after, runner)

    is_static = shape.static is not None
    with_loss = compiles_loss(model.architecture, model.head_kind, is_static)
    with_experts = model.context.kernels.compiles_experts
    for module in model.modules():
        if with_loss and isinstance(module, VocabParallelLinear):
            _wrap(module, LOSS, runner)
        if with_experts and isinstance(module, Experts):
            _wrap(module, EXPERTS, runner)


def compiles_loss(architecture: Architecture, head: Head, static: bool) -> bool:
    """Return whether the loss is a region. Its chunks differ in size, so it cannot be static."""
    return head is Head.LM and architecture.vocab_size >= _LARGE_VOCABULARY and not static


def compile_region(
    device: RankDevice, function: RegionFunction, backend: Callable[..., Any] | None = None
) -> RegionFunction:
    """Return the function as compiled by `backend`, or else by the device's own compiler."""
    torch_private.allow_many_graphs()
    if device.kernels.bypasses_dispatcher:
        # By now the model is built, so every operator that a cached graph may name is registered.
        torch_private.call_without_dispatcher(operators.FUNCTIONS)
    chosen = backend or device.compile_backend
    assert chosen is not None
    return torch.compile(function, backend=chosen, fullgraph=device.fullgraph, dynamic=False)


def _narrows_to_labels(model: Model, layer: int, shape: BatchShape) -> bool:
    """Return whether that block's second half gets only the tokens that have a label."""
    architecture = model.architecture
    if layer != architecture.layers - 1:
        return False
    if model.pools or architecture.layer_specs[layer].sparse:
        return False
    return shape.sparse_labels and shape.static is None


def _wrap(module: nn.Module, region: Region, runner: RegionRunner) -> None:
    """Override the method on this one instance, so that models need know nothing of compiling."""
    eager = getattr(module, region.name)
    setattr(module, region.name, partial(runner, region, eager))
