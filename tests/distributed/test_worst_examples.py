"""The summary names the validation examples with the highest loss, whatever the layout."""

from pathlib import Path

import pytest
import torch
from helpers.one_device import run_of
from helpers.processes import command, summary
from helpers.zoo import CLASSES, load, write_rows
from transformers import AutoTokenizer

from loomtrain.collectives.group import ALONE
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.worst_examples import WorstExamples
from loomtrain.run.validation_details import worst_examples_of

RUN = "exp_manager.explicit_log_dir=run"
ALIGN = "model_alignment_strategy"


def worst_in_transformers(name, folder, rows):
    """Return the ten worst of the rows, as the summary should have them."""
    model = load(name, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    examples = []
    for row in rows:
        inputs = {key: torch.tensor([ids]) for key, ids in row.items() if key != "label"}
        example = {"text": tokenizer.decode(row["input_ids"]), "label": None, "prediction": None}
        if "label" in row:
            inputs["labels"] = torch.tensor([CLASSES.index(row["label"])])
        output = model(**inputs)
        if output.loss.isnan():  # the row has no target
            continue
        if "label" in row:
            example |= {"label": row["label"], "prediction": CLASSES[output.logits.argmax()]}
        examples.append((output.loss.item(), example))
    examples.sort(key=lambda pair: -pair[0])
    return [
        example | {"loss": pytest.approx(loss, rel=1e-4), "set_name": None}
        for loss, example in examples[:10]
    ]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("bert_classes", "parallel=dp2"),
        ("llama", "parallel=cp2"),
        slow("llama", "parallel=tp2_pp2"),
        slow("llama", "trainer.portable=true"),
        slow("bert_classes", "parallel=pp2_interleaved"),
    ],
)
def test_they_are_those_that_transformers_finds(zoo, name, layout):
    rows = zoo.rows(name, 30, seed=1)
    val_dir = write_rows(Path("val.jsonl"), rows)
    command(
        "train", zoo.config(name), RUN, layout, f"data.val_dir={val_dir}", "trainer.max_steps=1"
    )
    assert summary("run")["worst_examples"] == worst_in_transformers(name, "run/model", rows)


@pytest.mark.parametrize("exported", ["best", "true"])
def test_a_run_that_was_killed_at_its_end_has_those_of_the_exported_step(zoo, exported):
    overfit = "trainer.max_steps=6", "trainer.val_check_interval=1", "model.optim.lr=1e-2"
    words = "train", zoo.config("bert_classes"), RUN, f"exp_manager.export_model={exported}"
    command(*words, *overfit)
    Path("run/summary.json").unlink()
    command(*words, *overfit)

    result = summary("run")
    assert result["best_step"] < 6
    rows = zoo.rows("bert_classes", 13, seed=1)
    assert result["worst_examples"] == worst_in_transformers("bert_classes", "run/model", rows)


def test_the_summary_names_the_model_and_the_data(zoo):
    held_out = "data.val_dir=null", "data.val_fraction=0.25"
    command("train", zoo.config("llama"), RUN, *held_out, "trainer.max_steps=1")
    result = summary("run")
    assert result["base_model"] == str(zoo.folder("llama"))
    assert result["parameters"] == load("llama", zoo.folder("llama")).num_parameters()
    assert result["train_data"] == [str(zoo.root / "llama.train.jsonl")]
    assert result["validation_data"] == ["25% of the training data"]
    assert result["seconds"] >= result["step_seconds"] - 0.1


def worst_of(zoo, name, rows, *overrides):
    """Score the rows with the initial model. Return the worst examples, and the mean loss."""
    path = write_rows(Path("rows.jsonl"), rows)
    data = f"data.train_dir={path}", f"data.val_dir={path}", "data.score_trained_rows=true"
    run = run_of(zoo.config(name), *data, *overrides)
    stats = run.train_step.evaluate(run.validation_batch(0))
    worst = WorstExamples(run.spec)
    for label_scores in stats.by_label:
        worst.add(label_scores)
    details = ValidationDetails(stats.loss_sums, worst.of_all_ranks(ALONE))
    return worst_examples_of(run.spec, details), stats.loss_sums[0] / stats.loss_sums[1]


def test_a_regression_is_shown_in_the_units_of_its_data(zoo):
    rows = [{"text": f"w{number}", "label": 2000.0 + number} for number in (1, 2, 9)]
    examples, _ = worst_of(zoo, "bert_masked", rows, "task=regression")
    assert (examples[0].text, examples[0].label) == ("w9", "2009")
    assert 1990 < float(examples[0].prediction) < 2010


def test_a_pair_of_answers_is_one_example(zoo):
    rows = [{"prompt": f"w{number} w5", "chosen": " w6", "rejected": " w7 w8"} for number in (1, 2)]
    examples, mean_loss = worst_of(zoo, "llama", rows, f"{ALIGN}.orpo.beta=0.1")
    assert sum(example.loss for example in examples) == pytest.approx(2 * mean_loss, rel=1e-5)
    chosen, rejected = examples[0].text.splitlines()
    assert "w6" in chosen and "w7 w8" in rejected


def test_each_conversation_of_a_pack_is_an_example(zoo):
    rows = [{"prompt": f"w{number}", "completion": " w6"} for number in (1, 2, 3)]
    packed, _ = worst_of(zoo, "llama", rows, f"{ALIGN}.sft.packing=true")
    alone, _ = worst_of(zoo, "llama", rows, f"{ALIGN}.sft.packing=false")
    assert len(packed) == 3
    assert [example.text for example in packed] == [example.text for example in alone]


def test_a_tagger_has_a_label_and_a_prediction_for_each_word(zoo):
    rows = [{"tokens": ["w1", "w2", "w3"], "tags": ["calm", "glad", "angry"]}]
    [example], mean_loss = worst_of(zoo, "bert+tags", rows)
    assert (example.text, example.label) == ("w1 w2 w3", "calm glad angry")
    assert len(example.prediction.split()) == 3
    assert example.loss == pytest.approx(mean_loss, rel=1e-5)


def test_a_row_without_classes_is_shown_as_such(zoo):
    rows = [{"text": "w1", "label": ["a", "b"]}, {"text": "w2", "label": []}]
    examples, _ = worst_of(zoo, "bert_masked", rows, "task=multi_label")
    assert {example.text: example.label for example in examples} == {"w1": "a, b", "w2": ""}
