"""Intercepting the Triton kernels that Inductor generates.

Triton really compiles and launches each. Its values then come from running the same source on the
CPU, so they test Inductor's code and its reuse of buffers, and need nothing but a cached kernel.
"""

import ast
import math
import re
from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import _type_of

from simulated_gpu import library, triton_language
from simulated_gpu.memory import NotSimulatedError, as_unwritten, is_on_gpu, note_accesses

# In these, a program's work depends on nothing but its block of indices.
_PLAIN_GRIDS = {"Grid1D", "Grid2D", "Grid2DWithYZOverflow", "Grid3D"}
_ALIGNMENT = 16  # what a kernel may assume that an address or a size is a multiple of

_source_of_kernel = WeakKeyDictionary()


class CompiledCall:
    """One launch of a generated kernel."""

    def __init__(self, kernel, run, args, kwargs):
        self.name = kernel.inductor_meta["kernel_name"]
        self.source = _source_of_kernel[kernel]
        self.grid = kernel.inductor_meta["grid_type"]
        self.types = kernel.triton_meta["signature"]
        self.arguments = dict(zip(self.types, args, strict=False))
        names = list(self.types)
        [assumptions] = kernel.triton_meta["configs"]
        self.aligned = [names[index] for (index,) in assumptions]
        self.launch = lambda: run(kernel, *args, **kwargs)

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if is_on_gpu(value)}

    @property
    def extents(self):
        """The size of each dimension that the kernel runs over, by the name of its block size."""
        extents = {}
        for name, value in self.arguments.items():
            if name.endswith("numel"):
                extents[f"{name.removesuffix('numel').upper()}BLOCK"] = value
        return extents

    @property
    def iterations(self):
        return math.prod(self.extents.values())

    def loads(self, name):
        """Count the places in the source that read that argument."""
        return len(re.findall(rf"tl\.(?:load|atomic_\w+)\({name}\b", self.source))

    def stores(self, name):
        return len(re.findall(rf"tl\.(?:store|atomic_\w+)\({name}\b", self.source))


def intercept():
    compile_kernel = AsyncCompile.triton

    def compile_and_keep_source(self, kernel_name, source_code, *args, **kwargs):
        kernel = compile_kernel(self, kernel_name, source_code, *args, **kwargs)
        if isinstance(kernel, CodeCacheFuture):
            kernel = kernel.result()
        _source_of_kernel[kernel] = source_code
        return kernel

    AsyncCompile.triton = compile_and_keep_source
    if library.HAS_VALUES:
        _handle_launches_by(_run_with_values)
        # Generated code allocates by this function, which passes the dispatcher by.
        guards = torch._C._dynamo.guards
        allocate = guards._empty_strided_cuda
        guards._empty_strided_cuda = lambda *layout: as_unwritten(allocate(*layout))


@contextmanager
def intercepted_by(handler):
    """Within the block, call `handler` with a `CompiledCall` in place of each launch."""
    run = CachingAutotuner.run
    _handle_launches_by(handler)
    try:
        yield
    finally:
        CachingAutotuner.run = run


def _handle_launches_by(handler):
    run = CachingAutotuner.run

    def handled(kernel, *args, **kwargs):
        return handler(CompiledCall(kernel, run, args, kwargs))

    CachingAutotuner.run = handled


def _check_arguments(call):
    """Refuse what the kernel was not compiled for. Its source would run all the same."""
    for name, tensor in call.tensors.items():
        given = _type_of(tensor.dtype)
        if given != call.types[name]:
            raise RuntimeError(f"{call.name} got {given} in place of {call.types[name]}")
    for name in call.aligned:
        value = call.arguments[name]
        number = value.data_ptr() if is_on_gpu(value) else value
        if number % _ALIGNMENT:
            raise RuntimeError(f"CUDA error: {name} of {call.name} is misaligned")


def _run_with_values(call):
    _check_arguments(call)
    with library.inside_operator():
        result = call.launch()

    read = [tensor for name, tensor in call.tensors.items() if call.loads(name)]
    written = [tensor for name, tensor in call.tensors.items() if call.stores(name)]
    note_accesses(call.name, read, written)
    with torch._C.DisableTorchFunction(), torch.no_grad():
        _interpret(call)
    return result


def _interpret(call):
    """Run the kernel as a single program, whose block is the whole of every dimension."""
    if call.grid not in _PLAIN_GRIDS:
        raise NotSimulatedError(f"The simulated GPU cannot run {call.name}, with its {call.grid}.")
    if call.iterations == 0:
        return
    function = _functions_in(call.source)[call.name]
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    if "XBLOCK" not in parameters:
        raise NotSimulatedError(f"The simulated GPU cannot run {call.name}, whose block is fixed.")

    arguments = {name: triton_language.argument(value) for name, value in call.arguments.items()}
    block_sizes = {name: size for name, size in call.extents.items() if name in parameters}
    function(**arguments, **block_sizes)


class _TruncatingDivision(ast.NodeTransformer):
    """Triton's `//` and `%` round toward zero, as in C. Python's and torch's round down."""

    def visit_BinOp(self, node):
        self.generic_visit(node)
        if type(node.op).__name__ not in triton_language.OPERATORS:
            return node
        function = ast.Name(type(node.op).__name__, ast.Load())
        return ast.Call(function, [node.left, node.right], [])


@cache
def _functions_in(source):
    """Define the source's functions as plain Python, which sees our language for Triton's."""
    module = ast.parse(source)
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    for function in module.body:
        function.decorator_list = []
        for parameter in function.args.args:
            parameter.annotation = None
    module = ast.fix_missing_locations(_TruncatingDivision().visit(module))
    namespace = triton_language.MODULES | triton_language.OPERATORS
    exec(compile(module, "<generated kernel>", "exec"), namespace)
    return namespace
