"""A command gets the run that it asks for: no stale or mixed model, and no new run in silence."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers.faults import fault
from helpers.long_run import EVERY, KEEP, saved, tensors
from helpers.processes import Process, command, metrics, summary
from helpers.zoo import write_rows

from loomtrain import cli
from loomtrain.errors import INTERRUPTED
from loomtrain.resolve import defaults

FROM = "exp_manager.resume_from_checkpoint"
RUN = "exp_manager.explicit_log_dir=run"
QUICK = "compile.enabled=false", "precision=fp32", "exp_manager.create_tensorboard_logger=false"
TASK = """
import dataclasses
import loomtrain
import factor

class Scaled(loomtrain.Classification):
    def loss(self, outputs, batch):
        loss = super().loss(outputs, batch)
        return dataclasses.replace(loss, total=loss.total * factor.FACTOR)
"""


def without_recipe(zoo, *more):
    rows = write_rows(Path("rows.jsonl"), zoo.rows("llama"))
    return (
        "train",
        f"model.pretrained={zoo.folder('llama')}",
        f"data.train_dir={rows}",
        *QUICK,
        *more,
    )


def advice(output, after):
    """Return the words that a message puts after that text, on its line."""
    [line] = [line for line in output.splitlines() if after in line]
    return line.partition(after)[2].split()


def logged(run, key):
    return [step[key] for step in metrics(run)]


def only_run():
    [run] = Path("runs").glob("*/*")
    return run


def test_start_up_says_how_the_run_will_train(zoo):
    lora = "model_alignment_strategy.peft.lora_rank=2"
    output = command(*without_recipe(zoo, lora, "trainer.max_steps=17"))
    # Four layers, in which rank 2 adapts 32 -> 32 twice, 32 -> 16 twice, and 32 <-> 48 three times.
    trained = 4 * 2 * (2 * 64 + 2 * 48 + 3 * 80)
    assert f"LoRA of rank 2 adapts all-linear: {trained:,} parameters train" in output
    schedule = "adamw is 0.0002: warm-up until step 1, then linear decay."
    assert f"{schedule} Gradients are clipped at 1.0" in output


def test_a_trial_is_not_continued_under_another_schedule_unless_the_user_asks(zoo):
    words = without_recipe(zoo)
    command(*words, "trainer.max_steps=2")
    trial = only_run()
    refusal = command(*words, status=2)

    command(*words, *advice(refusal, "To start a new run, add "))
    command(*words, "exp_manager.explicit_log_dir=fresh")
    assert logged(f"{trial}-2", "reduced_train_loss") == logged("fresh", "reduced_train_loss")

    assert "Resuming after step 2" in command(*words, *advice(refusal, "all the same, add "))
    assert summary(trial)["global_step"] == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("trainer.max_steps=1", "has trained for longer"),
        ("precision=mixed_precision", "has finished in fp32"),
        ("data.val_dir=other.jsonl", "its scores do not answer this command"),
    ],
)
def test_a_finished_run_is_not_passed_off_as_another(zoo, change, reason):
    write_rows(Path("other.jsonl"), zoo.rows("llama", seed=4))
    words = "train", zoo.config("llama"), RUN, "trainer.max_steps=2"
    command(*words)
    assert reason in command(*words, change, status=2)


@pytest.mark.parametrize("checkpoints", ["true", "false"])
def test_an_edited_architecture_stops_the_run(zoo, checkpoints):
    base = shutil.copytree(zoo.folder("llama"), "base")
    words = "train", zoo.config("llama"), "model.pretrained=./base", "trainer.max_steps=1"
    words += (f"exp_manager.create_checkpoint_callback={checkpoints}",)
    command(*words)
    config = Path(base, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "gelu"}))
    assert "has changed since" in command(*words, status=2)


def test_an_edit_to_a_task_stops_the_run_unless_it_is_a_comment(zoo):
    Path("scaled.py").write_text(TASK)
    Path("factor.py").write_text("FACTOR = 1")
    task = "task._target_=scaled.py:Scaled"
    words = ["train", zoo.config("bert_classes"), task, "trainer.max_steps=1"]
    command(*words)

    Path("scaled.py").write_text(f"# A comment.\n{TASK}")
    assert "nothing to do" in command(*words)

    Path("factor.py").write_text("FACTOR = 100")
    assert "The code of your task or family has changed" in command(*words, status=2)


def with_other_defaults(words):
    defaults._WARMUP_RATIO = 0.5
    defaults._learning_rate = lambda config: 0.5
    defaults._epochs = lambda config: 7
    return cli.main([str(word) for word in words])


def test_a_run_keeps_its_defaults_when_a_later_version_has_others(zoo):
    words = without_recipe(zoo)
    command(*words, "exp_manager.explicit_log_dir=unbroken")
    command(*words, fault("SIGTERM", "forward", 2, rank=0), status=INTERRUPTED)
    result = Process(with_other_defaults, words).wait()
    assert result.status == 0, result.output
    assert logged(only_run(), "lr") == logged("unbroken", "lr")


def test_a_run_is_found_when_its_inputs_have_moved(zoo):
    Path("old").mkdir()
    shutil.copytree(zoo.folder("llama"), "old/base")
    write_rows(Path("old/rows.jsonl"), zoo.rows("llama"))
    words = "train", zoo.config("llama"), "model_alignment_strategy.peft.lora_rank=1"
    command(
        *words,
        "model.pretrained=./old/base",
        "data.train_dir=old/rows.jsonl",
        "trainer.max_steps=2",
    )
    shutil.move("old", "new")
    shutil.move("new/base", "new/renamed")
    moved = *words, "model.pretrained=./new/renamed", "data.train_dir=new/rows.jsonl"

    assert "Resuming after step 2" in command(*moved)
    assert "nothing to do" in command(*moved)
    command("export", only_run(), "out")


def test_a_run_whose_checkpoints_are_elsewhere_can_be_forked_by_its_directory(zoo):
    words = "train", zoo.config("llama")
    command(*words, RUN, "exp_manager.checkpoint_dir=elsewhere", "trainer.max_steps=2")
    assert "Resuming after step 2" in command(*words, f"{FROM}=run")


def train_tagger(zoo, tags, *more, status=0):
    rows = []
    for index in range(12):
        rows.append({"tokens": [f"w{index}", "w1"], "tags": [tags[index % len(tags)], tags[0]]})
    return command(
        "train",
        zoo.config("bert+tags"),
        f"data.train_dir={write_rows(Path(f'{tags[0]}.jsonl'), rows)}",
        "data.val_dir=null",
        "data.label_column=tags",
        "trainer.max_steps=1",
        *more,
        status=status,
    )


@pytest.mark.parametrize("tags", [["a", "b", "c", "d", "e"], ["x", "y", "z"]])
def test_a_tagger_gets_a_new_head_for_other_tags(zoo, tags):
    train_tagger(zoo, ["p", "q", "r"], RUN, "model.optim.lr=0.1")

    from_it = [f"{FROM}=run", "model.optim.lr=0", "exp_manager.explicit_log_dir=second"]
    refusal = train_tagger(zoo, tags, *from_it, "trainer.max_steps=2", status=2)
    assert "weight_init_only=true" in refusal
    train_tagger(zoo, tags, *from_it, "model.weight_init_only=true")
    train_tagger(zoo, tags, "model.optim.lr=0", "exp_manager.explicit_log_dir=anew")

    first = tensors("run/checkpoints/step-1")
    second = tensors("second/checkpoints/step-1")
    anew = tensors("anew/checkpoints/step-1")
    head = "weights/head.token_classifier.weight"
    body = "weights/blocks.0.query.weight"
    assert torch.equal(second[head], anew[head])
    assert torch.equal(second[body], first[body])


def test_the_best_checkpoint_stays_beside_the_two_newest(zoo):
    # The labels are random, so the run overfits.
    command(
        "train",
        zoo.config("bert_classes"),
        "trainer.max_steps=14",
        "trainer.val_check_interval=1",
        "model.optim.lr=3e-3",
        f"{EVERY}=2",
        RUN,
    )
    best = min(metrics("run", "val_loss"), key=lambda line: line["val_loss"])["global_step"]
    assert best < 12
    assert set(saved()) == {f"step-{best}", "step-12", "step-14"}


def test_pruning_touches_nothing_that_the_run_did_not_write(zoo):
    words = ["train", zoo.config("llama"), f"{EVERY}=1", "trainer.max_steps=7", "data.val_dir=null"]
    command(*words, "exp_manager.explicit_log_dir=other", "seed=1", f"{KEEP}=-1")
    command(*words, RUN, fault("SIGTERM", "forward", 4, rank=0), status=INTERRUPTED)
    Path("run/checkpoints/step-3/notes.txt").write_text("the user's")
    shutil.copytree("other/checkpoints/step-1", "run/checkpoints/step-1")
    Path("run/checkpoints/step-2").symlink_to(Path("other/checkpoints/step-2").absolute())

    command(*words, RUN)
    assert saved() == ["step-1", "step-2", "step-3", "step-6", "step-7"]
    assert Path("run/checkpoints/step-3/notes.txt").read_text() == "the user's"
    command("export", "other/checkpoints/step-2", "out")


@pytest.mark.parametrize("limit", ["trainer.limit_val_batches=1", "data.dev_choose_samples=12"])
def test_evaluate_scores_all_of_the_file_that_it_is_given(zoo, limit):
    command("train", zoo.config("bert_classes"), RUN, "trainer.max_steps=1", limit)
    test = write_rows(Path("held.jsonl"), zoo.rows("bert_classes", 50, seed=7))
    assert "(50 examples)" in command("evaluate", "run", f"data.val_dir={test}")


def test_evaluate_never_holds_out_rows_of_a_run_that_trained_on_all_of_them(zoo):
    command("train", zoo.config("llama"), RUN, "trainer.max_steps=1", "data.val_dir=null")
    assert "was trained on" in command("evaluate", "run", "data.val_fraction=0.2", status=2)


def test_evaluate_scores_the_same_held_out_rows_after_the_file_is_edited(zoo):
    rows = zoo.rows("bert_classes", 60)
    data = write_rows(Path("rows.jsonl"), rows)
    command(
        "train",
        zoo.config("bert_classes"),
        RUN,
        f"data.train_dir={data}",
        "data.val_dir=null",
        "data.val_fraction=0.2",
    )
    write_rows(data, [*zoo.rows("bert_classes", 9, seed=5), *reversed(rows)])
    assert f"loss {summary('run')['val_loss']:.4f}" in command("evaluate", "run", "seed=1")


def test_continuing_a_finished_run_keeps_its_checkpoint_in_a_folder_elsewhere(zoo):
    words = without_recipe(zoo, "exp_manager.checkpoint_dir=elsewhere", f"{EVERY}=1")
    command(*words, "trainer.max_steps=2")
    refusal = command(*words, "trainer.max_steps=6", status=2)
    command(*words, "trainer.max_steps=6", *advice(refusal, "all the same, add "))

    kept = sorted(path.name for path in Path("elsewhere").glob("step-*"))
    assert kept == ["step-2", "step-5", "step-6"]
    assert (only_run() / "model-step-2").is_dir()


def test_dpo_keeps_its_reference_when_it_is_continued_on_edited_pairs(zoo):
    pairs = [
        {"prompt": f"w{number}", "chosen": " w1 w2", "rejected": " w3 w4"} for number in range(24)
    ]
    data = write_rows(Path("pairs.jsonl"), pairs)
    dpo = ["dpo={}", f"data.train_dir={data}", "data.val_dir=null"]
    words = ["train", zoo.config("llama"), *dpo, RUN]
    command(*words, "trainer.max_steps=4")

    write_rows(data, pairs[1:])
    refusal = command(*words, status=2)
    command(*words, *advice(refusal, "all the same, add "))
    # With the weights of step 4 as the reference, the loss would be ln 2 again.
    at_step_4, at_step_5 = logged("run", "reduced_train_loss")[3:]
    assert at_step_5 < at_step_4 < 0.69


def first_loss_of_regression(zoo, name, targets, *more):
    rows = [{"text": f"w{index}", "label": target} for index, target in enumerate(targets)]
    command(
        "train",
        zoo.config("bert_masked"),
        "task=regression",
        f"data.train_dir={write_rows(Path(f'{name}.jsonl'), rows)}",
        "data.val_dir=null",
        "trainer.max_steps=1",
        f"exp_manager.explicit_log_dir={name}",
        *more,
    )
    return metrics(name)[0]["reduced_train_loss"]


@pytest.mark.parametrize("targets", [[1, 2, 3, 4] * 3, range(9_250_000, 9_310_000, 5000)])
def test_a_regression_from_another_runs_weights_scales_its_own_targets(zoo, targets):
    first_loss_of_regression(zoo, "prices", range(250_000, 310_000, 5000))
    from_checkpoint = [f"{FROM}=prices", "model.weight_init_only=true"]
    assert first_loss_of_regression(zoo, "forked", targets, *from_checkpoint) < 5
    assert first_loss_of_regression(zoo, "loaded", targets, "model.pretrained=prices/model") < 5


def test_evaluate_finds_a_run_that_held_rows_out_when_it_is_given_other_data(zoo):
    _train, *words = without_recipe(zoo, "data.val_fraction=0.2")
    command("train", *words)
    unseen = write_rows(Path("unseen.jsonl"), zoo.rows("llama", seed=3))
    output = command("evaluate", *words, f"data.val_dir={unseen}")
    assert f"Scoring the checkpoint {only_run().resolve()}" in output


def test_a_new_run_names_the_unfinished_one_that_it_does_not_resume(zoo):
    command(*without_recipe(zoo, fault("SIGTERM", "forward", 1, rank=0)), status=INTERRUPTED)
    output = command(*without_recipe(zoo, "seed=1"))
    assert "which differs in seed" in output

    resume_it = advice(output, "run: loomtrain ")
    assert "Resuming after step 1" in command(*resume_it, "trainer.callbacks=[]")


def test_rows_that_were_moved_from_training_to_validation_are_not_scored_as_unseen(zoo):
    rows = zoo.rows("bert_classes", 40)
    train = write_rows(Path("a.jsonl"), rows[:30])
    validation = write_rows(Path("b.jsonl"), rows[30:])
    data = [f"data.train_dir={train}", f"data.val_dir={validation}"]
    words = ["train", zoo.config("bert_classes"), *data, RUN]
    command(*words, "trainer.max_steps=1")

    write_rows(train, rows[:20])
    write_rows(validation, rows[20:])
    output = command("evaluate", "run")
    assert f"loss {summary('run')['val_loss']:.4f}" in output
    assert "(10 examples)" in output


def test_evaluate_scores_a_named_file_without_the_runs_training_data(zoo):
    data = write_rows(Path("rows.jsonl"), zoo.rows("llama"))
    command("train", zoo.config("llama"), RUN, f"data.train_dir={data}", "trainer.max_steps=1")
    data.unlink()
    unseen = write_rows(Path("unseen.jsonl"), zoo.rows("llama", 7, seed=3))
    assert "(7 examples)" in command("evaluate", "run", f"data.val_dir={unseen}")


def test_early_stopping_validates_after_each_epoch_unless_it_is_told_when(zoo):
    command(
        "train",
        zoo.config("bert_classes"),
        RUN,
        "trainer.max_steps=7",
        "trainer.early_stopping_patience=9",
    )
    assert [line["global_step"] for line in metrics("run", "val_loss")] == [3, 6, 7]
