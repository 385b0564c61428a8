"""The report's curves, from records of a run."""

import pytest

from loomtrain.run.curves import run_curves


def training_curve(title, key, values):
    records = [{"global_step": step, key: value} for step, value in enumerate(values, 1)]
    return run_curves(records)[title]["training"]


def test_a_long_curve_shows_the_means_of_neighbouring_steps():
    points = training_curve("Learning rate", "lr", range(10, 8010, 10)).points
    assert len(points) == 400
    assert points[0] == (1.5, 15)


def test_one_steps_spike_in_the_gradient_norm_shows_in_a_long_run():
    norms = [0.6] * 100_000
    norms[54_320] = 2.5
    assert (54_321, 2.5) in training_curve("Gradient norm", "gradient_norm", norms).points


def test_one_steps_spike_in_the_loss_shows_behind_the_smoothed_curve():
    losses = [2.0] * 100_000
    losses[54_320] = 9.0
    curve = training_curve("Loss", "reduced_train_loss", losses)
    assert (54_321, 9.0) in curve.raw
    assert max(value for _, value in curve.points) < 2.01


def test_smoothing_takes_out_noise_and_does_not_lag():
    noise = [1, -1, 2, -2, 0] * 12
    losses = [100 - step + wobble for step, wobble in enumerate(noise, 1)]
    points = training_curve("Loss", "reduced_train_loss", losses).points
    for step, value in points[2:-2]:
        assert value == pytest.approx(100 - step)


def test_a_short_runs_loss_is_not_smoothed():
    curve = training_curve("Loss", "reduced_train_loss", [3.0, 1.0, 2.0])
    assert (curve.points, curve.raw) == ([(1, 3.0), (2, 1.0), (3, 2.0)], ())
