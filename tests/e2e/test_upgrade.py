"""Runs that the released code began, taken from the repository's history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.long_run import tensors
from helpers.oracle import assert_rounding
from helpers.processes import ROOT, command, metrics
from helpers.zoo import write_rows

RELEASE = "9d2b548"
SCRIPT = """
import os, sys, loomtrain.cli, loomtrain.lightning.session
assert loomtrain.__file__.startswith(os.environ["PYTHONPATH"])
for words in (["trainer.max_steps=2"], ["exp_manager.explicit_log_dir=unbroken"]):
    assert loomtrain.cli.main([*sys.argv[1:], *words]) == 0
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "src", "conf"], capture_output=True)
    if archive.returncode:
        pytest.skip("the clone does not have the release's commit")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


@pytest.mark.parametrize("name", ["llama", "bert_classes"])
def test_the_same_command_finds_and_resumes_a_run_of_the_release(zoo, release, name):
    words = [
        "train",
        str(zoo.config(name)),
        *zoo.from_seed(name),
        "parallel=dp2",
        "data.shuffle=true",
        "model.dropout=0.1",
    ]
    if name == "llama":
        pairs = [{"prompt": f"w{n}", "chosen": f"w{n + 1} w2", "rejected": f"w{n + 2}"} for n in range(30)]
        words += [f"data.train_dir={write_rows(Path('pairs.jsonl'), pairs)}", "data.val_dir=null"]
        words += ["model_alignment_strategy.dpo={}", "model_alignment_strategy.peft.lora_rank=2"]
    subprocess.run([sys.executable, "-c", SCRIPT, *words], env=os.environ | {"PYTHONPATH": str(release)}, check=True)

    assert "Resuming after step 2" in command(*words)
    [run] = Path("runs", name).iterdir()
    assert_rounding(tensors(run / "checkpoints/step-5"), tensors("unbroken/checkpoints/step-5"))
    assert_rounding(*([line["reduced_train_loss"] for line in metrics(each)] for each in (run, "unbroken")))
