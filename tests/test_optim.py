import math

import oracle
import pytest
import torch
from processes import command
from single import run_of
from zoo import load

from loomtrain.config.schema import Optim, Sched
from loomtrain.optim.optimizers import LegacyAdamW
from loomtrain.optim.schedules import learning_rate
from loomtrain.step import Outcome


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"name": "constant", "warmup_steps": 0}, {0: 1, 9: 1}),
        ({"name": "LinearAnnealingWithWarmUp"}, {0: 0, 1: 0.5, 2: 1, 6: 0.5, 9: 0.125}),
        ({"name": "CosineAnnealing"}, {0: 1 / 3, 2: 1, 4: 0.2 + 0.4 * (1 + math.sqrt(0.5)), 6: 0.6}),
        ({"name": "CosineAnnealing", "constant_steps": 4}, {0: 0, 1: 0.5, 4: 0.6, 6: 0.2, 9: 0.2}),
        ({"name": "CosineAnnealing", "constant_steps": 50}, {2: 1, 3: 0.2}),
        ({"name": "WarmupHoldPolicy", "warmup_steps": 0, "warmup_ratio": 0.39}, {0: 0.25, 3: 1, 9: 1}),
        ({"name": "WarmupAnnealing"}, {1: 2 / 3, 6: 0.6}),
        ({"name": "SquareAnnealing"}, {6: 0.25, 9: 0.2}),
        ({"name": "NoamAnnealing", "warmup_steps": 4, "min_lr": 0}, {0: 1 / 32, 4: 1 / 8, 9: 1 / 12}),
    ],
)
def test_schedules_against_values_worked_by_hand(settings, rates):
    optim = Optim(lr=1.0, sched=Sched(**{"warmup_steps": 2, "min_lr": 0.2} | settings))
    assert {done: learning_rate(optim, done, total=10, width=16) for done in rates} == pytest.approx(rates)


def test_the_legacy_adamw_adds_eps_before_correcting_and_decays_afterwards():
    weight = torch.ones(1)
    weight.grad = torch.full((1,), 2.0)
    LegacyAdamW([weight], lr=0.1, betas=(0.5, 0.75), eps=1.0, weight_decay=0.5).step()
    assert weight.item() == pytest.approx((1 - 0.1 * (0.5 / 0.5) * 1 / (1 + 1)) * 0.95)  # m = 1, v = 1


def test_small_updates_add_up_in_the_master_weights(zoo):
    settings = "precision=mixed_precision", "model.optim.name=sgd", "model.optim.lr=1e-4", "model.optim.weight_decay=0"
    run = run_of(zoo.config("llama"), *settings)
    run.stepper.buckets.fill(lambda piece: piece.tensor.fill_(1))
    for bucket in run.stepper.buckets.all:
        bucket.gradients.fill_(1)
    for _ in range(100):
        run.stepper.update(Outcome(torch.tensor([0.0, 1, 0, 0])))
    assert run.stepper.buckets.all[0].master[0].item() == pytest.approx(0.99, abs=1e-5)
    assert {(each.dtype, each.max().item()) for each in run.stepper.model.parameters()} == {
        (torch.bfloat16, 0.98828125)
    }


@pytest.mark.parametrize("name", ["Adam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "Rprop"])
def test_torchs_other_optimizers_train_and_resume_under_zero_1(zoo, name):
    eps = {} if name == "Rprop" else {"eps": 1e-5}
    settings = "train", zoo.config("llama"), f"model.optim.name={name.lower()}", "exp_manager.explicit_log_dir=run"
    command(*settings, "parallel=dp2", "model.optim.weight_decay=0", "trainer.max_steps=1")
    command(*settings, "model.optim.weight_decay=0", "trainer.max_steps=2")
    model, rows = load("llama", zoo.folder("llama")), zoo.rows("llama")
    oracle.train(
        model, [rows[:12], rows[12:24]], lambda groups: getattr(torch.optim, name)(groups, lr=1e-3, **eps), 1.0
    )
    oracle.assert_rounding(load("llama", "run/model").state_dict(), model.state_dict())
