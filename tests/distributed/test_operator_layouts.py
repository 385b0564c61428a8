"""A compiled graph reads an operator's result by the strides of its fake, and does not check."""

import pytest
from helpers.layouts import layout
from helpers.native import needs_native
from helpers.operator_layouts import agreement_with_fakes
from helpers.processes import on_ranks

from loomtrain.kernels import matmul


def use_our_products_at_any_size():
    matmul._SMALLEST_WEIGHT = 0


def agreement(run, stop):
    run.buckets.load_params(run.read_initial_weights)
    return agreement_with_fakes(run)


@needs_native
@pytest.mark.parametrize(
    ("model", "settings", "operators"),
    [
        (
            "mixtral_aligned",
            ("trainer.devices=2", *layout(tp=2)),
            "column_products column_gradients gathered scattered grouped_product "
            "grouped_weight_gradient stable_order",
        ),
        (
            "bert_masked",
            ("model.dropout=0.1",),
            "attend attend_backward dropout_mask product weight_gradient",
        ),
    ],
)
def test_the_results_of_operators_lie_as_their_fakes_say(zoo, model, settings, operators):
    agrees = on_ranks((zoo.config(model), *settings), agreement, use_our_products_at_any_size)
    assert agrees.keys() >= set(operators.split())
    assert all(agrees.values()), agrees
