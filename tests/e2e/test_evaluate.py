"""`evaluate` scores the weights that it names, or refuses."""

import shutil
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers.processes import command, metrics, summary
from helpers.zoo import write_rows

FROM = "exp_manager.resume_from_checkpoint"
PEFT = "model_alignment_strategy.peft"
LORA = f"{PEFT}.lora_rank=2"


@dataclass(frozen=True)
class LoraRun:
    exp_dir: Path
    folder: Path
    base_score: str  # as the console shows it
    trained_score: str


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    exp_dir = tmp_path_factory.mktemp("trained")
    settings = "model.optim.lr=0.03", "trainer.validate_first=true"
    with chdir(exp_dir):
        command("train", zoo.config("llama"), LORA, *settings, f"exp_manager.exp_dir={exp_dir}")
    [folder] = (exp_dir / "llama").iterdir()
    base, trained = (f"loss {line['val_loss']:.4f}" for line in metrics(folder, "val_loss"))
    assert base != trained
    return LoraRun(exp_dir, folder, base, trained)


def test_a_named_checkpoint_is_scored_with_its_adapter(zoo, run):
    output = command("evaluate", zoo.config("llama"), LORA, f"{FROM}={run.folder}")
    assert run.trained_score in output


@pytest.mark.parametrize(
    "other_model", [[], [LORA, f"{PEFT}.lora_alpha=4"], [LORA, "model.num_layers=2"]]
)
def test_a_checkpoint_is_not_scored_as_another_model(zoo, run, other_model):
    words = "evaluate", zoo.config("llama"), *other_model, f"{FROM}={run.folder}"
    assert "run: loomtrain evaluate" in command(*words, status=2)


def test_the_advice_of_a_refusal_scores_the_checkpoint(zoo, run):
    words = "evaluate", zoo.config("llama"), LORA, "model.rope_theta=50", f"{FROM}={run.folder}"
    advice = command(*words, status=2).partition("run: loomtrain ")[2]
    assert run.trained_score in command(*advice.split())


def test_a_runs_config_means_that_run_even_under_another_fingerprint(run):
    output = command("evaluate", run.folder / "config.yaml", "data.global_batch_size=128")
    assert run.trained_score in output


def test_a_config_without_a_run_means_its_pretrained_model(zoo, run):
    output = command("evaluate", zoo.config("llama"), f"exp_manager.exp_dir={run.exp_dir}")
    assert run.base_score in output
    assert "Scoring model.pretrained" in output
    assert f"name its directory: {run.folder.resolve()}" in output


@pytest.fixture
def moved(run):
    """The run lies in `moved` for one test, and nowhere else."""
    shutil.move(run.folder, "moved")
    yield
    shutil.move("moved", run.folder)


def test_a_moved_runs_config_means_the_run_at_its_new_place(run, moved):
    assert run.trained_score in command("evaluate", "moved/config.yaml", "seed=5")


def test_a_checkpoint_is_not_trained_on_with_another_adapter(zoo, moved):
    words = "train", zoo.config("llama"), LORA, f"{FROM}=moved", "trainer.max_steps=9"
    assert "other LoRA settings" in command(*words, f"{PEFT}.lora_bias=all", status=2)


def test_a_random_head_is_not_scored(zoo):
    base = f"model.pretrained={zoo.folder('bert_masked')}"
    assert "random weights" in command("evaluate", zoo.config("bert_classes"), base, status=2)


def test_a_validation_without_targets_has_no_score(zoo):
    special_tokens = [2, 3]  # which are never masked
    rows = write_rows(Path("rows.jsonl"), [{"input_ids": special_tokens}])
    words = (
        zoo.config("bert_masked"),
        f"data.val_dir={rows}",
        "trainer.max_steps=1",
        "exp_manager.explicit_log_dir=run",
    )
    assert "no validation example has a token to predict" in command("train", *words)
    assert metrics("run", "val_samples") == [{"global_step": 1, "val_samples": 1}]
    assert "val_loss" not in summary("run")
    assert "no score" in command("evaluate", *words, status=2)
