"""`train` holds its settings against the run's length. tests/unit/run/test_fit.py has the rules."""

import pytest
from helpers.processes import command, metrics

SCHED = "model.optim.sched"
KEEP = "exp_manager.checkpoint_callback_params"
RUN = "exp_manager.explicit_log_dir=run"


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (f"{SCHED}.warmup_steps=500", "outlasts this run's 5 steps"),
        (f"{SCHED}.name=CosineAnnealing {SCHED}.constant_steps=40", "constant_steps=40"),
        (f"{KEEP}.monitor=val_loss {KEEP}.mode=max", "the worst val_loss"),
    ],
)
def test_a_setting_that_cannot_do_what_it_says_trains_nothing(zoo, words, problem):
    assert problem in command("train", zoo.config("llama"), RUN, *words.split(), status=2)
    assert metrics("run") == []


def test_the_best_step_is_chosen_among_the_epochs(zoo):
    length = "trainer.max_steps=null", "trainer.max_epochs=6"
    command("train", zoo.config("llama"), RUN, *length, "exp_manager.export_model=best")
    steps = [record["global_step"] for record in metrics("run", "val_loss")]
    assert steps == [3, 6, 9, 12, 15, 18]  # 29 rows in batches of 12
