"""What every reader notes of its data: digests, notices, and the settings that it obeyed."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from helpers.one_device import inputs_of
from helpers.prepared import SEP, codes, column, notice, read, texts, written
from helpers.zoo import CLASSES

MODELS = ["llama", "bert_masked", "bert_classes"]
SPELLED_OUT = "w1 [SEP] w2 [SEP] w3"
ROWS = [{"text": SPELLED_OUT, "label": label, "id": 1} for label in CLASSES]


def test_other_row_ends_are_other_data(zoo):
    one = read(zoo, "llama", [{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])
    other = read(zoo, "llama", [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    assert one.data.digests != other.data.digests


@pytest.mark.parametrize("model", MODELS)
def test_control_tokens_in_a_text_are_counted(zoo, model):
    spec = read(zoo, model, ROWS, "data.seq_length=12")
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.folder(model))
    expected = tokenizer(SPELLED_OUT)["input_ids"][:-1]
    assert SEP in expected
    assert spec.data.train[0]["tokens"][: len(expected)].tolist() == expected
    assert "as such: 6 of [SEP]. " in notice(spec, "control-tokens")


@pytest.mark.parametrize("model", MODELS)
def test_control_tokens_in_a_text_can_be_read_as_text(zoo, model):
    spec = read(zoo, model, ROWS, "data.seq_length=12", "data.split_special_tokens=true")
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.folder(model))
    expected = tokenizer(SPELLED_OUT, split_special_tokens=True)["input_ids"][:-1]
    assert SEP not in expected
    assert spec.data.train[0]["tokens"][: len(expected)].tolist() == expected
    assert "control-tokens" not in codes(spec)


@pytest.mark.parametrize(
    ("model", "unread"),
    [("llama", "label, id"), ("bert_masked", "label, id"), ("bert_classes", "id")],
)
def test_unread_columns_are_named(zoo, model, unread):
    spec = read(zoo, model, ROWS, "data.seq_length=12")
    assert notice(spec, "unread-columns").endswith(f"are not read: {unread}.")


@pytest.mark.parametrize(
    ("model", "file", "settings"),
    [
        ("llama", None, "score_trained_rows split_long_rows"),
        ("bert_masked", None, "score_trained_rows split_long_rows"),
        (
            "bert_classes",
            None,
            "head_ignores_case label_column label_names merge_numeric_labels score_trained_rows",
        ),
        ("llama", "a.txt", "split_special_tokens val_fraction"),
        (
            "llama",
            "a.csv",
            "column_names delimiter quoting split_special_tokens text_column val_fraction",
        ),
    ],
)
def test_a_reader_claims_only_the_settings_that_it_obeys_for_this_data(zoo, model, file, settings):
    written("a.txt", "w1 " * 50)
    written("a.csv", "text,label\n" + "w1 w2 w3,calm\n" * 20)
    spec = read(zoo, model, file) if file else inputs_of(zoo.config(model))
    expected = {f"data.{name}" for name in [*settings.split(), "dev_choose_samples"]}
    assert spec.data.used_keys == expected


@pytest.mark.parametrize("model", ["llama", "bert_classes"])
def test_rows_without_tokens_are_skipped_with_a_notice(zoo, model):
    rows = [{"input_ids": []}, {"input_ids": [5, 6]}, {"input_ids": [0], "attention_mask": [0]}]
    spec = read(zoo, model, [row | {"label": "calm"} for row in rows])
    assert column(spec.data.train, "tokens") == [[5, 6]]
    expected = "rows.jsonl, line 1 (and 1 more) has no tokens, and is skipped."
    assert any(notice.text.endswith(expected) for notice in spec.notices)


def test_a_decoder_that_gets_a_pad_token_keeps_the_notices_of_its_config(zoo):
    shutil.copytree(zoo.folder("llama"), "base")
    config = Path("base/config.json")
    changes = {"pad_token_id": None, "attention_sinks": True}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    spec = read(zoo, "llama", texts("ab"), "task=classification", "model.pretrained=base")
    assert spec.data.needs.pad_id is not None
    assert "attention_sinks" in notice(spec, "model-key")
