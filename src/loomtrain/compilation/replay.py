"""Calling a compiled graph directly, where torch.compile is known to choose it.

On each call, torch.compile checks about two hundred facts about the block and its inputs before it
runs a graph. That takes the host longer than launching the graph's kernels. But the blocks do not
change during a run, and all of them get inputs of the same shapes. So torch.compile sees each block
once in each mode, and one block whenever the shapes change. All other calls are replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loomtrain.compilation.direct import Function, direct_form

Backend = Callable[..., Function]  # from a traced graph to a compiled one
Result = Tensor | tuple[Tensor, ...]


@dataclass
class _Graph:
    """A compiled graph, and the inputs for which torch.compile has chosen it last."""

    function: Function
    layouts: list[tuple[object, ...]] | None = None
    sizes: dict[int, int] | None = None  # the arguments that are lengths, by their place


class _Call(NamedTuple):
    graph: _Graph
    arguments: tuple[Any, ...]
    outputs: Sequence[Tensor]


@dataclass(frozen=True)
class _Replay:
    """How one module's inputs and parameters reach a graph, and its outputs the result."""

    graph: _Graph
    function: Function  # the graph's, in its direct form
    parameters: list[nn.Parameter | None]  # for each of the graph's arguments
    input_at: dict[int, int]  # the number of an input, by its place among the arguments
    result_from: int | list[int]  # the numbers of outputs; a list stands for a tuple

    def run(self, inputs: tuple[Tensor, ...]) -> Result:
        assert self.graph.sizes is not None
        arguments: list[Any] = self.parameters.copy()
        for place, number in self.input_at.items():
            arguments[place] = inputs[number]
        for place, size in self.graph.sizes.items():
            arguments[place] = size

        outputs = self.function(*arguments)
        if isinstance(self.result_from, int):
            return outputs[self.result_from]
        return tuple([outputs[number] for number in self.result_from])


class Replays:
    """Learns from the calls that go through torch.compile how to make the later ones."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], _Replay] = {}
        self._calls: list[_Call] = []  # of graphs, in the call that is being watched
        self._is_stopped = False

    def stop(self) -> None:
        """Replay nothing from now on."""
        self._is_stopped = True
        self._known.clear()

    def watching(self, backend: Backend) -> Backend:
        """Return the backend that torch.compile must be given in place of that one."""

        def compile_graph(traced: Any, example_inputs: Any) -> Function:
            graph = _Graph(backend(traced, example_inputs))

            def run_and_note(*arguments: Any) -> Sequence[Tensor]:
                outputs = graph.function(*arguments)
                self._calls.append(_Call(graph, arguments, outputs))
                return outputs

            return run_and_note

        return compile_graph

    def replay(self, method: Any, inputs: tuple[Tensor, ...]) -> Result | None:
        """Return the result of a module's method, or None if torch.compile must see this call."""
        known = self._known.get(_key(method))
        if known is None or known.graph.layouts != _layouts(inputs):
            return None
        return known.run(inputs)

    def learn(self, method: Any, inputs: tuple[Tensor, ...], result: Result) -> None:
        """Take note of the call that has just gone through torch.compile."""
        calls = self._calls
        self._calls = []
        key = _key(method)
        self._known.pop(key, None)
        if self._is_stopped or len(calls) != 1:
            return
        [call] = calls
        known = _replay_of(call, inputs, result)
        if known is None:
            return
        self._known[key] = known
        call.graph.layouts = _layouts(inputs)
        call.graph.sizes = {
            place: size for place, size in enumerate(call.arguments) if isinstance(size, int)
        }


def _key(method: Any) -> tuple[object, ...]:
    module = method.__self__
    return method, module.training, torch.is_grad_enabled()


def _layouts(inputs: tuple[Tensor, ...]) -> list[tuple[object, ...]]:
    return [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in inputs]


def _replay_of(call: _Call, inputs: tuple[Tensor, ...], result: Result) -> _Replay | None:
    """Return None if the call involved any value whose origin is not plain."""
    input_numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
    if len(input_numbers) < len(inputs):
        return None

    parameters: list[nn.Parameter | None] = []
    input_at = {}
    for place, argument in enumerate(call.arguments):
        is_input = id(argument) in input_numbers
        is_parameter = isinstance(argument, nn.Parameter) and not is_input
        if not (is_input or is_parameter or isinstance(argument, int)):
            return None
        parameters.append(argument if is_parameter else None)
        if is_input:
            input_at[place] = input_numbers[id(argument)]

    output_numbers = {id(tensor): number for number, tensor in enumerate(call.outputs)}
    parts = result if isinstance(result, tuple) else (result,)
    if any(id(part) not in output_numbers for part in parts):
        return None
    numbers = [output_numbers[id(part)] for part in parts]
    result_from = numbers if isinstance(result, tuple) else numbers[0]
    function = direct_form(call.graph.function, call.arguments, call.outputs)
    return _Replay(call.graph, function, parameters, input_at, result_from)
