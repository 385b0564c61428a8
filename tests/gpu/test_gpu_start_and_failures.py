"""What a user meets first on GPUs: the driver, NCCL, the allocator, and their own imports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.nodes import new_meeting_place
from helpers.processes import run_cli, summary
from helpers.simulated import ON_GPU, command_on_gpus, on_gpus, run_script, try_on_gpus
from simulated_gpu.launch import environment

from loomtrain import load_config
from loomtrain.commands.ranks import set_up
from loomtrain.errors import FAILED, MISTAKE

pytestmark = [pytest.mark.slow, pytest.mark.network]

RUN = ("exp_manager.explicit_log_dir=run", "trainer.max_steps=1", "model.num_layers=1")
ON_TWO = (ON_GPU, "parallel=dp2", *RUN)


def test_a_rank_whose_nccl_cannot_start_is_named_with_nccls_words(zoo):
    switches = {"failing_nccl": 1, "nccl_error": "No socket interface found"}
    output = command_on_gpus(2, "train", zoo.config("llama"), *ON_TWO, status=FAILED, **switches)
    _, _, failure = output.partition("Rank 1 failed: ")
    assert "No socket interface found" in failure, output
    assert "NCCL_DEBUG=INFO" in failure
    assert "stopped responding" not in output


def test_nccl_without_memory_gets_the_advice_on_memory(zoo):
    switches = {"failing_nccl": 1, "nccl_error": "Cuda failure 2 'out of memory'"}
    output = command_on_gpus(2, "train", zoo.config("llama"), *ON_TWO, status=FAILED, **switches)
    assert "Rank 1 ran out of memory: Cuda failure 2" in output
    assert "To use less memory" in output


@pytest.mark.parametrize("accelerator", ["cuda", "auto"])
def test_an_old_driver_is_named_with_a_build_that_it_can_run(zoo, accelerator):
    words = "train", zoo.config("llama"), f"trainer.accelerator={accelerator}"
    output = command_on_gpus(1, *words, status=MISTAKE, driver=12080)
    assert "driver supports only CUDA 12.8" in output
    assert "+cu126" in output
    assert "Traceback" not in output


def without_a_c_compiler(words):
    os.environ["CC"] = "no-such-compiler"
    return run_cli(words)


@pytest.mark.parametrize(("name", "status"), [("train", 0), ("compile", FAILED)])
def test_a_missing_c_compiler_gets_one_sentence(zoo, name, status):
    words = name, zoo.config("llama"), ON_GPU, *RUN, "compile.enabled=true"
    result = try_on_gpus(1, without_a_c_compiler, [*words, "compiler_cache_url=empty"])
    assert result.status == status, result.output
    assert result.output.count("(apt install gcc python3-dev)") == 1, result.output
    assert "Traceback" not in result.output


# It is run as a script, since the allocator may read its settings when torch is imported.
GROWING_TENSORS = """
import sys
import torch
import loomtrain
from loomtrain.commands.ranks import set_up

set_up(loomtrain.load_config(sys.argv[1], ["trainer.accelerator=auto"])).setup(0, 1)
for mebibytes in range(100, 200, 5):
    torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated())
"""


def test_growing_lengths_reserve_little_more_than_the_longest_needs(zoo):
    env = environment(1) | {"SIMULATED_GPU_VALUES": "0"}
    command = [sys.executable, "-c", GROWING_TENSORS, zoo.config("llama")]
    assert float(subprocess.check_output(command, env=env)) < 1.05


def test_the_summary_has_the_reserved_bytes_too(zoo):
    command_on_gpus(1, "train", zoo.config("llama"), ON_GPU, *RUN)
    assert summary("run")["peak_reserved_bytes"] > summary("run")["peak_bytes"]


USERS_FAMILY = """
import torch
import loomtrain

{line}
MINE = loomtrain.FAMILIES["llama"].variant("mine", "Mine")
"""


@pytest.mark.parametrize("line", ["torch.cuda.is_available()", "torch.ones(1, device='cuda')"])
def test_a_users_file_may_use_cuda_as_it_is_imported(zoo, line):
    Path("mine.py").write_text(USERS_FAMILY.format(line=line))
    family = "model.family._target_=mine.py:MINE"
    result = run_script(2, "train", zoo.config("llama"), *ON_TWO, family)
    assert result.returncode == 0, result.stdout + result.stderr
    assert summary("run")["device"] == "cuda"


def gpu_after_a_look_at_the_memory(config, variables):
    """Look at it as choosing a layout does, and return the rank's GPU by index and by bus."""
    os.environ.update(variables)
    device = set_up(load_config(config, [ON_GPU]))
    device.memory(local_ranks=2)
    device.init_method("env://")
    gpu = device.setup(local_rank=1, local_ranks=2).torch_device
    return gpu.index, torch.cuda.get_device_properties(gpu).pci_bus_id


def test_under_torchrun_a_rank_has_its_gpu_first_before_a_layout_is_chosen(zoo):
    second_rank = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables = second_rank | new_meeting_place()
    assert on_gpus(2, gpu_after_a_look_at_the_memory, zoo.config("llama"), variables) == (0, 1)


def test_doctor_passes_every_kind_of_parallelism():
    words = ON_GPU, "trainer.devices=2", "compile.enabled=false"
    result = try_on_gpus(2, without_the_rates, ["doctor", *words])
    assert result.status == 0, result.output
    for name in (
        "all-to-all",
        "CP2, bf16",
        "EP2, bf16",
        "ZeRO-2, bf16",
        "ZeRO-3, bf16",
        "host time",
    ):
        assert f"{name}: " in result.output


def without_the_rates(words):
    """Their products and copies would take the CPU minutes."""
    from loomtrain.diagnostics.doctor import rates, report

    all_checks = rates.checks
    rates.checks = lambda bench: [check for check in all_checks(bench) if check.name == report.HOST]
    return run_cli(words)
