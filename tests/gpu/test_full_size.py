"""One rank of Llama-3-8B, compiled and at full size, on a simulated H100 without values."""

import random
import subprocess
import sys

import pytest
import torch
from helpers.layouts import layout
from helpers.processes import ROOT
from helpers.simulated import ON_GPU, on_gpus
from simulated_gpu.lone_rank import lone_rank

from loomtrain import load_config
from loomtrain.engine.fake_rank import fake_batch
from loomtrain.planner.machine import named_hardware
from loomtrain.planner.planner import Planner
from loomtrain.run.spec_declared import declare_run_spec

pytestmark = pytest.mark.slow

RANKS = 8
LENGTH = 8192
ON_EIGHT_GPUS = (
    "hf_llama3_8B_config",
    ON_GPU,
    "trainer.num_nodes=1",
    f"trainer.devices={RANKS}",
    "data.train_dir=never-read",
    "data.micro_batch_size=1",
)
ZERO3 = ("parallel=zero3",)


def config_of(*overrides):
    name, *usual = ON_EIGHT_GPUS
    return load_config(name, [*usual, *overrides])


def rank_of(*overrides):
    return lone_rank(config_of(*overrides), RANKS)


def step(run, lengths):
    run.train_step.run([fake_batch(run, length) for length in lengths], 0, 1e-4)


def counts_by_micro_batches():
    from simulated_gpu.library import counts

    run = rank_of(*ZERO3)
    step(run, [LENGTH])
    found = {}
    for micro_batches in (1, 4):
        before = counts()
        step(run, [LENGTH] * micro_batches)
        found[micro_batches] = (counts() - before)._asdict()
    return found


@pytest.fixture(scope="module")
def zero3_counts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("counts"))
        return on_gpus(RANKS, counts_by_micro_batches, values=0)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_zero3_makes_a_few_collectives_for_each_block(zero3_counts, micro_batches):
    counted = zero3_counts[micro_batches]
    assert counted["compiled_launches"] > 0
    assert 2 * 32 < counted["collectives"] / micro_batches <= 130


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_the_host_waits_once_in_a_step(zero3_counts, micro_batches):
    assert zero3_counts[micro_batches]["host_waits"] == 1


def peaks_with_varying_lengths():
    run = rank_of(*ZERO3, "model_alignment_strategy.sft={}")
    assert not run.shape.fixed
    lengths = random.Random(0)
    for _ in range(16):
        step(run, [lengths.randint(LENGTH // 4, LENGTH) for _ in range(2)])
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def test_with_varying_lengths_little_more_is_reserved_than_is_allocated():
    allocated, reserved = on_gpus(RANKS, peaks_with_varying_lengths, values=0)
    print(f"{allocated / 1e9:.2f} GB allocated, {reserved / 1e9:.2f} GB reserved")
    assert reserved <= 1.05 * allocated


def allocators_peak(overrides):
    run = rank_of(*overrides)
    for _ in range(2):
        step(run, [LENGTH, LENGTH])
    return float(torch.cuda.max_memory_allocated())


@pytest.mark.parametrize(
    "overrides",
    [ZERO3, ("parallel=dp", *layout(zero=2)), ("parallel=tp8",)],
    ids=["ZeRO-3", "ZeRO-2", "TP8"],
)
def test_plan_is_within_three_percent_of_the_allocators_peak(overrides):
    peak = on_gpus(RANKS, allocators_peak, overrides, values=0)
    config = config_of(*overrides)
    planner = Planner(declare_run_spec(config), RANKS, named_hardware(config, "h100", RANKS))
    planned = planner.peak(planner.choice({}))
    print(f"{planned / 1e9:.2f} GB planned, {peak / 1e9:.2f} GB allocated")
    assert planned == pytest.approx(peak, rel=0.03)


def test_the_benchmark_counts_loomtrain_beside_its_peer():
    benchmark = [sys.executable, ROOT / "benchmarks/gpu_counts.py", "llama_1b", "--rounds=1"]
    result = subprocess.run(benchmark, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| host waits | 1 + 0 | 1 + 0 |" in result.stdout
