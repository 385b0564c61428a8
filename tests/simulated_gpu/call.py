"""One call of an operator that has reached its CUDA kernel."""

import torch

from simulated_gpu.memory import gpu_tensors_in

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Call:
    def __init__(self, operator, kernel, dispatch_keys, args, kwargs):
        self.operator = operator
        self.name = operator._schema.name.removeprefix("aten::")
        self._kernel = kernel
        self._dispatch_keys = dispatch_keys
        self._parameters = operator._schema.arguments

        # By name. Those at the end that have their default values are missing.
        names = [parameter.name for parameter in self._parameters]
        self.arguments = dict(zip(names, args, strict=False)) | kwargs
        self._restore_tensors()

    @property
    def written_names(self):
        """The names of the arguments that the operator changes."""
        return [parameter.name for parameter in self._parameters if parameter.is_write]

    @property
    def written(self):
        return gpu_tensors_in([self.arguments.get(name) for name in self.written_names])

    @property
    def read(self):
        """The GPU's tensors among the arguments that the operator leaves as they are."""
        names = self.arguments.keys() - self.written_names
        return gpu_tensors_in([self.arguments[name] for name in names])

    def is_out(self, name):
        """Return whether that argument only receives a result."""
        return any(parameter.is_out for parameter in self._parameters if parameter.name == name)

    def launch(self):
        """Run the real kernel, which checks the arguments and allocates the results."""
        return self._kernel.call_boxed(self._dispatch_keys, **self.arguments)

    def _restore_tensors(self):
        """Make a tensor again of the 2 in `x * 2`, which reaches Python as a number."""
        for parameter in self._parameters:
            number = self.arguments.get(parameter.name)
            if type(number) not in _WIDEST or str(parameter.type) != "Tensor":
                continue
            partner = gpu_tensors_in(self.arguments)[0]
            tensor = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
            promoted = torch.result_type(partner, number)
            if torch.result_type(partner, tensor) != promoted:
                tensor = tensor.to(promoted)
            self.arguments[parameter.name] = tensor
