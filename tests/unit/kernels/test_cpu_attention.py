"""Our attention kernel for x86."""

import random
import zlib
from dataclasses import dataclass

import pytest
import torch
from helpers.attention import (
    assert_dropout_is_unbiased,
    assert_equals_formula,
    attention_by_formula,
    kept_keys,
    native_attention,
    output_and_gradients,
    torch_attention,
    with_fixed_masks,
)
from helpers.native import instructions, needs_native, using_threads  # noqa: F401

DTYPES = (torch.float32, torch.bfloat16)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
AROUND_TILES_AND_BLOCKS = (1, 2, 7, 16, 47, 48, 49, 63, 64, 65, 95, 96, 97, 192, 193)


@dataclass
class Case:
    inputs: list  # query, key and value
    lengths: list
    causal: bool
    window: int | None
    rate: float

    def attend(self, seed):
        return with_fixed_masks(native_attention(self.lengths, self.causal, self.window), seed)


def random_case(seed, dtype):
    chance = random.Random(seed)
    lengths = []
    for _ in range(chance.randint(1, 3)):
        lengths.append(chance.choice([*AROUND_TILES_AND_BLOCKS, chance.randint(1, 250)]))
    heads, kv_heads = chance.choice([(1, 1), (4, 2), (3, 1), (2, 2)])
    head_size = chance.choice([1, 6, 16, 20, 64, 128])
    rate = chance.choice([0.0, 0.3])
    sharpness = chance.choice([1, 1, 8])
    window = chance.choice([None, None, None, 1, 2, 17, 64, 65, 101])

    def not_contiguous(heads):
        return torch.randn(heads, sum(lengths), head_size, dtype=dtype).transpose(0, 1)

    torch.manual_seed(seed)
    inputs = [not_contiguous(heads) * sharpness, not_contiguous(kv_heads), not_contiguous(kv_heads)]
    for tensor in inputs:
        tensor.requires_grad_()
    return Case(inputs, lengths, causal=seed % 2 == 0, window=window, rate=rate)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("instructions")
def test_the_output_and_its_gradients_equal_the_formula(dtype, seed):
    case = random_case(seed, dtype)
    attend = case.attend(seed)
    assert_equals_formula(
        attend, case.inputs, case.lengths, case.causal, case.window, case.rate, TOLERANCES[dtype]
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("instructions")
def test_the_number_of_threads_changes_no_bit(dtype, seed):
    case = random_case(seed, dtype)
    attend = case.attend(seed)
    results = []
    for threads in (1, 3):
        with using_threads(threads):
            results.append(output_and_gradients(attend(*case.inputs, case.rate), case.inputs))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def errors_with_large_scores(prepare, score, dtype):
    """Return the largest error of the output and of each gradient, against float64."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 150, 2, 16)
    inputs = [tensor.to(dtype).requires_grad_() for tensor in (query * score, key, value)]
    exact = output_and_gradients(attention_by_formula(*inputs, [150], causal=False), inputs)
    found = output_and_gradients(prepare([150], causal=False)(*inputs, 0.0), inputs)
    return torch.stack([(one - other).abs().max() for one, other in zip(found, exact, strict=True)])


@pytest.mark.parametrize("score", [1e4, 1e6, 1e8, 1e10, 1e30])
@pytest.mark.usefixtures("instructions")
class TestWithLargeScores:
    def test_no_error_is_much_above_that_of_torchs_kernel(self, score):
        ours = errors_with_large_scores(native_attention, score, torch.float32)
        torchs = errors_with_large_scores(torch_attention, score, torch.float32)
        assert (ours <= 10 * torchs + 1e-5).all()

    def test_the_output_and_the_values_gradient_are_right_in_bf16(self, score):
        out, _, _, d_value = errors_with_large_scores(native_attention, score, torch.bfloat16)
        assert out <= 0.02
        assert d_value <= 0.1  # of sums up to 10, which bf16 holds to three digits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tensor", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
@pytest.mark.usefixtures("instructions")
def test_an_overflow_shows_in_its_own_call_only(dtype, tensor, overflow):
    inputs = torch.ones(3, 20, 2, 8, dtype=dtype)
    inputs[tensor, 11, 1, 3] = overflow
    assert not native_attention([20], causal=True)(*inputs, 0.0).isfinite().all()

    sound_inputs = torch.ones(3, 8, 2, 8, dtype=dtype)
    assert native_attention([3, 5], causal=True)(*sound_inputs, 0.0).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("instructions")
def test_dropout_draws_the_masks_that_the_first_release_drew(dtype):
    torch.manual_seed(0)
    attend = native_attention([101, 30], causal=False)
    mask = kept_keys(attend, tokens=131, heads=3, rate=0.1, dtype=dtype)
    assert zlib.crc32(mask.contiguous().numpy()) == 1858258731


@needs_native
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_right_on_average(causal):
    assert_dropout_is_unbiased(native_attention, causal)


@needs_native
@pytest.mark.parametrize(
    ("dim", "shifts"),
    [(0, (1, 2, 3)), (1, (1, 2, 3)), (2, (1, 2, 3, 8, 48, 96)), (3, (1, 2, 3, 8, 48, 96))],
    ids=["calls", "heads", "queries", "keys"],
)
def test_dropout_masks_are_unrelated_between(dim, shifts):
    torch.manual_seed(0)
    attend = native_attention([256], causal=False)
    masks = torch.stack([kept_keys(attend, tokens=256, heads=4, rate=0.5) for _ in range(4)])
    for shift in shifts:
        agreement = (masks == masks.roll(shift, dim)).float().mean().item()
        assert agreement == pytest.approx(0.5, abs=0.003)
