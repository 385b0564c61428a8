"""loomtrain's commands, from start to end on simulated GPUs."""

import re
import subprocess
import sys

import pytest
from helpers.faults import fault
from helpers.gpu_training import BF16
from helpers.layouts import layout
from helpers.long_run import tensors
from helpers.oracle import assert_identical, assert_rounding
from helpers.processes import ROOT, command, metrics, summary
from helpers.simulated import ON_GPU, command_on_gpus, run_script
from simulated_gpu.launch import environment

from loomtrain.errors import INTERRUPTED

SHORT = "trainer.max_steps=2", "trainer.log_every_n_steps=1", "data.micro_batch_size=6"


def into(folder):
    return f"exp_manager.explicit_log_dir={folder}"


def losses(folder):
    return [record["reduced_train_loss"] for record in metrics(folder)]


def test_the_script_trains_a_compiled_model_on_two_gpus_as_one_cpu_does(zoo):
    words = "train", zoo.config("llama"), *SHORT, "data.val_dir=null"
    on_gpus = ON_GPU, "trainer.devices=2", *layout(zero=3), "compile.enabled=true"
    result = run_script(2, *words, *on_gpus, into("gpu"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "The GPUs are simulated" in result.stderr
    assert summary("gpu")["graphs_compiled"] > 0

    command(*words, into("cpu"))
    assert len(losses("gpu")) == 2
    assert_rounding(losses("gpu"), losses("cpu"))
    assert_rounding(tensors("gpu/checkpoints/step-2"), tensors("cpu/checkpoints/step-2"))


def test_the_tests_that_need_a_gpu_pass_on_a_simulated_one(tmp_path):
    files = []
    for path in (ROOT / "tests").rglob("test_*.py"):
        if re.search(r"pytest\.mark\.cuda\b", path.read_text()):
            files.append(path)
    options = ["-q", "-m", "cuda and not slow", f"--basetemp={tmp_path / 'inner'}"]
    pytest_command = [sys.executable, "-m", "pytest", *options, *files]
    result = subprocess.run(pytest_command, env=environment(1), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.slow
def test_after_compiling_ahead_no_graph_is_compiled_and_the_values_are_right(zoo):
    job = zoo.config("bert_classes"), *SHORT
    on_gpus = ON_GPU, "trainer.devices=2", "compile.enabled=true", "compiler_cache_url=graphs"
    command_on_gpus(1, "compile", *job, *on_gpus)
    command_on_gpus(2, "train", *job, *on_gpus, into("gpu"))
    assert summary("gpu")["graphs_compiled"] == 0 < summary("gpu")["graphs_from_cache"]

    command("train", *job, into("cpu"))
    assert_rounding(losses("gpu"), losses("cpu"))


@pytest.mark.slow
def test_a_run_with_dropout_resumes_to_the_same_bits(zoo):
    words = "train", zoo.config("bert_masked"), ON_GPU, BF16, "parallel=dp2", "model.dropout=0.1"
    words += ("trainer.deterministic=true", *layout(recompute="full"))
    command_on_gpus(2, *words, into("unbroken"))
    stop = fault("SIGTERM", "forward", 2, rank=0)
    command_on_gpus(2, *words, stop, into("resumed"), status=INTERRUPTED)
    command_on_gpus(2, *words, into("resumed"))
    assert_identical(tensors("resumed/checkpoints/step-5"), tensors("unbroken/checkpoints/step-5"))


@pytest.mark.slow
def test_verify_passes_in_both_precisions(zoo):
    output = command_on_gpus(2, "verify", zoo.config("llama"), ON_GPU, BF16, "parallel=tp2")
    assert "Passed in bf16" in output


@pytest.mark.slow
def test_predict_generates_on_a_gpu_what_it_does_on_the_cpu(zoo):
    command("train", zoo.config("llama"), *SHORT, into("run"))
    words = "predict", "run", "--text", "w1 w2 w3", "--max-new-tokens", "6"
    on_cpu = command(*words, "trainer.accelerator=cpu")
    on_gpu = command_on_gpus(1, *words, ON_GPU, "precision=fp32")
    assert on_gpu.splitlines()[-1] == on_cpu.splitlines()[-1]
