"""One call of an operator that has reached its CUDA kernel."""

from functools import cache
from typing import NamedTuple

import torch

from simulated_gpu.memory import gpu_tensors_in

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Signature(NamedTuple):
    """What an operator's schema says. The lists hold the names of parameters."""

    name: str
    parameters: list
    tensors: list  # those that take a single tensor
    written: list
    outs: list  # those of the written ones that only receive a result
    draws: bool  # whether it takes random numbers


@cache
def _signature_of(operator):
    parameters = operator._schema.arguments
    return Signature(
        name=operator._schema.name.removeprefix("aten::"),
        parameters=[parameter.name for parameter in parameters],
        tensors=[parameter.name for parameter in parameters if str(parameter.type) == "Tensor"],
        written=[parameter.name for parameter in parameters if parameter.is_write],
        outs=[parameter.name for parameter in parameters if parameter.is_out],
        draws=torch.Tag.nondeterministic_seeded in operator.tags,
    )


class Call:
    def __init__(self, operator, kernel, dispatch_keys, args, kwargs):
        self.operator = operator
        self.signature = _signature_of(operator)
        self.name = self.signature.name
        self._kernel = kernel
        self._dispatch_keys = dispatch_keys

        # By name. Those at the end that have their default values are missing.
        self.arguments = dict(zip(self.signature.parameters, args, strict=False)) | kwargs
        self._restore_tensors()

    @property
    def written(self):
        return gpu_tensors_in([self.arguments.get(name) for name in self.signature.written])

    @property
    def read(self):
        """The GPU's tensors among the arguments that the operator leaves as they are."""
        written = self.signature.written
        unchanged = [value for name, value in self.arguments.items() if name not in written]
        return gpu_tensors_in(unchanged)

    def launch(self):
        """Run the real kernel, which checks the arguments and allocates the results."""
        return self._kernel.call_boxed(self._dispatch_keys, **self.arguments)

    def _restore_tensors(self):
        """Make a tensor again of the 2 in `x * 2`, which reaches Python as a number."""
        for name in self.signature.tensors:
            number = self.arguments.get(name)
            if type(number) not in _WIDEST:
                continue
            partner = gpu_tensors_in(list(self.arguments.values()))[0]
            tensor = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
            promoted = torch.result_type(partner, number)
            if torch.result_type(partner, tensor) != promoted:
                tensor = tensor.to(promoted)
            self.arguments[name] = tensor
