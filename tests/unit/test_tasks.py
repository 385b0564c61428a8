"""Masks, labels and validation figures."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from helpers.one_device import gradients_of, inputs_of, run_of
from helpers.zoo import CLASSES, write_rows

from loomtrain import UserError

CLS, SEP, MASK = 2, 3, 4


def test_only_ordinary_tokens_are_masked_at_the_usual_rates(zoo):
    task = inputs_of(zoo.config("bert_masked")).task
    short = [task.sequences({"tokens": np.array([CLS, 9, SEP, 0])}, (seed,))[0].labels.tolist() for seed in range(100)]
    assert {tuple(labels) for labels in short} == {(-100, 9, -100, -100), (-100,) * 4}

    [long] = task.sequences({"tokens": np.full(100_000, 9)}, (0,))
    shown = long.tokens[long.labels == 9]
    assert len(shown) / 100_000 == pytest.approx(0.15, abs=0.005) and (long.tokens[long.labels != 9] == 9).all()
    assert [(shown == MASK).mean(), (shown == 9).mean(), (shown < MASK).mean()] == pytest.approx(
        [0.8, 0.1, 0], abs=0.012
    )


def test_masks_are_new_each_epoch_and_fixed_for_validation(zoo, tmp_path):
    run, other = run_of(zoo.config("bert_masked")), run_of(zoo.config("bert_masked"), "seed=1")

    def tokens(batches):
        return torch.cat([batch.tokens for batch in batches]).tolist()

    assert tokens(run.training_batch(0)) == tokens(run.training_batch(0)) != tokens(run.training_batch(3))
    assert tokens(run.validation_batch(0)) == tokens(other.validation_batch(0))

    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [CLS, SEP]}])
    result, gradients = gradients_of(run_of(zoo.config("bert_masked"), f"data.train_dir={data}"))
    assert result.loss == 0 and not any(each.any() for each in gradients.values())


def test_masked_lm_frames_each_block_of_text(zoo):
    Path("a.txt").write_text("w0 w1 w2\nw3 w4")
    rows = inputs_of(zoo.config("bert_masked"), "data.train_dir=a.txt", "data.seq_length=4").train
    assert [rows[index]["tokens"].tolist() for index in range(2)] == [[CLS, 5, 6, SEP], [CLS, 7, 8, SEP]]


def labelled(zoo, train, validation, *overrides):
    for name, labels in (("train", train), ("val", validation)):
        write_rows(Path(f"{name}.jsonl"), [{"text": f"w{index}", "label": label} for index, label in enumerate(labels)])
    inputs = inputs_of(zoo.config("bert_classes"), "data.train_dir=train.jsonl", "data.val_dir=val.jsonl", *overrides)
    return inputs.task.classes, [int(inputs.validation[index]["label"][0]) for index in range(len(validation))], inputs


def test_one_mapping_of_labels_serves_every_split(zoo):
    assert labelled(zoo, ["pos", "neg", "neutral"], ["pos", "neutral"])[:2] == (("neg", "neutral", "pos"), [2, 1])
    assert labelled(zoo, [10, 2, 1.0, "2"], [" 10", 1])[:2] == (("1", "2", "10"), [2, 0])
    assert labelled(zoo, [0, 3], [1], "model.num_labels=4")[:2] == (("0", "1", "2", "3"), [1])
    with pytest.raises(UserError, match=r"val\.jsonl, line 2 has the label 'meh'"):
        labelled(zoo, ["pos", "neg"], ["neg", "meh"])
    with pytest.raises(UserError, match="has the label '0'"):
        labelled(zoo, [1, 2, 3], [0])


def test_a_fine_tuned_model_keeps_its_order_and_head_but_not_for_other_classes(zoo):
    classes, ids, inputs = labelled(zoo, ["glad", "angry"], ["calm", 2])
    assert (classes, ids) == (tuple(CLASSES), [0, 2]) and "head.classifier.weight" in inputs.pretrained.found
    assert "newly initialized: classifier.weight" in labelled(zoo, ["x", "y", "z"], ["x"])[2].pretrained.notice


def test_a_padded_and_tokenized_set_with_class_names_trains_like_its_texts(zoo, tmp_path):
    texts = [" ".join(f"w{word}" for word in range(index, 4 * index)) for index in range(1, 13)]
    rows = [{"text": text, "other": "w7 w8", "label": index % 2} for index, text in enumerate(texts)]
    raw = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["yes", "no"]))
    raw.to_parquet("raw.parquet")
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.folder("bert_classes"))

    def padded(row):
        encoded = tokenizer(row["text"], row["other"], truncation=True, max_length=19)
        return {name: values + [0] * (512 - len(values)) for name, values in encoded.items()}

    raw.map(padded, remove_columns=["text", "other"]).rename_column("label", "labels").save_to_disk("padded")
    common = zoo.config("bert_classes"), "data.val_dir=null", "data.text_pair_column=other"
    from_texts, from_tokens = (run_of(*common, f"data.train_dir={source}") for source in ("raw.parquet", "padded"))
    assert from_texts.task.classes == from_tokens.task.classes == ("yes", "no")
    assert torch.equal(gradients_of(from_texts)[0].values, gradients_of(from_tokens)[0].values)
    assert any(notice.startswith("8 of the 12 rows") for notice in from_texts.task.notices)
