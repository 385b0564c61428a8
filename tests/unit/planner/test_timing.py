"""The time of a step."""

from dataclasses import replace

import pytest
from helpers.planning import (
    ATTENTION_WEIGHTS,
    BLOCK_WEIGHTS,
    EXPERT_WEIGHTS,
    KV_WIDTH,
    LAYERS,
    LENGTH,
    LLAMA,
    MIXTRAL,
    MIXTRAL_VOCABULARY,
    PARAMETERS,
    VOCABULARY,
    WIDTH,
    planner_of,
)

from loomtrain.planner.choice import MICRO_BATCH, RECOMPUTE, ZERO_STAGE
from loomtrain.planner.timing import total
from loomtrain.resolve.validate_layout import CP, EP, PP, TP, ZERO_SHARD
from loomtrain.specs.chips.rates import Rates

# One FLOP or byte a second, so that seconds count FLOPs and bytes. Between nodes it is half a byte.
UNIT_RATES = Rates(matmul=1, attention=1, memory=1, within_node=1, between_nodes=0.5)
BF16 = 2
FP32 = 4
TOKENS = 2 * LENGTH  # of a step, on each of 16 data-parallel ranks
MIXTRAL_DENSE_PRODUCTS = LAYERS * ATTENTION_WEIGHTS + MIXTRAL_VOCABULARY * WIDTH


def near(value):
    return pytest.approx(value, rel=0.01)


def seconds(planner, settings=None):
    return planner.time(planner.choice(settings or {}))


@pytest.fixture(scope="module")
def llama():
    """Two nodes of eight ranks. In portable mode no transfer is hidden behind arithmetic."""
    overrides = "parallel=dp", "data.global_batch_size=32", f"{MICRO_BATCH}=1"
    return planner_of(LLAMA, *overrides, ranks=16, rates=UNIT_RATES, portable=True)


@pytest.fixture(scope="module")
def mixtral():
    return planner_of(*MIXTRAL, "model.model_config.sliding_window=2048", rates=UNIT_RATES)


@pytest.mark.parametrize(
    ("published", "ranks", "tp", "length", "batch", "micro_batch"),
    [(9500, 64, 1, 4096, 1024, 2), (6667, 8, 1, 8192, 16, 2), (4378, 64, 8, 8192, 96, 12)],
    ids=["OLMo-core", "torchtitan", "torchtitan with TP8"],
)
def test_llama3_8b_on_h100s_is_within_a_quarter_of_published_speeds(
    published, ranks, tp, length, batch, micro_batch
):
    """They are tokens a second on each GPU. OLMo-core's batch and number of GPUs are our guess."""
    planner = planner_of(
        LLAMA,
        f"data.seq_length={length}",
        f"data.global_batch_size={batch}",
        f"{MICRO_BATCH}={micro_batch}",
        f"{TP}={tp}",
        f"{ZERO_STAGE}=3",
        ranks=ranks,
    )
    predicted = batch * length / ranks / total(seconds(planner))
    assert predicted == pytest.approx(published, rel=0.25)


PRODUCT_FLOPS = 6 * TOKENS * (LAYERS * BLOCK_WEIGHTS + VOCABULARY * WIDTH)
ZERO1_BYTES = (FP32 + BF16) * PARAMETERS  # a reduce-scatter and an all-gather
ZERO3_BYTES = 2 * (FP32 + 2 * BF16) * PARAMETERS  # two micro-batches, which each gather twice


@pytest.mark.parametrize(
    ("settings", "part", "expected"),
    [
        ({}, "matrix products", PRODUCT_FLOPS),
        ({}, "attention", LAYERS * TOKENS * 6 * WIDTH * LENGTH),
        ({}, "data parallel", ZERO1_BYTES * 15 / 16),
        ({ZERO_STAGE: 3}, "data parallel", ZERO3_BYTES * 15 / 16),
        (
            {ZERO_STAGE: 3, ZERO_SHARD: 8},
            "data parallel",
            ZERO3_BYTES * 7 / 8 + FP32 * PARAMETERS / 8 / 0.5,
        ),
        (
            {RECOMPUTE: "full"},
            "recomputation",
            LAYERS * TOKENS * 2 * (BLOCK_WEIGHTS + WIDTH * LENGTH),
        ),
        ({TP: 8}, "matrix products", PRODUCT_FLOPS),
        ({TP: 8}, "tensor parallel", 16 * (LAYERS * 10 + 4) * LENGTH * WIDTH * BF16 * 7 / 8),
        ({TP: 8}, "data parallel", ZERO1_BYTES / 8 / 2 / 0.5),
    ],
)
def test_a_part_of_a_step_by_hand(llama, settings, part, expected):
    assert seconds(llama, settings)[part] == near(expected)


def test_where_a_gpu_waits_for_python_each_kind_of_parallelism_costs_more_of_it(llama):
    at_once = Rates(*[1e30] * 5)
    gpu = llama.with_hardware(replace(llama.hardware, portable=False, rates=at_once))

    def python_in_a_micro_batch(settings):
        choice = gpu.choice(settings)
        return gpu.time(choice)["Python"] / choice.micro_batches

    layouts = {}, {ZERO_STAGE: 2}, {ZERO_STAGE: 3}, {TP: 8}
    python = [python_in_a_micro_batch(settings) for settings in layouts]
    assert python == sorted(set(python))


def test_where_a_gpu_waits_for_python_a_host_that_is_twice_as_slow_doubles_a_step(llama):
    gpu = replace(llama.hardware, portable=False, rates=Rates(*[1e30] * 5))

    def step_with(host_seconds):
        planner = llama.with_hardware(replace(gpu, host_seconds_per_block=host_seconds))
        return sum(planner.time(planner.choice({TP: 8})).values())

    assert step_with(8e-3) == near(2 * step_with(4e-3))


def test_four_stages_wait_for_three_of_eight_micro_batches(llama):
    parts = seconds(llama, {PP: 4})
    busy = parts["matrix products"] + parts["attention"]
    assert parts["pipeline bubble"] / busy == pytest.approx(3 / 8, rel=0.15)


def test_context_parallel_ranks_exchange_their_heads_around_attention(llama):
    with_all_to_all = llama.with_hardware(replace(llama.hardware, portable=False))
    on_a_rank = (WIDTH + KV_WIDTH) * LENGTH / 4 * BF16
    in_a_micro_batch = LAYERS * 4 * on_a_rank * 3 / 4
    assert seconds(with_all_to_all, {CP: 4})["context parallel"] == near(8 * in_a_micro_batch)


def test_a_token_pays_only_for_its_own_experts(mixtral):
    expected = 6 * LENGTH * (MIXTRAL_DENSE_PRODUCTS + EXPERT_WEIGHTS * 2 / 8)
    assert seconds(mixtral, {EP: 8})["matrix products"] == near(expected)


def test_in_portable_mode_a_token_pays_for_all_experts(mixtral):
    portable = mixtral.with_hardware(replace(mixtral.hardware, portable=True))
    expected = 6 * LENGTH * (MIXTRAL_DENSE_PRODUCTS + EXPERT_WEIGHTS)
    assert seconds(portable)["matrix products"] == near(expected)


def test_a_token_travels_to_each_of_its_experts(mixtral):
    expected = LAYERS * 4 * 2 * LENGTH * WIDTH * BF16 * 7 / 8
    assert seconds(mixtral, {EP: 8})["expert parallel"] == near(expected)


def test_a_query_pays_only_for_the_keys_in_its_window(mixtral):
    keys = sum(min(position, 2048) for position in range(LENGTH))
    assert seconds(mixtral, {EP: 8})["attention"] == near(LAYERS * 12 * WIDTH * keys)


def test_the_rank_with_more_heads_decides_under_uneven_tensor_parallelism():
    nine_heads = (
        "model.num_attention_heads=9",
        "model.num_kv_heads=3",
        "model.hidden_size=576",
        "data.global_batch_size=1",
    )
    one_rank = planner_of("quickstart", *nine_heads, f"{TP}=1", ranks=1)
    two_ranks = planner_of("quickstart", *nine_heads, f"{TP}=2", ranks=2)
    assert seconds(two_ranks)["attention"] / seconds(one_rank)["attention"] == pytest.approx(6 / 9)
