"""`loomtrain verify`: it passes a sound layout, and finds planted faults."""

from pathlib import Path

import pytest
import torch
from helpers.processes import Process, command

from loomtrain import cli
from loomtrain.collectives.shared_memory import SharedMemoryCollectives
from loomtrain.parallel.bucket import Bucket
from loomtrain.parallel.param_gather import ParamGather

BF16 = "precision=mixed_precision"
TP4 = "trainer.devices=4 distributed_strategy.tensor_model_parallel_size=4"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("seed", [1, slow(2), slow(3)])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("bert_classes", "parallel=tp2"),
        slow("llama_tied", "parallel=dp2_tp2_pp2"),
        slow("llama", f"{TP4} trainer.portable=true"),
        slow("llama_biased", "parallel=tp2 model_alignment_strategy.peft.lora_rank=2"),
        slow("llama_classes", TP4),
        slow("roberta_masked", "parallel=tp2_pp2"),
        slow("bert_masked", "parallel=dp2"),
    ],
)
def test_a_sound_layout_passes_in_both_precisions(zoo, name, layout, seed):
    output = command(
        "verify", zoo.config(name), BF16, *layout.split(), f"seed={seed}", "data.shuffle=true"
    )
    assert "Passed: " in output and "Passed in bf16" in output


def test_a_sound_layout_in_three_dimensions_passes(zoo):
    words = zoo.config("llama_tied"), "parallel=dp2_tp2_pp2", "model.num_layers=2"
    output = command("verify", *words)
    assert "Passed" in output
    assert "bit-identical" in output
    assert "blocks." in output
    assert not [*Path().glob("runs"), *Path().glob(".loomtrain*")]


def without_the_sum_over_copies(words):
    Bucket.finish_reduction = Bucket.wait_for_reduction
    return cli.main(words)


def without_waiting_for_the_overlapped_gather(words):
    """Each block then runs on the other rank's weights of the step before."""
    SharedMemoryCollectives.overlaps = True
    sound = ParamGather._wait_for

    def wait_only_at_the_end(gather, buckets, *hook_arguments):
        if not hook_arguments:
            sound(gather, buckets)

    ParamGather._wait_for = wait_only_at_the_end
    return cli.main(words)


@pytest.mark.parametrize(
    ("with_fault", "layout", "named"),
    [
        (without_the_sum_over_copies, "tp2", "norm.weight"),
        (without_waiting_for_the_overlapped_gather, "dp2", "loss"),
    ],
)
def test_a_fault_is_found_in_fp32(zoo, with_fault, layout, named):
    words = ["verify", str(zoo.config("llama_tied")), f"parallel={layout}", "model.num_layers=2"]
    result = Process(with_fault, words).wait()
    assert result.status == 1, result.output
    assert "FAILED" in result.output
    assert any(named in line and "DIFFERS" in line for line in result.output.splitlines())
    assert not [*Path().glob("runs"), *Path().glob(".loomtrain*")]


def with_a_fault_in_bf16(fault, words):
    sound = Bucket.finish_reduction

    def finish(bucket):
        in_bf16 = bucket.weights.dtype == torch.bfloat16 and bucket.mesh.tp.size > 1
        if in_bf16 and fault == "dropped reduction":
            bucket.replicas = ()
        sound(bucket)
        bucket.replicas = bucket.shards[0].replicas
        for shard, gradient in zip(bucket.shards, bucket.views(bucket.gradients), strict=True):
            if in_bf16 and fault in (shard.name, "every gradient"):
                gradient *= 1.25

    Bucket.finish_reduction = finish
    return cli.main(words)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("dropped reduction", "norm.weight"),
        slow("blocks.1.value.weight", "blocks.1.value.weight"),
        ("every gradient", "gradient norm"),  # which clipping hides in the gradients themselves
    ],
)
def test_a_fault_that_only_bf16_has_is_found(zoo, fault, named):
    words = [
        "verify",
        str(zoo.config("llama_tied")),
        "parallel=tp2",
        "model.num_layers=2",
        BF16,
        "--steps=1",
    ]
    result = Process(with_a_fault_in_bf16, fault, words).wait()
    assert (
        result.status == 1 and "Passed: " in result.output and "FAILED in bf16" in result.output
    ), result.output
    assert any(named in line and "DIFFERS" in line for line in result.output.splitlines())


def with_a_kernel_that_is_wrong_in_bf16(zeroed, words):
    """It is wrong in the same way on one device and in the layout."""
    sound = Bucket.finish_reduction

    def finish(bucket):
        sound(bucket)
        for shard, gradient in zip(bucket.shards, bucket.views(bucket.gradients), strict=True):
            if bucket.weights.dtype == torch.bfloat16 and zeroed in shard.name:
                gradient.zero_()

    Bucket.finish_reduction = finish
    return cli.main(words)


@pytest.mark.parametrize("zeroed", ["blocks.", "blocks.1.value.weight"])
def test_bf16_that_is_far_off_on_one_device_too_fails(zoo, zeroed):
    words = ["verify", str(zoo.config("llama_tied")), "model.num_layers=2", BF16, "--steps=1"]
    result = Process(with_a_kernel_that_is_wrong_in_bf16, zeroed, words).wait()
    assert result.status == 1, result.output
    assert "FAILED in bf16: even one device" in result.output
    assert "Passed in bf16" not in result.output
