"""Sets of labels, as people's files hold them."""

import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers.prepared import class_names, codes, read, sequences_of, texts, total_loss, written
from helpers.zoo import write_rows

from loomtrain import UserError

SETS = [[], ["a", "c"], ["b"]]
FLAGS = [[0, 0, 0], [1, 0, 1], [0, 1, 0]]
NAMED = "data.label_names=[a,b,c]"


@pytest.fixture
def read_sets(zoo):
    return lambda data, *overrides: read(zoo, "bert_masked", data, "task=multi_label", *overrides)


def parquet_with_class_names():
    table = datasets.Dataset.from_list(texts([[], [0, 2], [1]], "labels"))
    feature = datasets.List(datasets.ClassLabel(names=["a", "b", "c"]))
    table.cast_column("labels", feature).to_parquet("a.parquet")
    return "a.parquet"


def csv_with_numpy_lists():
    datasets.Dataset.from_list(texts(SETS)).to_csv("numpy.csv")
    return "numpy.csv"


def csv_with_a_column_for_each_class():
    return written("a.csv", "text,a,b,c\nw1,0,FALSE,no\nw1,1.0,0,Yes\nw1,0,true,0")


FORMS = {
    "lists": [texts([None, ["c", "a", "c"], "b"], "labels")],
    "class names in parquet": [parquet_with_class_names],
    "numpy's lists": [csv_with_numpy_lists],
    "delimited": [texts(["", "a; c;", "b"])],
    "in brackets": [texts(["[]", "[a, c]", "('b',)"])],
    "own delimiter": [texts(["", "a c", "b"]), "data.label_delimiter=' '"],
    "numbers": [texts(["", "0,2", 1]), NAMED],
    "flags": [texts(FLAGS), NAMED],
    "numpy's flags": [texts([str(np.array(flags, float)) for flags in FLAGS]), NAMED],
    "columns": [csv_with_a_column_for_each_class, "data.label_column=[a,b,c]"],
}


@pytest.mark.parametrize("form", FORMS)
def test_sets_of_labels_are_read_from_every_usual_form(read_sets, form):
    data, *overrides = FORMS[form]
    spec = read_sets(data() if callable(data) else data, *overrides)
    assert spec.architecture.labels == ("a", "b", "c")
    assert [sorted(names) for names in class_names(spec)] == SETS
    assert [sequence.targets[0].tolist() for sequence in sequences_of(spec)] == FLAGS


def test_with_three_classes_a_list_of_two_holds_no_flags(read_sets):
    write_rows(Path("val.jsonl"), [{"text": "w2", "label": [0, 1]}])
    spec = read_sets(texts([[2], [0, 1]]), "data.val_dir=val.jsonl")
    assert sorted(spec.data.validation[0]["label"]) == [0, 1]


def test_the_user_is_told_if_no_row_has_several_labels(read_sets):
    assert "no-label-sets" in codes(read_sets(texts(["a b", "b c"])))


def test_balanced_weights_give_the_loss_of_torch(read_sets):
    spec = read_sets(texts(["a,b", "a", "a", ""]), "data.class_weights=balanced")
    outputs = torch.randn(4, 2)
    truth = torch.tensor([[1.0, 1], [1, 0], [1, 0], [0, 0]])
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1 / 3, 3]))(outputs, truth)
    loss = total_loss(spec, outputs)
    assert loss.total / loss.count == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (texts(["a,b", "a|c"]), [], "line 2: 'label' could be split at ',' or at '|'"),
        (texts([[0, 1], [0.3, 1]]), [], "line 2 has '0.3' in 'label'"),
        (texts([["a", None]]), [], "line 1 has an empty label"),
        (texts([{"a": 1}]), [], "in place of that object"),
        (texts([[{"name": "a"}]]), [], "in place of that object"),
        (texts([[0, 1]] * 100 + [[1]]), [], "line 101 has 1 values"),
        ([{"text": "a", "x": 1, "y": -1}], ["data.label_column=[x,y]"], "line 1 has '-1' in 'y'"),
    ],
)
def test_a_bad_set_is_refused_with_its_row(read_sets, rows, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_sets(rows, *overrides)
