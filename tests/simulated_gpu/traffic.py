"""Counting the bytes that kernels move outside products, attention and collectives.

One rule holds for torch's kernels and for generated ones. A kernel reads each input once, and
writes each output once; a tensor that it updates counts twice. Of a tensor that it only looks
into, as an embedding does into its table, no more elements count than the kernel can reach.
"""

import math
import threading
from collections import Counter
from contextlib import contextmanager

from simulated_gpu import compiled, operators
from simulated_gpu.library import counts
from simulated_gpu.memory import NotSimulatedError, gpu_tensors_in

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm", "_scaled_mm"}
# These do not read what they overwrite. Nor does any operator read its `out`.
_OVERWRITE = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "normal_", "uniform_"}
_GATHERS = {"index", "index_select", "gather", "nll_loss_forward"}
# For each operator, its argument with the elements that go to `self`.
_SCATTERS = {
    "_index_put_impl_": "values",
    "index_add_": "source",
    "index_copy_": "source",
    "scatter_": "index",
    "scatter_add_": "index",
}
_FUSED_OPTIMIZERS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


@contextmanager
def bytes_moved():
    """Give a Counter of the block's bytes, by the kernel's name."""
    meter = _Meter()
    before = counts()
    with operators.intercepted_by(meter.on_operator), compiled.intercepted_by(meter.on_compiled):
        yield meter.moved
    unseen = (counts() - before).compiled_launches - meter.compiled_launches
    if unseen > 0:
        raise NotSimulatedError(f"{unseen} compiled kernels were launched past the count of bytes.")


class _Meter:
    def __init__(self):
        self.moved = Counter()
        self.compiled_launches = 0
        self._threads_in_an_operator = set()

    def on_operator(self, call):
        thread = threading.get_ident()
        if thread in self._threads_in_an_operator:
            return call.launch()
        # What a product launches besides itself counts, such as a copy of a factor.
        if call.name in _PRODUCTS:
            return self._launch(call)

        self._threads_in_an_operator.add(thread)
        try:
            result = self._launch(call)
        finally:
            self._threads_in_an_operator.remove(thread)
        if "attention" not in call.name:
            self.moved[call.name] += _bytes_of_operator(call, result)
        return result

    def on_compiled(self, call):
        self.moved[call.name] += _bytes_of_compiled(call)
        return self._launch(call)

    def _launch(self, call):
        before = counts()
        result = call.launch()
        self.compiled_launches += (counts() - before).compiled_launches
        return result


def _bytes_of(tensor, reachable=math.inf):
    """A dimension that is broadcast holds each element once."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = math.prod(size if stride else min(size, 1) for size, stride in steps)
    return min(elements, reachable) * tensor.element_size()


def _total(tree, reachable=math.inf):
    return sum(_bytes_of(tensor, reachable) for tensor in gpu_tensors_in(tree))


def _bytes_of_operator(call, result):
    if call.name in _GATHERS:
        return _bytes_of_gather(call, result)
    if call.name == "nll_loss_backward":  # which takes only the shape of `self`
        return _total([call.arguments["target"], result])
    if not call.signature.written:
        return _total(call.read) + _total(result)

    reachable = math.inf
    if call.name in _SCATTERS:
        reachable = call.arguments[_SCATTERS[call.name]].numel()
    total = _total(call.read)
    for name in call.signature.written:
        total += _passes_over(call, name) * _total(call.arguments.get(name), reachable)
    return total


def _bytes_of_gather(call, result):
    if call.name == "nll_loss_forward":
        reachable = call.arguments["target"].numel()
    else:
        reachable = result.numel()
    return _total(call.read, reachable) + _total(result)


def _passes_over(call, written_name):
    if call.name in _FUSED_OPTIMIZERS and written_name == "grads":
        return 1 if call.arguments.get("grad_scale") is None else 2  # it stores what it has scaled
    if call.name in _OVERWRITE or written_name in call.signature.outs:
        return 1
    return 2


def _bytes_of_compiled(call):
    total = 0
    for name, tensor in call.tensors.items():
        total += _bytes_of(tensor, call.loads(name) * call.iterations)
        total += _bytes_of(tensor, call.stores(name) * call.iterations)
    return total
