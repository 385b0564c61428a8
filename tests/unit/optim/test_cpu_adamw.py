"""Our AdamW kernel."""

import pytest
import torch
from helpers.native import instructions  # noqa: F401
from helpers.optimizers import stand_in_bucket, update

from loomtrain.config.schema import Optim
from loomtrain.optim.optimizers import create_optimizer
from loomtrain.optim.sharded import Skip

OPTIM = Optim("adamw", betas=(0.8, 0.9), eps=1e-6, weight_decay=0.3)

pytestmark = pytest.mark.usefixtures("instructions")


@pytest.mark.parametrize("size", [5, 256, 5003])
def test_it_is_torchs_adamw_on_the_scaled_gradient(size):
    torch.manual_seed(0)
    bucket = stand_in_bucket(torch.randn(size), torch.zeros(size, dtype=torch.bfloat16))
    optimizer = create_optimizer(OPTIM, [bucket], native=True)
    exact = bucket.master.double()
    reference = torch.optim.AdamW([exact], 0.1, OPTIM.betas, OPTIM.eps, OPTIM.weight_decay)
    for lr, scale in ((0.09, 1.0), (0.08, 0.25), (0.07, 3.0)):
        gradient = torch.randn(size) * 10 ** (-8 * torch.rand(size))  # down to below eps
        update(optimizer, bucket, gradient, lr, scale)
        exact.grad = gradient.double() * scale
        reference.param_groups[0]["lr"] = lr
        reference.step()
        torch.testing.assert_close(bucket.master, exact.float(), atol=1e-6, rtol=1e-6)
        assert torch.equal(bucket.rounded, bucket.master.bfloat16())
        assert optimizer.updated_squared_norm(bucket) == pytest.approx(exact.square().sum().item())
    state = optimizer.state[bucket.master]
    torch.testing.assert_close(
        state, reference.state[exact], atol=1e-7, rtol=1e-5, check_dtype=False
    )


@pytest.mark.parametrize("size", [5, 256, 5003])
def test_it_writes_nothing_beyond_the_weights(size):
    weights = torch.ones(size + 1)
    rounded = torch.zeros(size + 1, dtype=torch.bfloat16)
    bucket = stand_in_bucket(weights[:size], rounded[:size])
    update(create_optimizer(OPTIM, [bucket], native=True), bucket, torch.ones(size), lr=0.1)
    assert (weights[size], rounded[size]) == (1, 0)


def test_a_weight_that_is_any_nan_is_rounded_to_a_nan():
    weights = torch.tensor([0x7FFFFFFF, -1, 0x7FFF8000, 0x7FC00000], dtype=torch.int32)
    bucket = stand_in_bucket(weights.view(torch.float32), torch.zeros(4, dtype=torch.bfloat16))
    update(create_optimizer(OPTIM, [bucket], native=True), bucket, torch.ones(4), lr=0.1)
    assert bucket.rounded.isnan().all()


def test_a_skipped_step_changes_nothing():
    bucket = stand_in_bucket(torch.ones(5))
    optimizer = create_optimizer(OPTIM, [bucket], native=True)
    update(optimizer, bucket, torch.ones(5), lr=0.1)
    before = bucket.master.clone()
    update(optimizer, bucket, torch.tensor(torch.nan), lr=0.1, skips=True)
    assert torch.equal(bucket.master, before)
    assert optimizer.state[bucket.master]["step"] == 1
    assert optimizer.updated_squared_norm(bucket) is None


def test_gradients_that_a_hook_scales_are_not_scaled_again():
    bucket = stand_in_bucket(torch.ones(5))
    optimizer = create_optimizer(OPTIM, [bucket], native=True)
    bucket.gradients.fill_(8)
    no_skip = Skip.known(False, torch.device("cpu"))
    optimizer.step(0.1, torch.tensor(0.25), no_skip, optimizer.scale_gradients)
    assert bucket.gradients.tolist() == [2] * 5
    assert optimizer.state[bucket.master]["exp_avg"].tolist() == pytest.approx([0.2 * 2] * 5)
