"""The experts' grouped matrix product."""

from functools import partial

import pytest
import torch
from helpers.native import needs_native

from loomtrain.kernels import grouped_mm, matmul
from loomtrain.utils import torch_private

COUNTS = [5, 0, 1, 17], [0, 30, 0, 0], [3, 4, 5, 0]
DTYPES = (torch.float32, torch.bfloat16)
PLACES = ("cpu", pytest.param("cuda", marks=pytest.mark.cuda))


def by_counts(x, weight, counts, own=False):
    """Multiply as the experts do on the device of `x`."""
    in_one_launch = x.is_cuda and grouped_mm.has_grouped_kernel(x.device)
    group_ends = grouped_mm.ends_for_one_launch if in_one_launch else grouped_mm.ends_on_host
    return grouped_mm.grouped_mm(x, weight, group_ends(counts, weight), own)


def row_by_row(x, weight, counts):
    weight_of_row = weight.double().repeat_interleave(counts, 0)
    return torch.einsum("roi,ri->ro", weight_of_row, x.double())


def assert_equals_row_by_row(product, counts, dtype, width=16, frozen=False, place="cpu"):
    """Compare the result and the gradients."""
    torch.manual_seed(0)
    rows = sum(counts)
    x = torch.randn(rows, width).to(place, dtype).requires_grad_()
    weight = torch.randn(len(counts), 24, width).to(place, dtype).requires_grad_(not frozen)
    d_out = torch.randn(rows, 24).to(place, dtype)
    trained = [x] if frozen else [x, weight]

    def results_of(function):
        out = function(x, weight, torch.tensor(counts, device=place)).to(dtype)
        return [out, *torch.autograd.grad(out, trained, d_out)]

    tolerances = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {}
    torch.testing.assert_close(results_of(product), results_of(row_by_row), **tolerances)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "frozen"), [(16, False), (7, False), (16, True)])
def test_each_row_meets_its_groups_weight(place, dtype, width, frozen):
    for counts in COUNTS:
        assert_equals_row_by_row(by_counts, counts, dtype, width=width, frozen=frozen, place=place)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_there_may_be_no_rows(place, dtype):
    assert_equals_row_by_row(by_counts, [0, 0], dtype, place=place)


@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, False), (torch.bfloat16, True)])
def test_one_graph_serves_any_rows_and_counts(dtype, frozen):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x, weight, counts):
        return by_counts(x, weight, counts)

    def with_dynamic_rows(x, weight, counts):
        torch_private.mark_length_dynamic(x, 64)
        return compiled(x, weight, counts)

    graphs_before = torch_private.graphs_traced()
    for counts in COUNTS:
        assert_equals_row_by_row(with_dynamic_rows, counts, dtype, frozen=frozen)
    assert torch_private.graphs_traced() == graphs_before + 1


@needs_native
@pytest.mark.parametrize("counts", COUNTS)
def test_our_matrix_product_serves_the_groups(monkeypatch, counts):
    monkeypatch.setattr(matmul, "_FEWEST_MULTIPLICATIONS", 0)
    assert_equals_row_by_row(partial(by_counts, own=True), counts, torch.float32)


def test_a_transposed_weights_gradient_lies_as_the_weight_does():
    x = torch.randn(sum(COUNTS[0]), 16)
    weight = torch.randn(4, 16, 24).mT.requires_grad_()
    counts = torch.tensor(COUNTS[0])
    [found] = torch.autograd.grad(by_counts(x, weight, counts).square().sum(), weight)
    [expected] = torch.autograd.grad(row_by_row(x, weight, counts).square().sum(), weight)
    assert found.stride() == weight.stride()
    assert torch.allclose(found, expected, atol=1e-3)
