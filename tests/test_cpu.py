"""What the CPU does in its own way: attention, dropout and collectives."""

import os
import random
import time
from itertools import pairwise

import pytest
import torch
from processes import command, metrics, on_ranks
from torch.utils.checkpoint import checkpoint

from loomtrain import devices, load_config
from loomtrain.devices import avx2, board
from loomtrain.devices.avx2.attention import Blockwise
from loomtrain.devices.cpu import Cpu
from loomtrain.devices.dropout import drop

needs_avx2 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")


def torchs(lengths, causal):
    return Cpu(0, 1, True).attention(lengths, causal)


def by_the_book(query, key, value, lengths, causal, factors=1):
    """All scores at once, in float64. `factors` is (heads, queries, keys)."""
    query, key, value = (
        each.double().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (query, key, value)
    )
    seen = torch.block_diag(*(torch.ones(length, length) for length in lengths))
    scores = torch.einsum("qhs,khs->hqk", query, key) / query.shape[2] ** 0.5
    weights = scores.masked_fill((seen.tril() if causal else seen) == 0, -torch.inf).softmax(2)
    return torch.einsum("hqk,khs->qhs", weights * factors, value).flatten(1)


def with_gradients(out, inputs):
    slopes = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return [out.float(), *torch.autograd.grad(out, inputs, slopes.to(out.dtype))]


def kept_by(attend, tokens, heads, rate):
    """With equal scores and one-hot values, the output shows which keys were kept."""
    flat, value = torch.zeros(tokens, heads, tokens), torch.eye(tokens)[:, None].expand(-1, heads, -1)
    return attend(flat, flat, value, rate).view(tokens, heads, tokens).transpose(0, 1) > 0


@needs_avx2
@pytest.mark.parametrize("seed", range(40))
def test_our_attention_and_its_gradients_equal_the_formula(seed):
    chance = random.Random(seed)
    edges = 1, 2, 7, 16, 47, 48, 49, 95, 96, 97, 192, 193  # around those of tiles and blocks
    lengths = [chance.choice([*edges, chance.randint(1, 250)]) for _ in range(chance.randint(1, 3))]
    (heads, shared), size = chance.choice([(1, 1), (4, 2), (3, 1), (2, 2)]), chance.choice([1, 6, 16, 20, 64, 128])
    causal, rate, sharpness = seed % 2 == 0, chance.choice([0.0, 0.3]), chance.choice([1, 1, 8])
    torch.manual_seed(seed)
    inputs = [torch.randn(count, sum(lengths), size).transpose(0, 1) for count in (heads, shared, shared)]
    inputs = [(each * factor).requires_grad_() for each, factor in zip(inputs, (sharpness, 1, 1), strict=True)]

    def ours(*arguments):
        torch.manual_seed(seed)
        return Blockwise(lengths, causal)(*arguments)

    factors = kept_by(ours, sum(lengths), heads, rate) / (1 - rate)
    expected = with_gradients(by_the_book(*inputs, lengths, causal, factors if rate else 1), inputs)
    found = with_gradients(ours(*inputs, rate), inputs)
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().max() <= 2e-5 * max(1, other.abs().max())

    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, with_gradients(ours(*inputs, rate), inputs), found))
    finally:
        torch.set_num_threads(1)


@needs_avx2
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_our_attention_hides_no_overflow(place, value):
    inputs = torch.ones(3, 20, 2, 8)
    inputs[place, 11, 1, 3] = value
    assert not Blockwise([20], True)(*inputs, 0.0).isfinite().all()


@pytest.mark.parametrize("attention", [torchs, pytest.param(Blockwise, marks=needs_avx2)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_drops_its_share_and_is_right_on_average(attention, causal):
    torch.manual_seed(0)
    query, key = torch.randn(2, 12, 2, 12).repeat(1, 1, 2000, 1)
    value = torch.eye(12)[:, None].expand(-1, 4000, -1)  # so the output is the attention weights
    attend = attention([5, 4, 3], causal)
    exact, dropped = (attend(query, key, value, rate).view(12, 2000, 2, 12) for rate in (0.0, 0.25))
    assert not dropped[exact == 0].any()
    assert (dropped[exact > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    torch.testing.assert_close(dropped.mean(1), exact[:, 0], atol=0.05, rtol=0)


@needs_avx2
def test_our_attentions_mask_is_unrelated_between_calls_heads_queries_and_keys():
    torch.manual_seed(0)
    masks = torch.stack([kept_by(Blockwise([256], False), 256, 4, 0.5) for _ in range(4)])
    for dim in range(4):
        for shift in (1, 2, 3) + (8, 48, 96) * (dim > 1):
            assert (masks == masks.roll(shift, dim)).float().mean().item() == pytest.approx(0.5, abs=0.003)


def test_compiled_dropout_draws_anew_and_keeps_each_mask_for_the_backward_pass(tmp_path):
    def three(x):
        return drop(x[0], 0.25), drop(x[1], 0.25), checkpoint(drop, x[2], 0.25, use_reentrant=False)

    device, x = Cpu(0, 1, True), torch.ones(3, 99_999, requires_grad=True)
    compiled, results = device.compile(three), []
    for seed in (0, 0, 1):
        device.seed(seed)
        out = torch.stack(compiled(x))
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
        results.append(out)
    assert torch.equal(results[0], results[1]) and results[0].unique().tolist() == pytest.approx([0, 4 / 3])
    for one, other in pairwise(torch.cat(results[1:]) == 0):
        assert (one & other).float().mean().item() == pytest.approx(0.25**2, abs=0.004)


@needs_avx2
def test_without_our_kernel_a_run_trains_the_same(zoo):
    off = "compile.cpu_attention=false"
    assert [devices.select(load_config(zoo.config("llama"), words)) for words in ([], [off])] == [avx2.Avx2Cpu, Cpu]
    words, no_compiler = ("train", zoo.config("llama")), {"CXX": "no-such-compiler", "LOOMTRAIN_CACHE": "cache"}
    assert "Install g++" in command(*words, "exp_manager.explicit_log_dir=broken", env=no_compiler)
    assert "g++" not in command(*words, off, "exp_manager.explicit_log_dir=off", env=no_compiler)
    command(*words, "exp_manager.explicit_log_dir=on")
    broken, unwanted, ours = ([line["gradient_norm"] for line in metrics(run)] for run in ("broken", "off", "on"))
    assert broken == unwanted == pytest.approx(ours, rel=1e-4)


def exchanged(run, stop):
    """Rank r's row i is (r + 1)(i + 1) times a ramp. One rank dawdles, so that the others run ahead if they can."""
    device, group, right = run.mesh.device, run.mesh.data, []
    for turn, (length, dtype) in enumerate(
        [(1, torch.float32), (700_001, torch.float32), (600_000, torch.bfloat16)] * 2
    ):
        ramp, rows = (torch.arange(length) % 7 + turn).to(dtype), torch.arange(1, 4).to(dtype)[:, None]
        parts = rows * ramp * (group.index + 1)
        time.sleep(0.05 * (group.index == turn % 3))
        right.append(torch.equal(device.reduce_scatter(parts, group.handle), 6 * (group.index + 1) * ramp))
        device.start_reduce_scatter(parts, group.handle)()
        device.all_gather(parts, group.handle)
        right.append(torch.equal(parts, 6 * rows * ramp))
    return run.mesh.hosts.collect((all(right), len(device.boards)))


def exchanged_apart(run, stop):
    """As if the last rank's container had a /dev/shm of its own."""
    if run.mesh.rank == 2:
        board.Board._listen = lambda *_: os.stat("/no/such/folder")  # noqa: PTH116
    run.mesh.device.boards.clear()
    run.mesh.device.join(run.mesh.data.handle, 60)
    return exchanged(run, stop)


@pytest.mark.parametrize(("work", "boards"), [(exchanged, 1), (exchanged_apart, 0)])
def test_ranks_gather_and_scatter_with_shared_memory_or_without(zoo, work, boards):
    words = zoo.config("llama"), "trainer.devices=3", "data.global_batch_size=6", "data.micro_batch_size=1"
    assert on_ranks(words, work) == [(True, boards)] * 3
