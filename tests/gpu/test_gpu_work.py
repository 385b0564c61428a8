"""What a step asks of a simulated GPU: few passes over memory, few waits, and the right values."""

from functools import cache

import pytest
import torch
from helpers.gpu_training import BF16, UNCLIPPED, assert_same, train, train_on_gpus
from helpers.layouts import layout
from helpers.one_device import run_of
from helpers.operator_layouts import agreement_with_fakes
from helpers.oracle import assert_rounding
from helpers.simulated import ON_GPU, command_on_gpus, on_gpus
from simulated_gpu.lone_rank import lone_rank
from torch.nn.functional import cross_entropy

from loomtrain import load_config
from loomtrain.engine.fake_rank import fake_batch
from loomtrain.kernels import grouped_mm, matmul

EXPERTS = "mixtral_aligned"
# So wide that a step's activations are nothing beside its weights.
WIDE = "model.hidden_size=1024", "model.ffn_hidden_size=2048", "model.vocab_size=8192"
TOKENS = 4


def rank_of(words, ranks):
    path, *overrides = words
    return lone_rank(load_config(path, [*overrides, ON_GPU, f"trainer.devices={ranks}"]), ranks)


def take_step(run, micro_batches):
    run.train_step.run([fake_batch(run, TOKENS)] * micro_batches, 0, 1e-3)


def bytes_for_each_weight(words, ranks):
    """Return the bytes outside products: of a step's update, and of each of its micro-batches."""
    from simulated_gpu.traffic import bytes_moved

    run = rank_of(words, ranks)
    take_step(run, 1)
    totals = []
    for micro_batches in (1, 2):
        with bytes_moved() as moved:
            take_step(run, micro_batches)
        totals.append(sum(moved.values()) / run.parameters)
    micro_batch = totals[1] - totals[0]
    return {"update": totals[0] - micro_batch, "micro-batch": micro_batch}


@cache
def traffic_of(zoo, model, ranks, *overrides):
    words = zoo.config(model), *zoo.from_seed(model), *WIDE, BF16, *overrides
    return on_gpus(ranks, bytes_for_each_weight, words, ranks, values=0)


@pytest.mark.parametrize("model", ["llama", "llama_tied"])
def test_a_micro_batch_makes_no_pass_over_the_gradients(zoo, model):
    # To add a gradient in bf16 to its sum would move 10 bytes.
    assert traffic_of(zoo, model, 1)["micro-batch"] < 0.5


def test_under_zero3_a_micro_batch_passes_only_over_the_ranks_own_part(zoo):
    own_part = (2 * (4 + 2) + 3 * 4) / 8  # two roundings for a gather, and adding the gradient
    zeros_for_the_embedding = 4 / 4  # it has less than a quarter of the weights
    moved = traffic_of(zoo, "llama", 8, *layout(zero=3))["micro-batch"]
    assert moved < own_part + zeros_for_the_embedding


def test_the_update_makes_no_pass_of_its_own_to_scale_the_gradients(zoo):
    norm = 4
    adamw = 4 * (4 + 4)  # it reads and writes weights, gradients and both moments
    rounding = 4 + 2
    moved = traffic_of(zoo, "llama_tied", 1)["update"]
    assert moved == pytest.approx(norm + adamw + rounding, abs=1)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "adamw_fp32OptState"])
def test_an_update_that_scales_in_passing_clips_as_the_cpu_does(zoo, optimizer):
    clipped = "trainer.gradient_clip_val=0.01", "model.optim.lr=0.05"
    job = zoo.config("llama"), f"model.optim.name={optimizer}", *clipped
    [found] = train_on_gpus(1, [job])
    assert_same(found, train(run_of(*job)))


def products_into_fp32():
    torch.manual_seed(0)
    left = torch.randint(-9, 9, (5, 300)).bfloat16()
    right = torch.randint(-9, 9, (300, 7)).bfloat16()
    total = torch.full((5, 7), torch.nan, device="cuda")
    for add in (False, True):
        matmul.torch_mm(left.cuda(), right.cuda(), total, add)
    return total.cpu(), 2 * left.float() @ right.float()


def test_a_product_reaches_its_sum_without_being_rounded_to_bf16():
    found, exact = on_gpus(1, products_into_fp32)
    assert not torch.equal(exact, exact.bfloat16().float())
    assert torch.equal(found, exact)


def test_a_gpu_older_than_ampere_still_adds_its_products_to_their_sums():
    found, exact = on_gpus(1, products_into_fp32, model="t4")
    torch.testing.assert_close(found, exact, rtol=2**-7, atol=0)


def gradients_of_the_head(words):
    """Use the head twice in one loss, once with a factor that its forward pass cannot know."""
    run = run_of(*words, ON_GPU)
    head = run.model.head.output
    torch.manual_seed(0)
    hidden = torch.randn(6, head.weight.shape[1])
    labels = torch.arange(6)

    run.buckets.start_step(1)
    logits = head(hidden.cuda().requires_grad_())
    total, _ = logits.cross_entropy(labels.cuda())
    (3 * total - logits.log_probabilities(labels.cuda()).sum()).backward()
    run.buckets.finish_grad_sync()
    for bucket in run.buckets.trainable:
        for parameter, gradient in zip(
            bucket.parameters, bucket.views(bucket.gradients), strict=True
        ):
            if parameter is head.weight:
                found = gradient.cpu()

    weight = head.weight.detach().cpu().requires_grad_()
    (4 * cross_entropy(hidden @ weight.T, labels, reduction="sum")).backward()
    return found, weight.grad


def test_a_loss_may_scale_the_heads_gradient_and_use_the_head_twice(zoo):
    found, expected = on_gpus(1, gradients_of_the_head, (zoo.config("llama"),))
    assert_rounding(found, expected)


def waits_for_each_layer(words):
    from simulated_gpu.library import counts

    run = run_of(*words, ON_GPU)
    take_step(run, 1)
    before = counts()
    take_step(run, 1)
    at_the_end_of_the_step = 1
    return [((counts() - before).host_waits - at_the_end_of_the_step) / len(run.model.blocks)]


@pytest.mark.parametrize(("gpu", "waits"), [("h100", 0), ("b200", 0), ("a100", 1)])
def test_the_host_reads_the_experts_counts_once_at_most(zoo, gpu, waits):
    words = zoo.config(EXPERTS), BF16
    assert on_gpus(1, waits_for_each_layer, words, model=gpu) == [waits]


def gradient_with_an_empty_group():
    x = torch.ones(3, 8, device="cuda", dtype=torch.bfloat16)
    weight = x.new_ones(3, 16, 8).requires_grad_()
    ends = grouped_mm.ends_for_one_launch(torch.tensor([2, 0, 1], device="cuda"), weight)
    grouped_mm.grouped_mm(x, weight, ends).sum().backward()
    return weight.grad.cpu()


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_an_expert_without_tokens_gets_a_gradient_of_zero(gpu):
    gradient = on_gpus(1, gradient_with_an_empty_group, model=gpu)
    assert [matrix.unique().tolist() for matrix in gradient] == [[2], [0], [1]]


def kernels_of_a_step(words):
    from simulated_gpu.traffic import bytes_moved

    run = rank_of(words, 1)
    take_step(run, 1)
    with bytes_moved() as moved:
        take_step(run, 1)
    return list(moved)


def agreement_on_a_gpu(words):
    return agreement_with_fakes(run_of(*words, ON_GPU))


def test_the_results_of_grouped_products_lie_as_their_fakes_say(zoo):
    agrees = on_gpus(1, agreement_on_a_gpu, (zoo.config(EXPERTS), BF16))
    assert agrees.keys() >= {"grouped_product", "grouped_weight_gradient"}
    assert all(agrees.values()), agrees


@pytest.mark.slow
def test_the_experts_activation_is_compiled(zoo):
    words = zoo.config(EXPERTS), BF16, "compile.enabled=true"
    kernels = on_gpus(1, kernels_of_a_step, words, values=0)
    with_silu = [name for name in kernels if "silu" in name]
    assert with_silu
    assert all(name.startswith("triton") for name in with_silu)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "gpus"), [("a100", 1), ("h100", 2)])
def test_compiled_experts_train_as_eager_ones(zoo, gpu, gpus):
    job = zoo.config(EXPERTS), UNCLIPPED, *layout(ep=gpus)
    eager, compiled = train_on_gpus(gpus, [job, (*job, "compile.enabled=true")], model=gpu)
    assert_same(compiled, eager)


@pytest.mark.slow
def test_a_pipeline_prints_no_warning_about_its_transfers(zoo):
    output = command_on_gpus(
        3, "train", zoo.config("llama"), ON_GPU, "trainer.devices=3", *layout(pp=3)
    )
    assert "P2P" not in output
