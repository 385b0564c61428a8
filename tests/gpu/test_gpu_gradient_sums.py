"""Gradients that kernels add straight to their sums, where features meet that could lose one."""

from functools import cache

import pytest
import torch
from helpers.gpu_training import UNCLIPPED, assert_same, train, train_on_gpus
from helpers.layouts import LORA, dpo, layout
from helpers.one_device import run_of
from helpers.oracle import assert_identical
from helpers.simulated import ON_GPU, on_gpus

pytestmark = pytest.mark.slow

COMPILED = "compile.enabled=true"

# The CPU's results for these are compared with `transformers` and PEFT in tests/distributed/.
JOBS = {
    "tied": lambda zoo: (zoo.config("llama_tied"),),
    "LoRA": lambda zoo: (zoo.config("llama_tied"), *LORA),
    "DPO": dpo,  # its second batch leaves a rank without a pair
    "experts": lambda zoo: (zoo.config("mixtral_aligned"),),
    "BERT": lambda zoo: (zoo.config("bert_masked"),),
}
CASES = [
    ("tied", layout(zero=2, recompute="selective", micro=1)),
    ("LoRA", layout(zero=3, recompute="full")),
    ("LoRA", layout(tp=2)),
    ("LoRA", layout(pp=2)),
    ("DPO", layout(zero=1)),
    ("DPO", layout(zero=3, recompute="full")),
    ("DPO", layout(pp=2)),
    ("experts", layout(zero=3, recompute="full")),
    ("experts", layout(ep=2, recompute="full")),
    ("BERT", layout(zero=3)),
    ("LoRA", (*layout(zero=3, recompute="full"), COMPILED)),
]


@cache
def on_two_gpus(zoo):
    jobs = [(*JOBS[name](zoo), UNCLIPPED, *split) for name, split in CASES]
    return dict(zip(CASES, train_on_gpus(2, jobs), strict=True))


@cache
def on_the_cpu(zoo, name):
    return train(run_of(*JOBS[name](zoo), UNCLIPPED))


@pytest.mark.parametrize(("name", "split"), CASES)
def test_two_gpus_get_the_gradients_of_one_cpu(zoo, name, split):
    assert_same(on_two_gpus(zoo)[name, split], on_the_cpu(zoo, name))


def weights_after_two_steps(words, skips_one_between):
    run = run_of(*words, ON_GPU)
    run.buckets.load_params(run.read_initial_weights)
    run.train_step.run(run.training_batch(0), 0, 1e-2)
    if skips_one_between:
        hook = run.model.blocks["0"].register_forward_hook(lambda *call: call[-1] * torch.inf)
        run.train_step.run(run.training_batch(2), 2, 1e-2)
        hook.remove()
    run.train_step.run(run.training_batch(1), 1, 1e-2)
    return {str(index): bucket.master.cpu() for index, bucket in enumerate(run.buckets.all)}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_skipped_step_leaves_no_trace(zoo, optimizer):
    words = zoo.config("llama_tied"), f"model.optim.name={optimizer}"
    found = on_gpus(1, weights_after_two_steps, words, True)
    assert_identical(found, on_gpus(1, weights_after_two_steps, words, False))
