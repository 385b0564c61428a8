"""A task from the user's own file: the example, each head, and the usual mistakes."""

import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from helpers.one_device import gradients_of, inputs_of, run_of
from helpers.oracle import assert_rounding
from helpers.predicting import cells, predicted
from helpers.prepared import notice
from helpers.processes import ROOT, command, summary
from helpers.zoo import load, write_rows

from loomtrain import UserError, load_config
from loomtrain.run.spec import make_run_spec

REVIEWS = ROOT / "examples/reviews.csv"
EXAMPLE = (
    ROOT / "examples/ordinal.yaml",
    f"data.train_dir={REVIEWS}",
    "precision=fp32",
    "model.num_layers=2",
    "compile.enabled=false",
)
HEADER = """
import dataclasses, torch
from torch.nn.functional import cross_entropy, logsigmoid
from loomtrain import IGNORE, Classification, CustomTask, Head, Loss, Metric, Sequence

class Sound(CustomTask):
    head, outputs = Head.CLASSIFICATION, ["no", "yes"]
    def example(self, row):
        return self.text(row["text"], label=row["label"])
    def loss(self, outputs, batch):
        return Loss.of(batch, cross_entropy(outputs, batch.labels, reduction="none"))
"""
ROWS = [
    {"text": " ".join(f"w{n}" for n in range(size, 2 * size)), "label": size % 2}
    for size in range(1, 8)
]


def own(zoo, body, base="Sound", file="mine.py"):
    """Write a task with that body, and return the words of a config that trains it."""
    indented = textwrap.indent(textwrap.dedent(body), "    ")
    Path(file).write_text(f"{HEADER}\nclass Mine({base}):\n{indented}\n")
    return (
        zoo.config("llama"),
        f"task={{_target_:'{file}:Mine'}}",
        "trainer.gradient_clip_val=null",
        f"data.train_dir={write_rows(Path('rows.jsonl'), ROWS)}",
        "data.val_dir=null",
    )


def returning(loss):
    """Return the code of a method `loss`, whose result may use `each` and `real`."""
    lines = [
        "def loss(self, outputs, batch):",
        "each = cross_entropy(outputs, batch.labels, reduction='none')",
        "real = batch.labels != IGNORE",
        f"return {loss}",
    ]
    return "\n    ".join(lines)


def giving(example):
    """Return the code of a method `example`."""
    return f"def example(self, row):\n    return {example}"


def test_the_docs_show_the_example():
    _, _, code = (ROOT / "examples/ordinal.py").read_text().split("\n", 2)
    assert code in (ROOT / "docs/extending.md").read_text()


def test_the_example_verifies():
    assert "Passed" in command("verify", *EXAMPLE, "parallel=tp2_pp2")


def test_the_example_exports_a_model_with_its_scores():
    output = command(
        "train",
        *EXAMPLE,
        f"data.val_dir={REVIEWS}",
        "data.score_trained_rows=true",
        "exp_manager.checkpoint_callback_params.monitor=val_error",
        "exp_manager.explicit_log_dir=run",
        "trainer.max_steps=5",
    )
    assert "mean error in stars" in output

    classify = transformers.pipeline(
        "text-classification", "run/model", top_k=None, function_to_apply="none"
    )
    rows = [line.split(",") for line in REVIEWS.read_text().splitlines()[1:]]
    errors = []
    for answers, (_, stars) in zip(classify([text for text, _ in rows]), rows, strict=True):
        guess = 1 + len([answer for answer in answers if answer["score"] > 0])
        errors.append(abs(guess - int(stars)))
    assert summary("run")["val_error"] == pytest.approx(sum(errors) / len(errors))

    # `predict` names each question that the model answers with yes.
    predictions = cells(predicted("run", REVIEWS), "prediction")
    guesses = [1 + len(answered_yes) for answered_yes in predictions]
    assert [abs(guess - int(row[1])) for guess, row in zip(guesses, rows, strict=True)] == errors


@pytest.mark.parametrize(
    ("body", "problem_type"),
    [
        ("pass", "single_label_classification"),
        ("target_size = 1\n" + giving("self.text(row['text'], targets=[0.5])"), "regression"),
        ("problem_type = 'multi_label_classification'", "multi_label_classification"),
    ],
    ids=["labels", "targets", "declared"],
)
def test_the_model_says_what_its_outputs_mean(zoo, body, problem_type):
    assert inputs_of(*own(zoo, body)).architecture.hf["problem_type"] == problem_type


FOCAL = """
def example(self, row):
    tokens = self.tokenizer.hf(row["text"])["input_ids"]
    return None if len(tokens) == 3 else Sequence(tokens, [*tokens[1:], IGNORE])
def loss(self, outputs, batch):
    scores = outputs.log_probabilities(batch.labels)
    return Loss.of(batch, -((1 - scores.exp()) ** 2) * scores)
"""


def test_a_skipped_row_is_named(zoo):
    spec = inputs_of(*own(zoo, FOCAL, "CustomTask"))
    assert "rows.jsonl, line 1 is skipped" in notice(spec, "skipped-by-task")


def test_a_loss_over_the_vocabulary_has_the_gradients_of_plain_torch(zoo):
    run = run_of(*own(zoo, FOCAL, "CustomTask"))
    model = load("llama", zoo.folder("llama"))
    by_row = []
    for row in ROWS[1:]:
        tokens = torch.tensor(run.spec.tokenizer.hf(row["text"])["input_ids"])
        probabilities = model(tokens[None]).logits[0, :-1].softmax(1)
        by_row.append(probabilities.gather(1, tokens[1:, None]))
    chances = torch.cat(by_row)
    loss = (-((1 - chances) ** 2) * chances.log()).mean()
    loss.backward()

    stats, gradients = gradients_of(run)
    assert_rounding(stats.loss, loss.item())
    assert_rounding(gradients, {name: weight.grad for name, weight in model.named_parameters()})


PAIRS = """
outputs, sequences_in_example, metrics = ["score"], 2, {"won": Metric("won", "max")}
def example(self, row):
    return [self.text(row["text"]), self.text("w1", row["text"])]
def loss(self, outputs, batch):
    pairs = len(outputs) // 2
    margins, real = outputs[0 : 2 * pairs : 2, 0] - outputs[1::2, 0], batch.labels[1::2] != IGNORE
    won = ((margins > 0) * real).sum()
    return Loss(-(logsigmoid(margins) * real).sum(), real.sum(), {"won": won})
"""
TOKENS = """
head, outputs, target_size = Head.TOKEN_CLASSIFICATION, ["a", "b"], 2
def example(self, row):
    tokens = self.tokenizer.hf(row["text"])["input_ids"]
    targets = [[token / 9, -1] for token in tokens[1:]]
    return Sequence(tokens, [IGNORE] + [0] * len(targets), targets=targets)
def loss(self, outputs, batch):
    return Loss.of(batch, (outputs - batch.targets).square().sum(1))
"""
SMOOTHED = """
def loss(self, outputs, batch):
    total = cross_entropy(outputs.float(), batch.labels, label_smoothing=0.1, reduction="sum")
    return dataclasses.replace(super().loss(outputs, batch), total=total)
"""


@pytest.mark.parametrize(
    ("body", "base"),
    [(PAIRS, "Sound"), (TOKENS, "Sound"), (SMOOTHED, "Classification")],
    ids=["pairs", "tokens", "smoothed"],
)
def test_a_task_does_not_depend_on_the_micro_batch_or_its_padding(zoo, body, base):
    words = *own(zoo, body, base), "model.dropout=0"
    whole, whole_gradients = gradients_of(run_of(*words, "data.micro_batch_size=12"))
    padded_run = run_of(*words, "data.micro_batch_size=3", "trainer.portable=true")
    padded, padded_gradients = gradients_of(padded_run)
    assert_rounding(padded.loss, whole.loss)
    assert_rounding(padded_gradients, whole_gradients)


def test_an_edit_to_the_task_is_not_hidden_by_the_cache(zoo):
    """The edit changes only a row that comes after those whose examples are in the cache's key."""
    for label in (0, 1):
        body = giving(f"self.text('w1', label={label} * row['label'])")
        words = own(zoo, body, file=f"mine{label}.py")
        write_rows(Path("rows.jsonl"), [{"label": 0}] * 70 + [{"label": 1}])
        assert inputs_of(*words).data.train[70]["labels"].max() == label


@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        (giving("self.text(row['text'], label=len(self.config.data.class_weights) - 1)"), True),
        (returning("Loss.of(batch, each * self.config.data.class_weights[0])"), True),
        ("pass  # data.class_weights is only mentioned", False),
    ],
    ids=["in example", "in loss", "in a comment"],
)
def test_a_setting_is_said_to_have_no_effect_unless_the_task_reads_it(zoo, body, is_read):
    words = own(zoo, body)
    for _ in ("read", "cached"):
        notices = inputs_of(*words, "data.class_weights=[1,2]").notices
        assert any("data.class_weights" in notice.text for notice in notices) != is_read


def test_a_preview_calls_no_setting_unused_that_the_loss_may_read(zoo):
    path, *words = own(zoo, returning("Loss.of(batch, each * self.config.data.class_weights[0])"))
    config = load_config(path, [*words, "data.class_weights=[1,2]"])
    notices = make_run_spec(config, with_weights=False).notices
    assert not any("data.class_weights" in notice.text for notice in notices)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            returning("Loss(cross_entropy(outputs, batch.labels), real.sum())"),
            "the total of 4 examples is not the sum",
        ),
        (returning("Loss.of(batch, each.mean())"), "reduction='none'"),
        (
            returning("Loss.of(batch, (outputs @ outputs.T).logsumexp(1))"),
            "let no example affect another",
        ),
        (
            returning("Loss(each.sum(), torch.tensor(len(each)))"),
            "the count changes when the micro-batch is padded",
        ),
        (returning("each.sum()"), "returns a Tensor. Return Loss.of"),
        (returning("Loss(each.sum(), len(each))"), "'count' with the type int"),
        (returning("Loss.of(batch, each.detach())"), "has no gradient"),
        (returning("Loss.of(batch, each, hits=each)"), "'hits', which is not declared"),
        ("metrics = {'hits': Metric('hits', 'max')}", "no 'hits', which is declared"),
        (
            "def compute_metrics(self, loss):\n    return {'f1': 1.0}",
            "computes the metric 'f1', but does not declare",
        ),
        ("metrics = ['hits']", "`metrics` must be like"),
        ("outputs = ()", "must name each logit"),
        ("def __init__(self, *args):\n    pass", "begin with super().__init__(*args)"),
        ("def __init__(self, *args, margin):\n    pass", "argument: 'margin'"),
        (returning("1 / 0"), 'mine.py", line 17, in loss\n    return 1 / 0'),
        (giving("row['stars']"), "rows.jsonl, line 1, which has the columns text, label:\n  File"),
        (giving("row"), "gave a dict. Return a Sequence"),
        (giving("self.text('w1', label=0.5)"), "a whole number as its label"),
        (giving("self.text('w1', targets=[0.5])"), "1 targets for 1 labels. Set target_size"),
        (giving("[self.text('w1')] * 2"), "Set sequences_in_example"),
        (giving("Sequence([5] * 20, [0] * 20)"), "1 to self.seq_length=19"),
        (giving("None"), "None for every row"),
        (
            "head = Head.LM\n"
            + giving("Sequence([5, 6, 7], [5, 6, 7])")
            + "\ndef loss(self, outputs, batch):\n"
            + "    return Loss.of(batch, -outputs.log_probabilities(batch.labels))",
            "Labels are not shifted",
        ),
    ],
    ids=len,
)
def test_a_usual_mistake_is_named_before_any_weights_load(zoo, body, said):
    with pytest.raises(UserError) as error:
        inputs_of(*own(zoo, body))
    assert said in str(error.value)
