"""The sum of one parameter's gradients. It starts here with the values of an earlier step."""

from functools import partial

import pytest
import torch

from loomtrain.kernels.gradient_fusion import offer_sums, place_of, withdraw_sums
from loomtrain.kernels.matmul import gpu_linear
from loomtrain.parallel.gradient_accumulator import GradientAccumulator


@pytest.fixture
def accumulator():
    accumulator = GradientAccumulator(torch.full((3, 1), 100.0), on_arrival=lambda: None)
    accumulator.start_step()
    return accumulator


@pytest.fixture
def parameter(accumulator):
    parameter = torch.nn.Parameter(torch.zeros(3, 1, dtype=torch.bfloat16))
    parameter.register_post_accumulate_grad_hook(accumulator.add)
    return parameter


def sum_of(accumulator):
    accumulator.finish_step()
    return accumulator.total.flatten().tolist()


def test_gradients_in_bf16_are_summed_in_fp32(accumulator, parameter):
    for gradient in (256, 1):  # bf16 has no 257
        (parameter * gradient).sum().backward()
    assert sum_of(accumulator) == [257, 257, 257]


def test_a_step_without_gradients_leaves_zeros(accumulator):
    assert sum_of(accumulator) == [0, 0, 0]


def test_the_gradients_of_single_rows_add_to_dense_ones(accumulator, parameter):
    accumulator.add_rows(torch.tensor([2, 2]), torch.tensor([[3.0], [4.0]]))
    parameter.sum().backward()
    assert sum_of(accumulator) == [1, 1, 8]


def test_autograds_gradient_adds_to_one_that_a_kernel_has_written(accumulator, parameter):
    lent = accumulator.lend(parameter)
    assert not lent.is_started
    lent.tensor.fill_(5)
    parameter.sum().backward()
    assert sum_of(accumulator) == [6, 6, 6]


def test_a_gradient_that_a_kernel_adds_itself_is_announced_too(accumulator, parameter):
    """Otherwise its bucket's reduction would not start until the backward pass is over."""
    arrivals = []
    accumulator.on_arrival = lambda: arrivals.append(accumulator.total.flatten().tolist())
    offer_sums({place_of(parameter): partial(accumulator.lend, parameter)})
    try:
        gpu_linear(torch.tensor([[2.0], [5.0]], dtype=torch.bfloat16), parameter).sum().backward()
    finally:
        withdraw_sums()
    assert arrivals == [[7, 7, 7]]


def test_the_sum_of_a_parameter_with_a_hook_is_not_lent(accumulator, parameter):
    parameter.register_hook(lambda gradient: gradient)
    assert accumulator.lend(parameter) is None
