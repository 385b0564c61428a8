"""A run's results survive what goes wrong with its files, its callbacks and its disk."""

import json
import shutil
from pathlib import Path

import pytest
from helpers.faults import callbacks, fault, flip_a_bit
from helpers.html_page import HtmlPage
from helpers.processes import command, metrics, summary
from helpers.zoo import write_rows

from loomtrain.errors import FAILED, INTERRUPTED

RUN = "exp_manager.explicit_log_dir=run"
KEEP = "exp_manager.checkpoint_callback_params"
BEST = "exp_manager.export_model=best"
# The labels are random, so the validation loss rises from the first steps on.
OVERFIT = "trainer.max_steps=8", "trainer.val_check_interval=2", "model.optim.lr=1e-2"


def classifier(zoo, *words):
    return "train", zoo.config("bert_classes"), RUN, *words


def stop_after(step):
    return fault("SIGTERM", "forward", step, rank=0)


def saved_steps():
    return sorted(
        int(path.name.removeprefix("step-")) for path in Path("run/checkpoints").glob("step-*")
    )


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def losses():
    return {line["global_step"]: line["val_loss"] for line in metrics("run", "val_loss")}


def test_scores_on_a_former_validation_file_displace_no_checkpoint(zoo):
    # The model has learned these, so their loss is lower than any that comes later.
    validation = write_rows(Path("val.jsonl"), zoo.rows("bert_classes"))
    ranking = f"{KEEP}.monitor=val_loss", f"{KEEP}.save_top_k=2", "data.score_trained_rows=true"
    words = classifier(zoo, *OVERFIT, *ranking, "trainer.max_steps=14", "data.val_dir=val.jsonl")
    command(*words, stop_after(7), status=INTERRUPTED)
    write_rows(validation, zoo.rows("bert_classes", 13, seed=1))
    command(*words)

    later = {step: loss for step, loss in losses().items() if step > 7}
    best_two = sorted(later, key=later.get)[:2]
    assert summary("run")["best_step"] == best_two[0]
    assert saved_steps() == sorted({*best_two, 14})


def test_a_damaged_best_checkpoint_gives_way_to_the_best_of_the_rest(zoo):
    words = classifier(zoo, *OVERFIT, BEST)
    command(*words, stop_after(5), status=INTERRUPTED)
    flip_a_bit(Path(f"run/checkpoints/step-{summary('run')['best_step']}/rank-0.bin"))

    assert "its checkpoint is corrupt" in command(*words)
    exported = summary("run")["exported_step"]
    assert exported == min((6, 8), key=losses().get)
    command("export", f"run/checkpoints/step-{exported}", "expected")
    assert weights("run/model") == weights("expected")


@pytest.mark.slow
def test_a_best_checkpoint_that_is_damaged_during_the_run_gives_way_to_the_last(zoo):
    words = classifier(zoo, *OVERFIT, BEST)
    assert "its checkpoint is corrupt" in command(*words, callbacks("helpers.faults.DamagesOldest"))
    assert summary("run")["exported_step"] == 8
    assert "nothing to do" in command(*words)


@pytest.mark.slow
def test_evaluate_scores_the_exported_model_if_the_best_checkpoint_is_damaged(zoo):
    command(*classifier(zoo, *OVERFIT, BEST))
    best = summary("run")["best_step"]
    flip_a_bit(Path(f"run/checkpoints/step-{best}/rank-0.bin"))
    assert f"step {best}: loss {losses()[best]:.4f}" in command("evaluate", "run")


def test_an_earlier_model_is_named_after_the_step_that_it_holds(zoo):
    command(*classifier(zoo, *OVERFIT, BEST))
    best = summary("run")["best_step"]
    exported = weights("run/model")
    command(*classifier(zoo, *OVERFIT, "trainer.max_steps=9"))
    assert best < 8
    assert [path.name for path in Path("run").glob("model-*")] == [f"model-step-{best}"]
    assert weights(f"run/model-step-{best}") == exported


def test_a_finished_run_writes_its_missing_report_and_adapter_again(zoo):
    words = classifier(zoo, "trainer.max_steps=1", "model_alignment_strategy.peft.lora_rank=2")
    command(*words)
    adapter = Path("run/adapter/adapter_model.safetensors").read_bytes()
    report = HtmlPage("run/report.html").texts
    shutil.rmtree("run/adapter")
    Path("run/report.html").unlink()

    command(*words)
    assert Path("run/adapter/adapter_model.safetensors").read_bytes() == adapter
    assert HtmlPage("run/report.html").texts == report


@pytest.mark.parametrize(
    ("hook", "more"),
    [
        ("on_train_end", ()),
        pytest.param("on_train_epoch_end", ("parallel=dp2",), marks=pytest.mark.slow),
        pytest.param(
            "on_train_end", (*OVERFIT, "trainer.early_stopping_patience=1"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_callback_that_fails_at_the_end_costs_no_step_and_is_called_again(zoo, hook, more):
    halving = callbacks("helpers.faults.HalvesAtTheEnd", hook=hook)
    words = classifier(zoo, "trainer.max_steps=2", halving, *more, "exp_manager.export_model=true")
    command(*words, "exp_manager.explicit_log_dir=unbroken")
    last_step = summary("unbroken")["global_step"]

    Path("fail").touch()
    command(*words, status=FAILED)
    assert last_step in saved_steps()
    Path("fail").unlink()
    assert f"Resuming after step {last_step}" in command(*words)
    assert weights("run/model") == weights("unbroken/model")


@pytest.mark.parametrize(
    "edit",
    [
        {"layer_norm_eps": 0.1},
        pytest.param({"hidden_act": "relu"}, marks=pytest.mark.slow),
        pytest.param({"classifier_dropout": 0.3}, marks=pytest.mark.slow),
    ],
)
def test_an_edited_config_of_the_base_model_stops_a_resume(zoo, edit):
    path = Path(shutil.copytree(zoo.folder("bert_classes"), "base"), "config.json")
    words = classifier(zoo, "model.pretrained=base")
    command(*words, stop_after(1), status=INTERRUPTED)
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    assert "The model has changed" in command(*words, status=2)


@pytest.mark.slow
def test_a_branch_at_another_rate_is_told_the_true_cause_of_the_jump(zoo):
    command(*classifier(zoo, stop_after(2)), status=INTERRUPTED)
    branch = "exp_manager.resume_from_checkpoint=run", "exp_manager.explicit_log_dir=branch"
    output = command(*classifier(zoo, *branch, "model.optim.lr=0.002"))
    assert "another model.optim.lr, so the learning rate jumps from 0.001 to 0.002" in output
