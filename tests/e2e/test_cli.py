"""What the command says before anything is trained."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers.processes import command

from loomtrain import cli
from loomtrain.config.compose import CONF

TP = "distributed_strategy.tensor_model_parallel_size"
PP = "distributed_strategy.pipeline_model_parallel_size"
WITHOUT_TORCH = """
import sys
from loomtrain.cli import main
status = main()
assert "torch" not in sys.modules
sys.exit(status)
"""


def test_all_mistakes_are_reported_at_once_before_torch_is_imported():
    Path("empty.txt").touch()
    mistakes = {
        "trainer.max_stepz=5": "Did you mean trainer.max_steps?",
        "max_epochs=5": "Did you mean trainer.max_epochs?",
        "model.optim.lr=fast": "Give a number (0 or more)",
        "model.dropout=1.5": "below 1",
        "precision.type=fp23": "Did you mean fp32?",
        "trainer.deterministic=3": "true or false",
        "optim=sdg": "Did you mean optim=sgd?",
        "data.train_dir=nowhere.txt": "does not exist",
        "data.val_dir=empty.txt": "is empty",
        "distributed_strategy.zero_stage=4": "3",
    }
    words = [sys.executable, "-c", WITHOUT_TORCH, "train", *mistakes]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert "10 problems" in result.stderr

    for mistake, fix in mistakes.items():
        key, value = mistake.split("=")
        about_key = [line for line in result.stderr.splitlines() if f"{key}=" in line]
        assert any(value in line and fix in line for line in about_key), mistake
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (
            f"trainer.devices=4 model.num_attention_heads=6 model.hidden_size=96 {TP}=4",
            ["=4 cannot split", "6 heads", f"DP2 x TP2: {TP}=2 {PP}=1"],
        ),
        (f"trainer.devices=8 {PP}=8", ["8 stages of 4 layers", f"DP2 x PP4: {TP}=1 {PP}=4"]),
        (f"trainer.devices=6 {TP}=4", ["the 6 ranks", f"TP2 x PP3: {TP}=2 {PP}=3"]),
        ("parallel=pp2 model.pipeline_cuts=[3]", ["does not split 4 layers"]),
        ("model.model_config.attention_dropout=1.5", ["attention_dropout is 1.5"]),
        ("trainer.num_nodes=2", ["no launcher"]),
        ("task=masked_lm", ["does not suit a llama"]),
        ("trainer.accelerator=cuda", ["trainer.accelerator=cpu"]),
        (
            "trainer.max_time=soon trainer.val_check_interval=2.5",
            ["DD:HH:MM:SS", "a fraction above 1"],
        ),
        ("trainer.callbacks=[{_target_:no.Such}]", ["trainer.callbacks has no.Such"]),
        ("trainer=5 seed=1,2 name", ["is a section", "several values", "has no value"]),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(overrides, said):
    output = command("train", *overrides.split(), status=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert all(output.count(words) == 1 for words in said), output


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_shows_how_to_begin(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(words)
    output = capsys.readouterr().out
    assert "\n  loomtrain train smollm2_135m " in output
    for recipe in CONF.glob("*.yaml"):
        assert f"\n  {recipe.stem} " in output


def test_every_command_of_the_manual_exists():
    manual = (CONF.parent / "docs/commands.md").read_text()
    table = manual.partition("| command | what it does |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)", table, re.M)) == set(cli.COMMANDS)


def test_cfg_job_prints_the_config_that_the_environment_chose(zoo):
    environment = {"CONF_FILE": str(zoo.config("llama")), "TRAIN_ITERS": "77"}
    printed = yaml.safe_load(command("train", "seed=9", "--cfg", "job", env=environment))
    assert (printed["name"], printed["seed"], printed["trainer"]["max_steps"]) == ("llama", 9, 77)
