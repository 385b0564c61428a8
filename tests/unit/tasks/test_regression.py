"""Regression: targets as people write them, and scores worked by hand."""

import numpy as np
import pytest
import torch
from helpers.prepared import notice, read, sequences_of, texts, total_loss, written

from loomtrain import UserError

UNSCALED = "task=regression", "data.scale_targets=false"
FAR_FROM_ZERO = texts([100_001, 100_002, 100_003])


def test_targets_are_read_as_written(zoo):
    table = written("a.csv", "text;label\nw1;0,125\nw1; \u22122.5e1\nw1;3\nw1;1.2345")
    spec = read(zoo, "bert_masked", table, *UNSCALED)
    targets = [sequence.targets.item() for sequence in sequences_of(spec)]
    assert targets == pytest.approx([0.125, -25, 3, 1.2345])
    assert spec.architecture.labels == ("label",)


def test_targets_far_from_zero_are_scored_exactly(zoo):
    spec = read(zoo, "bert_masked", FAR_FROM_ZERO, *UNSCALED)
    loss = total_loss(spec, torch.tensor([[100_001.0], [100_003], [100_002]]), multiple=4)
    assert (loss.total, loss.count) == (2, 3)
    metrics = spec.objective.compute_metrics(loss)
    assert metrics == pytest.approx({"mae": 2 / 3, "pearson": 0.5, "r2": 0})


def test_constant_predictions_have_no_correlation(zoo):
    spec = read(zoo, "bert_masked", FAR_FROM_ZERO, *UNSCALED)
    loss = total_loss(spec, torch.full((3, 1), 0.3))
    assert spec.objective.compute_metrics(loss)["pearson"] == 0


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, "1,234"], "line 2 has 1,234 in 'label', which is 1234 or 1.234"),
        ([1, float("nan")], "line 2 has 'nan'"),
        ([[1, 2]], "a list of columns"),
    ],
)
def test_a_bad_target_is_refused_with_its_row(zoo, labels, message):
    with pytest.raises(UserError, match=message):
        read(zoo, "bert_masked", texts(labels), "task=regression")


def table_of(cells, name="a.csv"):
    return written(name, "text;label\n" + "".join(f"w{n};{cell}\n" for n, cell in enumerate(cells)))


def targets_in(rows):
    return [rows[index]["values"].item() for index in range(len(rows))]


@pytest.mark.parametrize(
    ("cells", "mark", "expected"),
    [
        (["1.250", "850,5"], "null", [1250, 850.5]),
        (["3,142", "0,5"], "null", [3.142, 0.5]),
        (["1,250", "850.5"], "null", [1250, 850.5]),
        (["1.250", "2.500"], "null", [1.25, 2.5]),
        (["1,250", "1,234,567"], "null", [1250, 1234567]),
        (["1.250", "1.234,5"], "null", [1250, 1234.5]),
        (["1\u00a0250,5", "12'000"], "null", [1250.5, 12000]),
        (["0.5", "0,25"], "null", [0.5, 0.25]),
        (["3,142", "2"], "comma", [3.142, 2]),
        (["3,142", "2"], "point", [3142, 2]),
        (["1.250", "2"], "comma", [1250, 2]),
        (["1.250", "850,5"], "either", [1.25, 850.5]),
    ],
)
def test_a_decimal_mark_is_judged_by_the_whole_column(zoo, cells, mark, expected):
    setting = [] if mark == "null" else [f"data.decimal_mark={mark}"]
    spec = read(zoo, "bert_masked", table_of(cells), *UNSCALED, *setting)
    assert targets_in(spec.data.train) == pytest.approx(expected)


def test_the_user_is_told_of_a_mark_that_is_read_as_one_of_thousands(zoo):
    spec = read(zoo, "bert_masked", table_of(["850,5", "1.250"]), *UNSCALED)
    assert "1.250 is read as 1250" in notice(spec, "thousands")


@pytest.mark.parametrize("cells", [["3,142", "2"], ["1.250", "0.5", "0,5"], ["1.250", "1,250"]])
def test_a_mark_that_the_column_does_not_settle_is_refused(zoo, cells):
    with pytest.raises(UserError, match=r"Set data\.decimal_mark"):
        read(zoo, "bert_masked", table_of(cells), *UNSCALED)


def test_a_validation_file_that_shows_no_mark_has_that_of_the_training_file(zoo):
    held_out = written("val.csv", "text;label\nw8;3,125\nw9;1.250\n")
    spec = read(zoo, "bert_masked", table_of(["0,5", "2"]), *UNSCALED, f"data.val_dir={held_out}")
    assert targets_in(spec.data.validation) == [3.125, 1250]


def test_a_number_of_json_has_no_thousands(zoo):
    spec = read(zoo, "bert_masked", texts([1.125, "0,5"]), *UNSCALED)
    assert targets_in(spec.data.train) == [1.125, 0.5]


def test_predictions_far_from_their_targets_have_their_correlation(zoo):
    years = [1990, 2000, 2010, 2020]
    predictions = [0.01, 0.03, 0.02, 0.06]
    spec = read(zoo, "bert_masked", texts(years), *UNSCALED)
    loss = total_loss(spec, torch.tensor(predictions)[:, None])
    expected = np.corrcoef(predictions, years)[0, 1]
    assert spec.objective.compute_metrics(loss)["pearson"] == pytest.approx(expected, rel=1e-4)
