"""Labels that are written in several ways, and heads whose outputs have no names."""

import unicodedata
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from helpers.one_device import inputs_of, logits_of, run_of
from helpers.predicting import answering, exported, with_one_token_type
from helpers.prepared import class_names, codes, read, texts, written
from helpers.zoo import write_rows

from loomtrain import UserError

CLASSIFY = "task=classification"
CODES = ["250", "250.0", "250.00"]
COMPOSED = "café"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)


@pytest.fixture
def classes_of(zoo):
    """Returns the class of each training row."""

    def names(data, *overrides):
        return [
            name for [name] in class_names(read(zoo, "bert_masked", data, CLASSIFY, *overrides))
        ]

    return names


def table(labels, name="a.csv"):
    return written(name, "text,label\n" + "".join(f"w1,{label}\n" for label in labels))


def test_strings_that_differ_in_their_zeros_are_different_classes(classes_of):
    assert classes_of(texts(CODES)) == CODES


def test_the_user_is_told_of_such_classes(zoo):
    assert "numbers-kept-apart" in codes(read(zoo, "bert_masked", texts(CODES), CLASSIFY))


def test_such_classes_are_kept_apart_in_sets_of_labels(zoo):
    spec = read(zoo, "bert_masked", texts([CODES[:2], CODES[2:]]), "task=multi_label")
    assert class_names(spec) == [CODES[:2], CODES[2:]]


def test_in_a_table_such_labels_are_refused_with_the_key_that_settles_them(classes_of):
    with pytest.raises(UserError, match=r"line 3 has the label '250.0'.*data.merge_numeric_labels"):
        classes_of(table(CODES))


@pytest.mark.parametrize(("merges", "expected"), [("false", CODES), ("true", ["250"] * 3)])
def test_that_key_settles_them(classes_of, merges, expected):
    found = classes_of(table([*CODES, 7]), f"data.merge_numeric_labels={merges}")
    assert found == [*expected, "7"]


def test_numbers_that_are_all_saved_with_a_zero_lose_it(classes_of):
    assert classes_of(table(["1.0", "2.0"])) == ["1", "2"]
    assert classes_of(table(["1.0", "0.0"]), "data.label_names=[a,b]") == ["b", "a"]
    assert classes_of(texts([1, 1.0, 2.0])) == ["1", "1", "2"]


def test_two_sources_may_spell_a_number_differently(zoo):
    sources = [f"{{path: {table(labels, name)}, weight: 1}}" for labels, name in TWO_SOURCES]
    spec = read(zoo, "bert_masked", f"[{', '.join(sources)}]", CLASSIFY)
    assert spec.architecture.labels == ("1", "2")


TWO_SOURCES = [(["1", "2"], "a.csv"), (["1.0", "2.0"], "b.csv")]


@pytest.mark.parametrize("overrides", [[], [f"data.label_names=['{COMPOSED}',tea]"]])
def test_a_label_in_two_forms_of_unicode_is_one_class(classes_of, overrides):
    found = classes_of(texts([COMPOSED, "tea", DECOMPOSED]), *overrides)
    assert found == [COMPOSED, "tea", COMPOSED]


def test_a_validation_label_may_have_the_other_form(zoo):
    held_out = write_rows(Path("val.jsonl"), [{"text": "w2", "label": DECOMPOSED}])
    spec = read(zoo, "bert_masked", texts(["tea", COMPOSED]), CLASSIFY, f"data.val_dir={held_out}")
    assert class_names(spec, spec.data.validation) == [[COMPOSED]]


def only_scored(zoo, logits, data):
    """Return the spec by which a classifier without names is evaluated."""
    model = answering(zoo.folder("bert_classes"), logits, id2label=unnamed(len(logits)))
    sources = "data.train_dir=null", f"data.val_dir={data}"
    return inputs_of(zoo.config("bert_classes"), f"model.pretrained={model}", *sources)


def unnamed(count):
    return {index: f"LABEL_{index}" for index in range(count)}


@pytest.mark.parametrize("names", [["pos", "neg"], ["pos", "neg", "mixed"]])
def test_a_head_without_names_is_scored_by_the_numbers_of_a_class_label(zoo, names):
    rows = datasets.Dataset.from_list(texts([1, 0]))
    rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet("a.parquet")
    logits = [3.0, 5.0, 7.0][: len(names)]
    spec = only_scored(zoo, logits, "a.parquet")
    assert spec.pretrained.found["head.classifier.bias"].read().tolist() == logits
    assert spec.architecture.labels == tuple(names)
    assert class_names(spec, spec.data.validation) == [["neg"], ["pos"]]


@pytest.mark.parametrize("labels", [["pos", "neg"], [1, 2]])
def test_a_head_without_names_is_not_scored_on_labels_without_an_order(zoo, labels):
    with pytest.raises(UserError, match=r"no names.*data\.label_names"):
        only_scored(zoo, [3.0, 5.0], table(labels))


def test_a_model_with_one_token_type_trains_on_pairs_as_its_export_reads_them(zoo):
    base = with_one_token_type(zoo)
    rows = [{"text": "w1", "b": "w2 w3", "label": label} for label in ("calm", "glad")]
    data = f"data.train_dir={write_rows(Path('rows.jsonl'), rows)}", "data.val_dir=null"
    pairs = "data.text_pair_column=b", "data.global_batch_size=2"
    run = run_of(zoo.config("bert_classes"), f"model.pretrained={base}", *data, *pairs)
    [batch] = run.training_batch(0)

    folder = exported(run.spec, base)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("w1", "w2 w3", return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(logits_of(run, batch)[0], model(**inputs).logits[0])
