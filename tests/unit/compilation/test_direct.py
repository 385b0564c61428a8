"""A compiled function's graphs, called without torch's wrappers. The oracle is eager torch."""

import weakref
from unittest import mock

import pytest
import torch
from helpers.processes import Process
from torch.utils.checkpoint import checkpoint

from loomtrain.compilation.direct import direct_form
from loomtrain.kernels.gradient_fusion import GradientSum, offer_sums, place_of
from loomtrain.kernels.matmul import gpu_linear
from loomtrain.kernels.operators import FUNCTIONS
from loomtrain.utils import torch_private
from loomtrain.utils.torch_private import CompiledPasses

pytestmark = pytest.mark.skipif(
    not torch_private.compiler_is_known(), reason="needs torch 2.13 or 2.14"
)


def gated(x, gate, up):
    """Its graphs save a length, and several tensors of one shape, which could be mixed up."""
    gates = (x @ gate).sigmoid()
    ups = (x @ up).tanh()
    return (gates * ups).view(-1, 2, 2), gates / len(x)


def doubled_in_place(x, gate, up):
    x.detach().mul_(2)
    return (x @ gate @ up,)


def with_a_view_of_an_input(x, gate, up):
    return x @ gate @ up, x[1:]


def with_a_result_that_has_no_gradient(x, gate, up):
    return x @ gate, (x @ up).argmax(1)


def with_a_saved_view_of_a_result(x, gate, up):
    first = x @ gate
    return first, first @ up


def transposed(x, gate, up):
    return ((x @ gate @ up).exp().T,)


def inputs_of(length):
    generator = torch.Generator().manual_seed(length)
    shapes = (length, 4), (4, 4), (4, 4)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


class Compiled:
    """A function that is compiled for any length, and from then on called in its direct form."""

    def __init__(self, function, backend="aot_eager"):
        torch.compiler.reset()
        torch_private.configure_inductor()
        self._inputs = inputs_of(9)
        torch_private.mark_length_dynamic(self._inputs[0], 8)

        def watching(traced, example_inputs):
            graph = torch._dynamo.lookup_backend(backend)(traced, example_inputs)
            return lambda *arguments: self._watch(graph, arguments)

        torch.compile(function, backend=watching, fullgraph=True, dynamic=False)(*self._inputs)

    def _watch(self, graph, arguments):
        outputs = graph(*arguments)
        self._arguments = arguments
        self._direct = direct_form(graph, arguments, outputs)
        self.is_direct = self._direct is not graph
        return outputs

    def __call__(self, *inputs):
        given = dict(zip(map(id, self._inputs), inputs, strict=True))
        length = len(inputs[0])
        return tuple(self._direct(*(given.get(id(old), length) for old in self._arguments)))


def results_and_gradients(function, length):
    inputs = inputs_of(length)
    first, second = function(*inputs)
    # Neither result's gradient is contiguous.
    (first.sum() + (second.T * inputs[1][:, :1].detach()).square().sum()).backward()
    return [first, second, *(tensor.grad for tensor in inputs)]


def assert_like_eager(function):
    for length in (4, 7):
        expected = results_and_gradients(gated, length)
        torch.testing.assert_close(results_and_gradients(function, length), expected)


def check_a_gradient_that_goes_into_its_sum():
    """Inductor's code must pass on the None that the operator gives in place of a tensor."""
    torch_private.call_without_dispatcher(FUNCTIONS)
    x, gate, up = inputs_of(5)
    [expected] = torch.autograd.grad((x @ gate.T).tanh().sum(), gate)
    total = torch.zeros(4, 4)
    compiled = Compiled(lambda x, gate, up: (gpu_linear(x, gate).tanh(),), "inductor")
    offer_sums({place_of(gate): lambda: GradientSum(total, is_started=True)})
    with torch.profiler.profile() as profile:
        compiled(x, gate, up)[0].sum().backward()
    dispatched = {event.name for event in profile.events()}
    assert "aten::addmm_" in dispatched
    assert "loomtrain::weight_gradient" not in dispatched
    torch.testing.assert_close(total, expected)
    assert gate.grad is None


def in_a_new_process(check, cache_folder):
    return Process(check, env={"TORCHINDUCTOR_CACHE_DIR": str(cache_folder)}).wait()


def check_inductors_graphs():
    compiled = Compiled(gated, "inductor")
    assert_like_eager(compiled)
    return compiled.is_direct, torch_private.graph_counts()


def test_results_and_gradients_are_those_of_eager_torch_whether_or_not_the_graphs_are_cached(
    tmp_path,
):
    for compiled_and_cached in ((2, 0), (0, 2)):
        result = in_a_new_process(check_inductors_graphs, tmp_path)
        assert result.value == (True, compiled_and_cached), result.output


def test_a_gradient_that_went_into_its_sum_reaches_no_parameter(tmp_path):
    result = in_a_new_process(check_a_gradient_that_goes_into_its_sum, tmp_path)
    assert result.status == 0, result.output


def test_a_direct_call_can_be_recomputed():
    compiled = Compiled(gated)
    assert compiled.is_direct
    assert_like_eager(lambda *inputs: checkpoint(compiled, *inputs, use_reentrant=False))


def test_a_result_that_is_not_used_adds_nothing_to_the_gradients():
    gradients = []
    for function in (Compiled(gated), gated):
        inputs = inputs_of(5)
        first, _ = function(*inputs)
        gradients.append(torch.autograd.grad(first.sum(), inputs))
    torch.testing.assert_close(*gradients)


def test_what_the_forward_pass_saves_is_freed_even_without_a_backward_pass():
    x, gate, up = inputs_of(5)
    activations = 2 * x
    saved = weakref.ref(activations.untyped_storage())
    results = Compiled(gated)(activations, gate, up)
    del activations
    assert saved() is not None
    del results
    assert saved() is None


def check_that_a_result_is_freed():
    compiled = Compiled(with_a_saved_view_of_a_result, "inductor")
    assert compiled.is_direct
    results = compiled(*inputs_of(5))
    result = weakref.ref(results[0].untyped_storage())
    del results
    assert result() is None


def test_a_result_whose_view_is_saved_is_freed_without_a_backward_pass(tmp_path):
    result = in_a_new_process(check_that_a_result_is_freed, tmp_path)
    assert result.status == 0, result.output


def test_the_backward_graph_holds_the_only_references_to_its_tensors():
    """So it can free each as it goes."""
    left_alive = []

    def backward_graph(arguments):
        tensors = [weakref.ref(tensor.untyped_storage()) for tensor in arguments]
        arguments.clear()
        left_alive.extend(tensor() is not None for tensor in tensors)
        return [None]

    passes = CompiledPasses(lambda given: [2 * given[0], 3 * given[0]], backward_graph, 1, 0)
    with mock.patch.object(torch_private, "compiled_passes", return_value=passes):
        function = direct_form(None, (), ())
    [result] = function(torch.ones(3, requires_grad=True))
    result.sin().sum().backward()
    assert left_alive == [False, False]


def test_a_second_backward_pass_is_refused():
    first, _ = Compiled(gated)(*inputs_of(5))
    first.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        first.sum().backward()


@pytest.mark.parametrize(
    "function",
    [doubled_in_place, with_a_view_of_an_input, with_a_result_that_has_no_gradient, transposed],
)
def test_a_function_that_needs_torchs_wrappers_keeps_them(function):
    assert not Compiled(function).is_direct


def test_a_function_without_gradients_is_called_as_it_is():
    with torch.no_grad():
        assert not Compiled(gated).is_direct


def test_the_graphs_of_a_torch_that_was_not_tested_are_left_to_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.15.0+cu132"))
    assert not Compiled(gated).is_direct
