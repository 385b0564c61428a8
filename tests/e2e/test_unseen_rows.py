"""A score is of the data that the user means, and of no row that the model was trained on."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.processes import command, summary
from helpers.zoo import CLASSES, WORDS, load, write_rows
from transformers import AutoTokenizer

ONE_STEP = "trainer.max_steps=1"
ROWS = [{"text": f"w{n // 8} w{n % 8}", "label": CLASSES[n % 3]} for n in range(44)]
LONG_ROW = {"text": "w18 " * 30, "label": "calm"}  # which is not held out
TRAINED = [*ROWS[:39], LONG_ROW]
UNSEEN = ROWS[40:]  # they lack no class
CLASSIFIER = "task=classification", "data.val_dir=null", "data.train_dir=all.jsonl", ONE_STEP


def into(run):
    return f"exp_manager.explicit_log_dir={run}"


@pytest.fixture(scope="module")
def workspace(zoo, tmp_path_factory):
    """A folder with a classifier, whose head is new, and which has held out 10 of 40 rows."""
    folder = tmp_path_factory.mktemp("classifier")
    with chdir(folder):
        write_rows(Path("all.jsonl"), TRAINED)
        words = *CLASSIFIER, "data.val_fraction=0.25", into("run")
        Path("output").write_text(command("train", zoo.config("bert_masked"), *words))
    return folder


@pytest.fixture
def run(workspace):
    """That run. Its data is put back after the test."""
    yield workspace / "run"
    write_rows(workspace / "all.jsonl", TRAINED)


def held_out_rows(run):
    """All ten are among the worst ten."""
    texts = {example["text"] for example in summary(run)["worst_examples"]}
    rows = [row for row in TRAINED if row["text"] in texts]
    assert len(rows) == 10
    return rows


def score_in_transformers(folder, rows):
    """Return the loss and the number of rows, as the console shows them."""
    model = load("bert_classes", folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    return pytest.approx(model(**inputs, labels=labels).loss.item(), abs=1e-4), len(rows)


def score_in(output):
    loss, rows = re.search(r"validation at .*: loss ([\d.]+).* \((\d+) examples", output).groups()
    return float(loss), int(rows)


@pytest.mark.parametrize("training_file", ["there", "moved", "grown"])
def test_the_trained_rows_of_a_named_file_are_not_scored(run, training_file):
    write_rows(Path("test.jsonl"), [*TRAINED, *UNSEEN])
    if training_file == "moved":
        (run.parent / "all.jsonl").unlink()
    if training_file == "grown":
        write_rows(run.parent / "all.jsonl", [*TRAINED, *UNSEEN])

    output = command("evaluate", run, "data.val_dir=test.jsonl")

    unseen = [*held_out_rows(run), *UNSEEN]
    assert score_in(output) == score_in_transformers(run / "model", unseen)
    assert "30 of the 44 rows" in output


def test_trained_rows_are_scored_on_request(run):
    write_rows(Path("test.jsonl"), ROWS[:9])
    output = command("evaluate", run, "data.val_dir=test.jsonl", "data.score_trained_rows=true")
    assert score_in(output) == score_in_transformers(run / "model", ROWS[:9])


def test_a_file_with_one_class_is_scored_without_the_training_file(run):
    (run.parent / "all.jsonl").unlink()
    write_rows(Path("test.jsonl"), UNSEEN[1:2])
    output = command("evaluate", run, "data.val_dir=test.jsonl")
    assert score_in(output) == score_in_transformers(run / "model", UNSEEN[1:2])


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", ["true", "false"])
def test_a_run_whose_base_has_other_classes_is_scored_without_the_training_file(zoo, checkpoints):
    stars = [row | {"label": 1 + number % 5} for number, row in enumerate(ROWS)]
    training_file = write_rows(Path("all.jsonl"), stars[:40])
    write_rows(Path("test.jsonl"), stars[40:42])
    saving = f"exp_manager.create_checkpoint_callback={checkpoints}"
    command(
        "train",
        zoo.config("bert_classes"),
        *CLASSIFIER,
        saving,
        "data.val_dir=test.jsonl",
        into("run"),
    )
    training_file.unlink()
    expected = pytest.approx(summary("run")["val_loss"], abs=1e-4)
    assert score_in(command("evaluate", "run")) == (expected, 2)


def test_evaluate_says_nothing_that_held_only_for_the_training(run):
    write_rows(Path("test.jsonl"), UNSEEN)
    of_training = "newly initialized", "were truncated"
    assert all(words in (run.parent / "output").read_text() for words in of_training)
    output = command("evaluate", run, "data.val_dir=test.jsonl")
    for words in (*of_training, "no effect", "all.jsonl", "Warning"):
        assert words not in output


def test_rows_that_were_added_leave_the_runs_score_as_it_was(run):
    write_rows(run.parent / "all.jsonl", [*TRAINED, *UNSEEN])
    output = command("evaluate", run)
    assert score_in(output) == (pytest.approx(summary(run)["val_loss"], abs=1e-4), 10)
    assert "Warning" not in output


def test_evaluate_says_that_held_out_rows_have_changed(run):
    gone = held_out_rows(run)[0]
    write_rows(run.parent / "all.jsonl", [row for row in TRAINED if row != gone])
    assert "not those that the run had" in command("evaluate", run)


@pytest.mark.parametrize(
    "weights",
    [
        "model.pretrained={run}/model",
        "exp_manager.resume_from_checkpoint={run} model.weight_init_only=true",
    ],
)
def test_a_run_from_another_runs_weights_scores_none_of_its_rows(zoo, run, weights):
    write_rows(Path("renamed.jsonl"), TRAINED)
    words = *CLASSIFIER, "data.train_dir=renamed.jsonl", "data.val_fraction=0.5"
    command(
        "train", zoo.config("bert_masked"), *words, *weights.format(run=run).split(), into("next")
    )
    scores = summary("next")
    assert (scores["val_loss"], scores["val_samples"]) == score_in_transformers(
        "next/model", held_out_rows(run)
    )


@pytest.mark.slow
def test_a_run_knows_the_rows_of_its_origin_when_that_is_gone(zoo, run):
    shutil.copytree(run, "first")
    write_rows(Path("all.jsonl"), UNSEEN[:3])
    command(
        "train",
        zoo.config("bert_masked"),
        *CLASSIFIER,
        "model.pretrained=first/model",
        into("next"),
    )
    shutil.rmtree("first/.trained")
    write_rows(Path("test.jsonl"), [*TRAINED, *UNSEEN])
    output = command("evaluate", "next", "data.val_dir=test.jsonl")
    assert score_in(output) == score_in_transformers("next/model", [*held_out_rows(run), UNSEEN[3]])


@pytest.mark.slow
def test_a_named_checkpoint_is_scored_by_its_own_rows_and_not_by_the_configs_run(zoo, run):
    write_rows(Path("all.jsonl"), UNSEEN)
    words = zoo.config("bert_masked"), *CLASSIFIER, into("other")
    command("train", *words)
    write_rows(Path("test.jsonl"), [*TRAINED, *UNSEEN])
    named = f"exp_manager.resume_from_checkpoint={run}"
    output = command("evaluate", *words, named, "data.val_dir=test.jsonl")
    assert score_in(output) == score_in_transformers(run / "model", [*held_out_rows(run), *UNSEEN])


@pytest.mark.slow
def test_a_text_that_a_model_has_only_read_can_validate_its_label(zoo):
    write_rows(Path("all.jsonl"), ROWS[:40])
    command("train", zoo.config("bert_masked"), *CLASSIFIER, "task=masked_lm", into("read"))
    words = *CLASSIFIER, "model.pretrained=read/model", "data.val_fraction=0.25"
    command("train", zoo.config("bert_masked"), *words, into("next"))
    assert summary("next")["val_samples"] == 10


def write_prose(path, seeds):
    """Write a document of 200 words for each seed."""
    texts = [" ".join(np.random.default_rng(seed).choice(WORDS, 200)) for seed in seeds]
    return write_rows(Path(path), [{"text": text} for text in texts])


def on_prose(zoo, *words):
    return (
        "train",
        zoo.config("llama"),
        "data.train_dir=prose.jsonl",
        "data.val_dir=null",
        ONE_STEP,
        *words,
    )


@pytest.mark.slow
def test_trained_text_is_not_scored_when_its_file_is_gone(zoo):
    prose = write_prose("prose.jsonl", range(8))
    command(*on_prose(zoo, into("run")))
    prose.unlink()
    write_prose("mixed.jsonl", range(4, 12))
    write_prose("new.jsonl", range(8, 12))
    mixed, new = (
        command("evaluate", "run", f"data.val_dir={name}.jsonl") for name in ("mixed", "new")
    )
    assert score_in(mixed) == score_in(new)


@pytest.mark.slow
def test_text_is_split_as_it_was_for_the_base_model(zoo):
    write_prose("prose.jsonl", range(20))
    command(*on_prose(zoo, "data.val_fraction=0.1", into("first")))
    second = on_prose(zoo, "model.pretrained=first/model", "data.val_fraction=0.3", into("next"))
    refusal = command(*second, status=2)
    assert "was trained on" in refusal
    command(*second, refusal.split()[-1])
    assert summary("next")["validation_digest"] == summary("first")["validation_digest"]


@pytest.mark.slow
def test_a_base_models_text_is_not_held_out_under_another_name(zoo):
    write_prose("prose.jsonl", range(10))
    command(*on_prose(zoo, into("first")))
    write_prose("grown.jsonl", range(20))
    write_prose("new.jsonl", range(10, 20))
    second = on_prose(zoo, "model.pretrained=first/model", "data.val_fraction=0.3", into("next"))
    assert "was trained on" in command(*second, "data.train_dir=grown.jsonl", status=2)
    command(*second, "data.train_dir=new.jsonl")


@pytest.mark.slow
def test_a_run_that_trained_its_tokenizer_is_scored_without_the_training_file():
    write_prose("prose.jsonl", range(8))
    write_prose("new.jsonl", range(8, 10))
    small = "parallel=single", "compile.enabled=false", "data.tokenizer.vocab_size=300"
    command("train", "data.train_dir=prose.jsonl", *small, ONE_STEP, into("run"))
    words = "evaluate", "run", "data.val_dir=new.jsonl"
    expected = score_in(command(*words))
    Path("prose.jsonl").unlink()
    assert score_in(command(*words)) == expected
