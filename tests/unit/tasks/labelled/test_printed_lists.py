"""Lists that pandas and `datasets` have printed into the cells of a table."""

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers.predicting import cells, predicted
from helpers.prepared import class_names, column, read

from loomtrain import UserError

TAGGING = "task=token_classification"
AS_IN_OLDER_RUNS = "data.read_numpy_lists=false"


def table(**columns):
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    return "rows.csv"


def label_sets(zoo, labels, *overrides):
    rows = table(text=["w1", "w2"], labels=labels)
    spec = read(zoo, "bert_masked", rows, "task=multi_label", *overrides)
    return [sorted(names) for names in class_names(spec)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([list(np.array(["a", "b"])), list(np.array(["b"]))], [["a", "b"], ["b"]]),
        ([list(np.array([1, 0, 1])), list(np.array([0, 1, 0]))], [["0", "2"], ["1"]]),
        ([list(np.array([1.0, 0, 1])), list(np.array([0, 1.0, 0]))], [["0", "2"], ["1"]]),
        ([list(np.array([True, True])), list(np.array([False, True]))], [["0", "1"], ["1"]]),
        ([{"a", "b"}, set()], [["a", "b"], []]),
        ([["np.int64(1)", "a"], ["a"]], [["a", "np.int64(1)"], ["a"]]),
    ],
)
def test_a_printed_set_of_labels_is_that_set(zoo, labels, expected):
    assert label_sets(zoo, labels) == expected


def test_an_older_run_keeps_the_classes_that_it_began_with(zoo):
    assert label_sets(zoo, [{"a"}, set()], AS_IN_OLDER_RUNS) == [["a"], ["set()"]]


def test_words_and_tags_may_be_scalars_of_numpy(zoo):
    rows = table(tokens=[list(np.array(["w1", "w2"]))], tags=[list(np.array(["B-PER", "O"]))])
    spec = read(zoo, "bert_masked", rows, TAGGING)
    assert column(spec.data.train, "tokens") == [[2, 6, 7, 3]]
    assert class_names(spec) == [["B-PER", "O"]]


def test_predict_gives_a_tag_to_each_scalar_of_numpy(zoo):
    rows = table(tokens=[list(np.array(["w1 w2", "w3"]))])
    [tags] = cells(predicted(zoo.folder("bert+tags"), rows), "prediction")
    assert len(tags) == 2


def test_a_list_that_numpy_shortened_is_refused(zoo):
    rows = {"tokens": [["w1", "w2"], ["w1"] * 1001], "tags": [["B-PER", "O"], ["O"] * 1001]}
    datasets.Dataset.from_dict(rows).to_csv("rows.csv")
    with pytest.raises(UserError, match=r"line 3 .* 'tokens' .* JSONL or Parquet"):
        read(zoo, "bert_masked", "rows.csv", TAGGING)


@pytest.mark.parametrize("gap", [None, float("nan")])
def test_a_printed_list_with_a_missing_word_is_refused(zoo, gap):
    rows = table(tokens=[["w1", gap, "w2"]], tags=[["B-PER", "O", "O"]])
    with pytest.raises(UserError, match=r"line 2 .* 'tokens'"):
        read(zoo, "bert_masked", rows, TAGGING)


def test_an_ellipsis_in_brackets_is_a_word(zoo):
    rows = table(text=["[...]", "w1"], tags=["O", "B-PER"])
    assert class_names(read(zoo, "bert_masked", rows, TAGGING)) == [["O"], ["B-PER"]]


def test_a_printed_list_is_no_single_class(zoo):
    rows = table(text=["w1", "w2"], label=[["a", "b"], ["b"]])
    with pytest.raises(UserError, match="task=multi_label"):
        read(zoo, "bert_masked", rows, "task=classification")


def test_an_interval_is_a_single_class(zoo):
    rows = table(text=["w1", "w2"], label=pd.cut([1, 7], [0, 5, 10]))
    spec = read(zoo, "bert_masked", rows, "task=classification")
    assert class_names(spec) == [["(0, 5]"], ["(5, 10]"]]
