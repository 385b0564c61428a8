"""Computing an operator on the CPU, into the memory that its real kernel has left unset."""

from contextlib import contextmanager

import torch

from simulated_gpu import attention, formulas
from simulated_gpu.memory import NotSimulatedError, is_on_gpu, leaves_of, on_host

# The real kernels of these would read a size, or a verdict, that nothing has computed.
_SHAPED_BY_VALUES = {
    "_unique2",
    "bincount",
    "equal",
    "isin",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_TAKE_MASKS = {"index", "_index_put_impl_"}


def decides_shape(call):
    """Return whether the host must read values to run the operator."""
    if call.name in _TAKE_MASKS:
        indices = [index for index in call.arguments["indices"] if index is not None]
        return any(index.dtype == torch.bool for index in indices)
    if call.name == "repeat_interleave":
        return call.arguments.get("output_size") is None
    return call.name in _SHAPED_BY_VALUES


def compute_without_kernel(call):
    """Compute the operator on the CPU alone, and count the wait that a GPU would have needed."""
    torch.cuda.current_stream().synchronize()
    arguments = _mapped(lambda value: on_host(value) if is_on_gpu(value) else value, call.arguments)
    result = call.operator(**arguments)
    if call.written:
        [written] = call.written
        if written.shape != result.shape:  # an `out` argument
            on_host(written.resize_(result.shape)).copy_(result)
        return written

    def to_gpu(value):
        if not isinstance(value, torch.Tensor):
            return value
        placed = torch.empty_like(value, device=call.read[0].device)
        on_host(placed).copy_(value)
        return placed

    return _mapped(to_gpu, result)


def seed_of(call):
    """Return a seed that follows from the state of the GPU's generator, if the operator draws."""
    if not call.signature.draws:
        return None
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = call.arguments.get("generator") or default
    return hash((generator.initial_seed(), generator.get_offset())) % 2**31


def compute(call, seed, result):
    """Fill in the real kernel's result, and the arguments that it changes."""
    arguments = _mapped(_for_cpu, call.arguments)
    with _drawing_from(seed):
        if call.name in attention.FORWARD:
            computed = attention.forward(call.name, arguments, result)
        elif call.name in attention.BACKWARD:
            computed = attention.backward(call.name, arguments, result)
        else:
            computed = _on_cpu(call, arguments)

    for name in call.signature.written:
        _fill(call, call.arguments.get(name), arguments.get(name))
    if not call.signature.written:
        _fill(call, result, computed)


def _mapped(function, value):
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_mapped(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_mapped(function, item) for item in value)
    return function(value)


def _for_cpu(value):
    """Like a GPU's kernels, the CPU computes in fp32, and the result is rounded once."""
    if is_on_gpu(value):
        is_narrow = value.dtype in (torch.bfloat16, torch.float16)
        return on_host(value).float() if is_narrow else on_host(value)
    if type(value) is torch.device:
        return torch.device("cpu")
    if type(value) is torch.Generator:
        return None
    return value


@contextmanager
def _drawing_from(seed):
    if seed is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _on_cpu(call, arguments):
    formula = formulas.formula_for(call)
    if formula:
        return formula(arguments)
    try:
        return call.operator(**arguments)
    except NotImplementedError as error:
        raise NotSimulatedError(
            f"The simulated GPU cannot compute {call.operator}, since the CPU has no kernel for "
            "it. Add a formula to tests/simulated_gpu/formulas.py."
        ) from error
    except (RuntimeError, IndexError) as error:
        error.add_note(f"The simulated GPU met this as it computed {call.operator} on the CPU.")
        raise


def _fill(call, real, computed):
    """Copy values into the real tensors. A formula gives None for what has no meaning."""
    for tensor, values in zip(leaves_of(real), leaves_of(computed), strict=True):
        if not isinstance(tensor, torch.Tensor) or values is None or tensor.numel() == 0:
            continue
        if tensor.shape != values.shape:
            raise NotSimulatedError(
                f"{call.operator} gives the shape {tuple(tensor.shape)} on the simulated GPU, and "
                f"{tuple(values.shape)} on the CPU."
            )
        if values.data_ptr() != tensor.data_ptr():
            on_host(tensor).copy_(values)
