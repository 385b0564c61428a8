"""Every family through the compiler, as users train it by default.

The graphs are traced whole, forward and backward, and then run by torch's own kernels. Generating
their C++ would take ten times as long, so that is left to the slow tests in e2e/test_compile.py.
"""

from unittest import mock

import pytest
import torch
from helpers.one_device import gradients_of, run_of
from helpers.oracle import assert_rounding
from helpers.zoo import BY_FAMILY

from loomtrain.compilation import compiler, direct
from loomtrain.utils import torch_private


@pytest.fixture
def without_generated_code(monkeypatch):
    watched_backend = torch_private.watched_backend
    monkeypatch.setattr(
        torch_private, "watched_backend", lambda _, report: watched_backend("aot_eager", report)
    )
    monkeypatch.setattr(compiler, "use_cache", lambda _: torch_private.configure_inductor())
    # A real run would go on uncompiled.
    monkeypatch.setattr(compiler.Compiler, "_give_up", lambda _, error: pytest.fail(str(error)))
    torch.compiler.reset()


@pytest.mark.usefixtures("without_generated_code")
@pytest.mark.parametrize("name", [name for name in BY_FAMILY if name.endswith(("+lm", "+masked"))])
def test_a_compiled_family_has_the_gradients_of_the_uncompiled_one(zoo, name):
    _, expected = gradients_of(run_of(zoo.config(name)))

    run = run_of(zoo.config(name), "compile.enabled=true")
    traced_before = torch_private.graphs_traced()
    _, gradients = gradients_of(run)
    assert torch_private.graphs_traced() > traced_before
    assert_rounding(gradients, expected)

    if not torch_private.compiler_is_known():
        return
    # Now that torch.compile has seen every block, their graphs are called directly.
    with mock.patch.object(direct._Graphs, "forward", wraps=direct._Graphs.forward) as forward:
        _, gradients = gradients_of(run)
    outputs_of_direct_graphs = {call.args[1].output_count for call in forward.call_args_list}
    assert 3 in outputs_of_direct_graphs  # the query, the key and the value
    assert len(outputs_of_direct_graphs) > 1  # the second half
    assert_rounding(gradients, expected)
