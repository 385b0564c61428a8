"""Intercepting every operator that has a CUDA kernel, in torch's dispatcher.

That is below autograd, fake tensors and the compiler, and holds for all threads. So nothing above
can tell, and a composite operator takes the path that it takes on a GPU.
"""

import warnings
from contextlib import contextmanager
from functools import cached_property

import torch

from simulated_gpu import library, values
from simulated_gpu.call import Call
from simulated_gpu.memory import as_unwritten, gpu_tensors_in, note_accesses

# These launch no kernel. At most they copy bytes, which the library does for them.
_NEED_NO_VALUES = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# One kernel serves every device, and launches CUDA's without coming back to the dispatcher.
_WITHOUT_OWN_KERNEL = ["aten::copy_"]
_ALLOCATORS = ["aten::empty.memory_format", "aten::empty_strided"]

_for_good = []  # a registration ends when its object does


def intercept():
    """Give the operators values. Without values they stay as they are, and cost their real time."""
    if library.HAS_VALUES:
        _for_good.append(_register(_run_with_values, _launching_operators()))
        _for_good.append(_register(_allocate, _ALLOCATORS))


@contextmanager
def intercepted_by(handler):
    """Within the block, call `handler` with a `Call` in place of each CUDA kernel."""
    registration = _register(handler, _launching_operators())
    try:
        yield
    finally:
        registration._destroy()


def _allocate(call):
    return as_unwritten(call.launch())


def _run_with_values(call):
    if library.is_inside_operator():  # a kernel's helper; only the outer result is computed
        return call.launch()

    with torch._C.DisableTorchFunction(), torch.no_grad():
        if values.decides_shape(call):
            note_accesses(call.name, call.read, call.written)
            return values.compute_without_kernel(call)

        seed = values.seed_of(call)  # before the real kernel moves the generator on
        with library.inside_operator():
            result = call.launch()
        note_accesses(call.name, call.read, call.written + gpu_tensors_in(result))
        values.compute(call, seed, result)
        return result


class _Kernel:
    def __init__(self, qualified_name, handler):
        self._qualified_name = qualified_name
        self._handler = handler
        self._real = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
            qualified_name, torch.DispatchKey.CUDA
        )

    @cached_property
    def _operator(self):
        name, _, overload = self._qualified_name.removeprefix("aten::").partition(".")
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    def __call__(self, keys, /, *args, **kwargs):
        return self._handler(Call(self._operator, self._real, keys, args, kwargs))


def _register(handler, names):
    registration = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in names:
            kernel = _Kernel(name, handler)
            registration.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
    return registration


def _launching_operators():
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_WITHOUT_OWN_KERNEL}
    return sorted(filter(_launches_kernels, names))


def _launches_kernels(qualified_name):
    packet, _, overload = qualified_name.partition(".")
    namespace, _, name = packet.partition("::")
    if namespace != "aten" or name in _NEED_NO_VALUES:
        return False
    results = torch._C._get_schema(packet, overload).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    return not is_view
