"""Which validation is the best, and when patience runs out."""

from math import inf, nan

import pytest

from loomtrain import load_config
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.worst_examples import ScoredExample
from loomtrain.run.best import BestStep, Monitor
from loomtrain.tasks.prepared import PreparedData

LOSS = Monitor("val_loss", "min")
ACCURACY = Monitor("val_accuracy", "max")
KEEP = "exp_manager.checkpoint_callback_params"


def after(losses, patience=None):
    """Return a BestStep that has seen these losses at steps 1, 2 and so on."""
    best = BestStep(LOSS, patience, measure="measure")
    for step, loss in enumerate(losses, start=1):
        worst = [ScoredExample(loss, row=step, place=0, prediction="glad")]
        best.consider({"global_step": step, "val_loss": loss}, ValidationDetails([loss], worst))
    return best


@pytest.mark.parametrize(
    ("losses", "step", "validations_since"),
    [
        ([], None, 0),
        ([3.0, 2.0, 1.0], 3, 0),
        ([3.0, 1.0, 2.0, 2.5], 2, 2),
        ([2.0, 2.0], 1, 1),  # of equals, the first stays
        ([1.0, 2.0, 0.5], 3, 0),
        ([nan, 5.0], 2, 0),
        ([5.0, nan, inf, -inf], 1, 3),
        ([nan, nan], None, 2),
    ],
)
def test_the_lowest_finite_loss_is_the_best(losses, step, validations_since):
    best = after(losses)
    assert (best.step, best.validations_since) == (step, validations_since)


@pytest.mark.parametrize(
    ("scores", "is_best"),
    [
        ({"val_accuracy": 0.6, "val_loss": 9.0}, True),
        ({"val_accuracy": 0.5, "val_loss": 0.1}, False),
        ({"val_accuracy": 0.4, "val_loss": 0.1}, False),
        ({"val_accuracy": 0.9, "val_loss": nan}, False),  # the model has diverged
        ({"val_samples": 1}, False),  # there was nothing to predict
    ],
)
def test_a_higher_accuracy_wins_only_with_a_finite_loss(scores, is_best):
    best = BestStep(ACCURACY, None, measure="measure")
    best.consider({"global_step": 1, "val_accuracy": 0.5, "val_loss": 1.0}, ValidationDetails())
    assert best.consider({"global_step": 2, **scores}, ValidationDetails()) is is_best


@pytest.mark.parametrize(
    ("losses", "patience", "runs_out"),
    [
        ([1.0, 2.0, 3.0], None, False),
        ([1.0, 2.0], 2, False),
        ([1.0, 2.0, 3.0], 2, True),
        ([1.0, 2.0, 0.5, 3.0], 2, False),
    ],
)
def test_patience_counts_the_validations_since_the_best(losses, patience, runs_out):
    assert after(losses, patience).out_of_patience is runs_out


def test_a_restored_state_goes_on_as_if_unbroken():
    unbroken = after([2.0, 1.0, 3.0])
    resumed = after([])
    assert resumed.restore(unbroken.state(), has_validated=True) is None
    assert resumed == unbroken


@pytest.mark.parametrize(
    ("state", "has_validated", "code"),
    [
        (None, False, None),
        (None, True, "best-step-not-stored"),
        (after([]).state() | {"measure": "other"}, False, None),
        (after([1.0]).state() | {"measure": "other"}, True, "best-step-other-measure"),
    ],
)
def test_a_best_step_that_cannot_be_used_is_dropped_with_a_notice(state, has_validated, code):
    best = after([])
    notice = best.restore(state, has_validated)
    assert best.step is None
    assert (notice.code if notice else None) == code


@pytest.mark.parametrize(
    ("overrides", "monitor"),
    [
        ([], LOSS),
        ([f"{KEEP}.monitor=val_accuracy"], ACCURACY),
        ([f"{KEEP}.monitor=val_loss", f"{KEEP}.mode=max"], Monitor("val_loss", "max")),
    ],
)
def test_the_monitor_follows_the_config(zoo, overrides, monitor):
    assert Monitor.of(load_config(zoo.config("bert_classes"), overrides)) == monitor


def test_the_measure_depends_on_the_validation_data_alone():
    config = load_config()

    def measure(train, validation):
        data = PreparedData(lengths=None, digests={"train": train, "validation": validation})
        return BestStep.for_run(config, data.validation_digests, 1).measure

    assert measure("a", "b") == measure("other", "b")
    assert measure("a", "b") != measure("a", "other")
