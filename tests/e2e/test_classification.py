"""Classifiers, from a user's file to their scores."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers.oracle import predictions
from helpers.processes import command, metrics, summary
from helpers.zoo import CLASSES, load, write_rows
from torchmetrics.functional.classification import multiclass_f1_score

IN_RUN = "exp_manager.explicit_log_dir=run"


@pytest.mark.parametrize(("ranks", "count"), [(1, 5), (2, 5), (4, 5), (2, 1), (3, 10)])
def test_every_example_is_scored_once_on_any_number_of_ranks(zoo, ranks, count):
    model = load("bert_classes", zoo.folder("bert_classes"))
    rows = zoo.rows("bert_classes", count)
    logits = torch.cat([predictions(model, row)[0] for row in rows])
    truth = logits.argmax(1)
    truth[0] = (truth[0] + 1) % 3  # only the first is predicted wrongly
    labelled = [row | {"label": CLASSES[label]} for row, label in zip(rows, truth, strict=True)]
    command(
        "train",
        zoo.config("bert_classes"),
        f"data.val_dir={write_rows(Path('val.jsonl'), labelled)}",
        "data.score_trained_rows=true",
        f"trainer.devices={ranks}",
        f"data.global_batch_size={2 * ranks}",
        "model.optim.lr=0",
        "trainer.max_steps=1",
        IN_RUN,
    )

    [scores] = metrics("run", "val_loss")
    loss = torch.nn.functional.cross_entropy(logits, truth)
    f1 = multiclass_f1_score(logits, truth, 3, "weighted")
    assert scores["val_samples"] == count
    assert scores["val_accuracy"] == (count - 1) / count
    assert scores["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert scores["val_f1"] == pytest.approx(f1.item())


QUEUES = ["billing", "[red]sales", "support"]


def test_a_users_own_file_needs_only_its_columns_named(zoo):
    """One run is followed through training, a pipeline and each way to score it."""
    tickets = [f"w{n % 3} w{10 + n % 7} w{20 + n % 11};{QUEUES[n % 3]}\n" for n in range(200)]
    Path("tickets.csv").write_text("Body;Queue\n" + "".join(tickets))
    settings = (
        "bert_classify",
        "data.train_dir=tickets.csv",
        "data.text_column=body",
        "data.label_column=queue",
        f"model.pretrained={zoo.folder('bert_masked')}",
        "model.optim.lr=3e-3",
        "compile.enabled=false",
        "precision=fp32",
    )

    output = command("train", *settings)
    [run] = Path("runs/bert_classify").iterdir()
    validations = [(line["global_step"], line["val_samples"]) for line in metrics(run, "val_f1")]
    assert validations == [(12, 20), (24, 20), (36, 20)]
    assert summary(run)["val_f1"] == 1
    assert summary(run)["consumed_samples"] == 3 * 180
    for shown in ("precision", "Confusion table", "[red]sales"):
        assert shown in output

    classify = transformers.pipeline("text-classification", str(run / "model"))
    answers = classify(["w0 w11 w20", "w1 w11 w20", "w2 w11 w20"])
    assert [answer["label"] for answer in answers] == QUEUES
    exported = classify.model.config
    assert {index: name for name, index in exported.label2id.items()} == exported.id2label

    loss = f"loss {summary(run)['val_loss']:.4f}"
    output = command("evaluate", *settings, "parallel=pp2")
    assert "step-36" in output
    assert loss in output

    shutil.rmtree(run / "checkpoints")
    output = command("evaluate", *settings)
    assert "exported model" in output
    assert loss in output

    alone = f"model.pretrained={run}/model", "data.train_dir=null", "data.val_dir=tickets.csv"
    output = command("evaluate", *settings, *alone)
    assert "Scoring model.pretrained" in output
    assert "180 of the 200 rows" in output  # were trained on
    assert "F1 1.0000 (20 examples" in output


def test_a_run_whose_training_file_is_gone_is_scored(zoo):
    train = write_rows(Path("train.jsonl"), zoo.rows("bert_classes"))
    command(
        "train",
        zoo.config("bert_classes"),
        f"data.train_dir={train}",
        "trainer.max_steps=1",
        IN_RUN,
    )
    train.unlink()
    loss = f"loss {summary('run')['val_loss']:.4f}"
    assert loss in command("evaluate", "run")

    refusal = command("evaluate", "run", f"data.train_dir={train}", status=2)
    assert "add data.train_dir=null" in refusal
    assert loss in command("evaluate", "run", "data.train_dir=null")


def write_base(zoo, name, pad_id, tokenizer_settings):
    """Copy a model, with a tokenizer that puts [CLS] before a text and its EOS, [SEP], after it."""
    shutil.copytree(zoo.folder(name), "base")
    backend = transformers.AutoTokenizer.from_pretrained("base").backend_tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="[SEP]", **tokenizer_settings
    )
    tokenizer.save_pretrained("base")
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token_id": pad_id}))


def rows_of_many_lengths():
    rows = []
    for number in range(8):
        words = [f"w{word}" for word in range(number + 1, 4 * number + 4)]
        if number % 2 == 0:
            words.append("[SEP]")
        label = CLASSES[number % 3]
        rows.append({"text": " ".join(words), "text_pair": f"w{number} w9", "label": label})
    return rows


PADS_LEFT = {
    "padding_side": "left",
    "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
}


@pytest.mark.parametrize(
    ("name", "pad_id", "tokenizer_settings", "has_pairs"),
    [
        ("llama", 3, {"pad_token": "[SEP]"}, False),
        ("llama_classes", 3, {"pad_token": "[SEP]"}, False),
        ("llama", None, {}, True),
        ("gpt2+lm", None, {}, False),  # padding on the left would change its learned positions
        ("llama_classes", 40, {"pad_token": "[PAD]"}, False),
        ("bert_classes", 0, PADS_LEFT, True),
        ("roberta_classes", 1, {"pad_token": "[PAD]"}, True),
    ],
)
def test_the_exported_classifier_gives_the_runs_loss_through_a_pipeline(
    zoo, name, pad_id, tokenizer_settings, has_pairs
):
    write_base(zoo, name, pad_id, tokenizer_settings)
    rows = rows_of_many_lengths()
    write_rows(Path("a.jsonl"), rows)
    settings = ["data.train_dir=a.jsonl", "data.val_dir=a.jsonl", "data.score_trained_rows=true"]
    inputs = [row["text"] for row in rows]
    if has_pairs:
        settings += ["data.text_pair_column=text_pair", "data.split_special_tokens=true"]
        inputs = [{"text": row["text"], "text_pair": row["text_pair"]} for row in rows]
    config = zoo.config("llama_classes")
    command("train", config, "model.pretrained=base", "trainer.max_steps=2", IN_RUN, *settings)

    classify = transformers.pipeline(
        "text-classification", "run/model", top_k=None, truncation=True
    )
    for batch_size in (1, 8):
        losses = []
        for row, answers in zip(rows, classify(inputs, batch_size=batch_size), strict=True):
            scores = {answer["label"]: answer["score"] for answer in answers}
            losses.append(-math.log(scores[row["label"]]))
        assert sum(losses) / len(rows) == pytest.approx(summary("run")["val_loss"], rel=1e-5)
    if name == "llama":  # a new head reads the EOS
        assert classify.model.config.pad_token_id != 3
