"""Runs that the released code began, taken from the repository's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.long_run import tensors
from helpers.oracle import assert_rounding
from helpers.processes import ROOT, command, metrics
from helpers.zoo import write_rows
from safetensors.torch import load_file, save_file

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


def test_a_run_whose_tokens_and_head_have_been_corrected_resumes_with_a_notice(zoo, release):
    """The release dropped this base's own LM head, and trained on the folder's README."""
    base = shutil.copytree(zoo.folder("llama_tied"), Path("base").absolute())
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    Path("corpus").mkdir()
    Path("corpus/README.md").write_text("w1 w2 " * 40)
    Path("corpus/text.txt").write_text(" ".join(f"w{number % 60}" for number in range(900)))
    words = ["train", str(zoo.config("llama_tied")), f"model.pretrained={base}", "data.train_dir=corpus"]
    words += ["data.val_dir=null", "model.optim.lr=1e-6"]
    subprocess.run([sys.executable, "-c", SCRIPT, *words], env=os.environ | {"PYTHONPATH": str(release)}, check=True)

    output = command(*words)
    assert "Resuming after step 2" in output and "trained apart" in output
    assert "reads the data differently:\n  the files read from" in output
    [model] = Path("runs").glob("*/*/model/model.safetensors")
    trained = load_file(model)
    torch.testing.assert_close(trained["lm_head.weight"], weights["model.embed_tokens.weight"], atol=1e-4, rtol=0)
