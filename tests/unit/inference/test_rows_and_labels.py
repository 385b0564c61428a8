"""`predict` gives one row for each row, whatever its labels are. The heads here are set by hand."""

import csv
from pathlib import Path

import datasets
import pytest
from helpers.predicting import answering, cells, fed_to_model, predicted, with_one_token_type
from helpers.prepared import texts, written
from helpers.stored_runs import restore
from helpers.zoo import write_rows

from loomtrain import UserError
from loomtrain.commands.predict import Generation, predict_to_file
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.inference.request import Options, make_request

NAN = float("nan")
SETS = "multi_label_classification"


@pytest.fixture
def head(zoo):
    """Makes a classifier that always gives these logits. Three are calm, angry and glad."""
    return lambda logits, **config: answering(zoo.folder("bert_classes"), logits, **config)


@pytest.fixture
def tagger(zoo):
    """A tagger that calls each word glad."""
    return answering(zoo.folder("bert+tags"), [0, 0, 1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\nw1\n""\nw2\n'),
        ("a.csv", "text,label\nw1,glad\n,\nw2,glad\n"),
        ("a.csv", "text,label\nw1,glad\n ,calm\nw2,glad\n"),
        ("a.txt", "w1\n\nw2\n"),
        ("a.jsonl", '{"text": "w1"}\n{"text": null, "id": 2}\n{"text": "w2"}\n'),
        ("a.jsonl", '{"text": "w1"}\n{"text": NaN}\n{"text": "w2"}\n'),
        ("a.jsonl", '{"text": "w1"}\n{}\n{"text": "w2"}\n'),
    ],
)
def test_an_empty_row_keeps_its_place(head, name, content):
    rows = predicted(head([0, 0, 1]), written(name, content))
    assert cells(rows, "prediction") == ["glad", None, "glad"]


@pytest.mark.parametrize("model", ["bert+tags", "bert_masked", "llama"])
def test_no_kind_of_model_answers_an_empty_row(zoo, told, model):
    rows = predicted(zoo.folder(model), ["w1 [MASK]", None, " "], max_new_tokens=1)
    assert [row["prediction"] is None for row in rows] == [False, True, True]
    assert "Input 2 (and 1 more) has no text" in told()


def test_a_pair_may_have_a_blank_text_but_no_null(head):
    pairs = [["w1", ""], ["w1", None], ["", ""]]
    rows = predicted(head([0, 0, 1]), pairs, "data.text_pair_column=b")
    assert cells(rows, "prediction") == ["glad", None, None]


@pytest.mark.parametrize("overrides", [[], ["data.label_names=[calm,angry,glad]"]])
def test_a_label_that_is_no_class_is_not_compared(head, overrides):
    labels = [2, "calm", -1, "-1.0", "NA", NAN, None, "", 7, "sad", ["glad"], {"a": 1}]
    rows = predicted(head([0, 0, 1]), texts(labels), *overrides)
    assert cells(rows, "prediction") == ["glad"] * 12
    assert cells(rows, "correct") == [True, False] + [None] * 10


def test_the_user_is_told_only_of_labels_that_were_meant(head, told):
    predicted(head([0, 0, 1]), texts([-1, "NA", "{sad}", "blue"]))
    expected = "Input 3 (and 1 more) has a label that cannot be compared. The model has no class"
    assert f"{expected} '{{sad}}'." in told()


def test_minus_one_is_compared_where_it_is_a_class(head):
    model = head([1, 0], id2label={0: "-1", 1: "1"})
    assert cells(predicted(model, texts([-1, 1])), "correct") == [True, False]


def test_a_head_without_names_takes_those_of_the_setting(head):
    [row] = predicted(head([0, 1]), texts([1]), "data.label_names=[bad,good]")
    assert (row["prediction"], row["correct"]) == ("good", True)


def test_a_head_without_names_is_compared_by_the_numbers_of_a_class_label(head):
    table = datasets.Dataset.from_list(texts([1, 0, -1]))
    table.cast_column("label", datasets.ClassLabel(names=["z", "a"])).to_parquet("a.parquet")
    assert cells(predicted(head([0, 1]), "a.parquet"), "correct") == [True, False, None]


def test_a_target_that_is_no_number_is_not_compared(head):
    model = head([5.0], problem_type="regression")
    rows = predicted(model, texts([2, -1, "NA", NAN, "", "high", [1, 2]]))
    assert cells(rows, "prediction") == [5] * 7
    assert cells(rows, "error") == [3, 6, None, None, None, None, None]


def test_targets_that_are_all_minus_one_are_hidden_ones(head):
    rows = predicted(head([5.0], problem_type="regression"), texts([-1.0, -1.0]))
    assert cells(rows, "error") == [None, None]


def test_a_targets_comma_is_judged_by_its_whole_column(head):
    table = written("a.csv", "text;label\nw1;3,125\nw1;0,5\n")
    rows = predicted(head([5.0], problem_type="regression"), table)
    assert cells(rows, "error") == [1.875, 4.5]


def test_several_scores_are_given_beside_one_column_of_labels(head):
    [row] = predicted(head([1.0, 2.0], problem_type="regression"), texts([3]))
    assert row == {"text": "w1", "label": 3, "prediction": [1, 2]}


def test_the_form_of_label_sets_is_judged_by_all_rows(head):
    rows = predicted(head([1, 1], problem_type=SETS), texts([[0], [0, 1], [1], [], -1]))
    assert cells(rows, "correct") == [False, True, False, False, None]


def test_an_empty_list_shows_that_the_others_hold_no_flags(head):
    rows = predicted(head([1, 1], problem_type=SETS), texts([[0, 1], []]))
    assert cells(rows, "correct") == [True, False]


def test_flags_are_compared_beside_hidden_labels(head):
    rows = predicted(head([-1, 1], problem_type=SETS), texts([-1, [0, 1], [1, 1], [-1, -1]]))
    assert cells(rows, "correct") == [None, True, False, None]


def test_an_empty_column_of_label_sets_is_no_label(head):
    rows = predicted(head([1, 1], problem_type=SETS), written("a.csv", "text,label\nw1,\nw2,\n"))
    assert cells(rows, "correct") == [None, None]


@pytest.mark.parametrize("label", [["glad", None], {"glad": 1}, [{"name": "glad"}], "a,b;c"])
def test_a_malformed_set_of_labels_stops_no_prediction(head, label):
    [row] = predicted(head([-1, -1, 1], problem_type=SETS), texts([label]))
    assert (row["prediction"], row.get("correct")) == (["glad"], None)


def test_tags_that_do_not_fit_their_words_are_not_compared(tagger):
    tags = [["glad", "glad"], ["glad", "calm"], [-100, 2], [-1, -1], ["glad"], ["glad", "sad"]]
    rows = predicted(tagger, [{"tokens": ["w1", "w2"], "tags": row} for row in tags])
    assert cells(rows, "prediction") == [["glad", "glad"]] * 6
    assert cells(rows, "correct") == [True, False, True, None, None, None]


@pytest.mark.parametrize("name", ["test.txt", "test.bio", "test.conll"])
def test_a_conll_file_gives_a_row_for_each_sentence(tagger, name):
    rows = predicted(tagger, written(name, "w1 glad\nw2 glad\n\nw3 calm\nw4 glad\nw5 glad\n"))
    assert cells(rows, "text") == [["w1", "w2"], ["w3", "w4", "w5"]]
    assert cells(rows, "correct") == [True, False]


def test_a_conll_file_needs_no_tags(tagger):
    rows = predicted(tagger, written("new.conll", "w1\nw2\n\nw3\n"))
    assert cells(rows, "prediction") == [["glad", "glad"], ["glad"]]


def test_a_conversations_own_answer_may_be_lacking(zoo):
    asked = [{"role": "user", "content": "w1"}]
    rows = [{"messages": [*asked, {"role": "assistant", "content": None}]}, {"messages": asked}]
    chat_template = "data.chat_template={% for m in messages %}{{ m.content }} {% endfor %}"
    fed = fed_to_model(zoo.folder("llama"), rows, chat_template, max_new_tokens=1)
    assert [part.tokens for part in fed] == [[6], [6]]


def test_an_inputs_own_verdict_is_not_taken_for_ours(head):
    rows = [{"text": "w1", "label": "glad", "correct": "a"}, {"text": "w1", "correct": "b"}]
    rows = predicted(head([0, 0, 1]), rows)
    assert cells(rows, "correct") == [True, None]
    assert cells(rows, "input_correct") == ["a", "b"]


def test_what_is_odd_about_a_file_is_told_in_its_own_words(head, told):
    predicted(head([0, 0, 1]), written("a.csv", "text,id\nw1,1\ntext,id\n"))
    assert "\na.csv, line 3 repeats the header, and is read as data. Remove it." in told()


def test_a_table_has_a_column_for_each_class(head):
    rows = write_rows(Path("in.jsonl"), [{"text": "w1", "probability_calm": "mine"}])
    predict_to_file(str(head([0, 1, 2])), str(rows), Path("out.csv"), [], Generation())
    [row] = csv.DictReader(Path("out.csv").read_text().splitlines())
    found = [float(row[f"probability_{name}"]) for name in ("calm", "angry", "glad")]
    assert found == pytest.approx([0.09003, 0.24473, 0.66524], abs=1e-5)
    assert (row["input_probability_calm"], "probabilities" in row) == ("mine", False)


def test_a_mask_past_the_models_length_is_filled(zoo):
    [fed] = fed_to_model(zoo.folder("bert_masked"), ["w1 " * 200 + "[MASK] w2"])
    assert fed.tokens[-4:] == [6, 4, 7, 3]


@pytest.fixture
def one_type(zoo):
    return with_one_token_type(zoo)


def test_a_model_with_one_token_type_is_given_none(one_type):
    [fed] = fed_to_model(one_type, [["w1", "w2"]], "data.text_pair_column=b")
    assert fed == ([2, 6, 3, 7, 3], [0] * 5)


def test_a_token_type_that_the_model_lacks_is_refused(one_type):
    with pytest.raises(UserError, match="Remove the column token_type_ids"):
        predicted(one_type, [{"input_ids": [2, 6, 3], "token_type_ids": [0, 1, 1]}])


def test_the_device_is_told_that_lengths_vary(head, monkeypatch):
    calls = []
    monkeypatch.setattr(RankDevice, "expect_lengths", lambda device, fixed: calls.append(fixed))
    predicted(head([0, 0, 1]), ["w1"], "trainer.accelerator=cpu")
    assert calls == [False]


def test_a_stored_run_is_read_with_the_settings_that_it_trained_with():
    run = restore("068a2fe/classifier_finished")
    request = make_request(str(run.directory), ["w1"], [], Options(), Path("scratch"))
    data = request.config.data
    assert (data.spaces_begin_words, data.merge_numeric_labels) == (False, True)


def test_a_model_of_an_own_task_that_does_not_say_what_its_outputs_mean_is_doubted(head, told):
    model = head([0, 0, 1])
    (model / "loomtrain.json").write_text('{"task": {"_target_": "mine.py:Mine"}}')
    predicted(model, ["w1"])
    assert "set problem_type in its config.json" in told()


@pytest.mark.parametrize("other", ["instruction", "question"])
def test_a_row_with_two_prompts_and_no_answer_is_asked_by_the_one_that_is_named(zoo, other):
    rows = [{other: "w1", "prompt": "w2"}]
    with pytest.raises(UserError, match=f"data.text_column={other} or data.text_column=prompt"):
        predicted(zoo.folder("llama"), rows)
    [fed] = fed_to_model(zoo.folder("llama"), rows, "data.text_column=prompt", max_new_tokens=1)
    assert fed.tokens[-1] == 7  # w2
