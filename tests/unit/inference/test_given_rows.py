"""What a script may give `predict` as its rows."""

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
from helpers.predicting import answering, cells, predicted

import loomtrain
from loomtrain import UserError
from loomtrain.config.schema import Data
from loomtrain.inference.given_rows import plain_items, rows_of

COLUMNS = {"id": [7, 8, 9], "text": ["w1", None, "w3"]}
ROWS = [{"id": 7, "text": "w1"}, {"id": 8, "text": None}, {"id": 9, "text": "w3"}]


def values_of(data, **settings):
    return [row.values for row in rows_of(plain_items(data), Data(**settings))]


TABLES = {
    "DataFrame": lambda: pd.DataFrame(COLUMNS, index=[5, 5, 1]),
    "DataFrame with NaN": lambda: pd.DataFrame(COLUMNS | {"text": ["w1", np.nan, "w3"]}),
    "nullable DataFrame": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "records": lambda: pd.DataFrame(COLUMNS).to_records(index=False),
    "Dataset": lambda: datasets.Dataset.from_dict(COLUMNS),
    "Dataset of tensors": lambda: datasets.Dataset.from_dict(COLUMNS).with_format("torch"),
    "shuffled Dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0]),
    "IterableDataset": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
    "Arrow table": lambda: pyarrow.table(COLUMNS),
    "columns": lambda: COLUMNS,
    "columns of arrays": lambda: {"id": np.arange(7, 10), "text": pd.Series(COLUMNS["text"])},
    "generator": lambda: (row for row in ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_rows(name):
    values = values_of(TABLES[name]())
    assert values == ROWS
    assert {type(row["id"]) for row in values} == {int}


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["w1", np.nan], index=["a", "b"], name="review"),
        np.array(["w1", np.nan], object),
        datasets.Dataset.from_dict({"text": ["w1", None]})["text"],
        iter(["w1", pd.NA]),
    ],
)
def test_a_column_gives_a_row_for_each_text(column):
    assert values_of(column) == [{"text": "w1"}, {"text": None}]


def test_an_array_of_two_columns_gives_pairs():
    pairs = values_of(np.array([["w1", "w2"], ["w3", "w4"]]), text_pair_column="b")
    assert pairs == [{"text": "w1", "b": "w2"}, {"text": "w3", "b": "w4"}]


def test_an_array_in_a_cell_becomes_a_list():
    [row] = values_of(pd.DataFrame({"tokens": [np.array(["w1", "w2"])], 3: [pd.NaT]}))
    assert row == {"tokens": ["w1", "w2"], "3": None}


def test_a_data_sets_transform_is_applied():
    table = datasets.Dataset.from_dict({"text": ["W1"]})
    table.set_transform(lambda batch: {"text": [text.lower() for text in batch["text"]]})
    assert values_of(table) == [{"text": "w1"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": "w1"}, "one mapping"),
        ({"tokens": ["w1", "w2"]}, "one mapping"),
        ({"id": [1], "text": ["w1", "w2"]}, "id has 1, text has 2"),
        (datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)), "the splits test"),
        (pd.DataFrame([["w1", "w2"]], columns=["text", "text"]), "several columns named text"),
        (pd.DataFrame(COLUMNS).iloc[0], "one row of a DataFrame"),
        (7, "Give a file's name"),
    ],
)
def test_what_could_be_misread_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        values_of(data)


def test_a_data_sets_classes_are_compared_by_their_names(zoo):
    table = datasets.Dataset.from_dict({"text": ["w1", "w2"], "label": [0, 1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["glad", "calm"]))
    rows = predicted(answering(zoo.folder("bert_classes"), [0, 0, 1]), plain_items(table))
    assert cells(rows, "correct") == [True, False]


def test_a_script_gets_a_prediction_for_each_row_of_its_data_frame(zoo):
    model = answering(zoo.folder("bert_classes"), [0, 0, 1])
    rows = loomtrain.predict(model, pd.DataFrame(COLUMNS))
    assert cells(rows, "id") == [7, 8, 9]
    assert cells(rows, "prediction") == ["glad", None, "glad"]
