"""CUDA's choice of attention kernels. Without a GPU, stand-ins take the kernels' place."""

import pytest
import torch
from helpers.oracle import assert_rounding
from torch.utils._python_dispatch import TorchDispatchMode

from loomtrain.kernels import sdpa
from loomtrain.kernels.cuda import cuda_kernels
from loomtrain.utils import torch_private

HEADS = 4
KV_HEADS = 2


def random_inputs(tokens, dtype, place):
    """Return query, key and value."""
    inputs = []
    for heads in (HEADS, KV_HEADS, KV_HEADS):
        inputs.append(torch.randn(tokens, heads, 16, device=place).to(dtype).requires_grad_())
    return inputs


def varlen_as_documented(query, key, value, edges, longest, rate, behind, ahead):
    assert edges.dtype == torch.int32
    assert longest == edges.diff().max()
    assert rate == 0
    seen = torch.block_diag(*(torch.ones(length, length) for length in edges.diff()))
    if ahead != -1:
        seen = seen.tril(ahead)
    if behind != -1:
        seen = seen.triu(-behind)
    as_one_row = [tensor.transpose(0, 1)[None] for tensor in (query, key, value)]
    [out] = sdpa.sdpa(*as_one_row, mask=seen > 0, causal=False, rate=0.0)
    return out.transpose(0, 1)


@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_variable_length_attention_equals_padded_rows(monkeypatch, place, causal, window):
    if place == "cpu":
        monkeypatch.setattr(torch_private, "varlen_flash_attention", varlen_as_documented)
    torch.manual_seed(0)
    inputs = random_inputs(12, torch.bfloat16, place)
    attention = cuda_kernels(varlen=True).attention
    attend = attention([5, 1, 6], causal, torch.device(place), window=window)

    def with_gradients(out):
        gradients = torch.autograd.grad(out.float().square().sum(), inputs)
        return [tensor.float() for tensor in (out, *gradients)]

    varlen = attend(*inputs, 0.0)
    padded = attend(*(tensor.float() for tensor in inputs), 0.0)  # fp32 goes to padded rows
    for found, expected in zip(with_gradients(varlen), with_gradients(padded), strict=True):
        assert (found - expected).norm() < 0.02 * max(1e-3, expected.norm())

    # Token 5 is a whole sequence, so it sees itself alone.
    _, _, value = inputs
    own_value = value[5].float().repeat_interleave(HEADS // KV_HEADS, 0).flatten()
    assert_rounding(padded[5].cpu(), own_value.cpu())


class WatchArguments(TorchDispatchMode):
    """Keeps the arguments of each operator's last call, by name."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        names = [argument.name for argument in func._schema.arguments]
        self.arguments[func.__name__] = dict(zip(names, args, strict=False)) | (kwargs or {})
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("lengths", "rate", "window", "reach"),
    [([5, 1, 6], 0.0, None, -1), ([5, 7], 0.1, None, -1), ([6, 6], 0.1, 3, 2)],
)
def test_torchs_variable_length_kernel_gets_the_inputs_as_they_are(lengths, rate, window, reach):
    inputs = random_inputs(12, torch.bfloat16, "meta")
    attention = cuda_kernels(varlen=True).attention
    with WatchArguments() as watch:
        attend = attention(lengths, causal=False, device=torch.device("meta"), window=window)
        attend(*inputs, rate).sum().backward()

    assert all(tensor.grad.shape == tensor.shape for tensor in inputs)
    for direction in ("forward", "backward"):
        arguments = watch.arguments[f"_flash_attention_{direction}.default"]
        assert arguments["key"].shape[1] == KV_HEADS
        assert arguments["dropout_p"] == rate
        assert arguments["max_q"] == max(lengths)
        assert arguments["window_size_left"] == arguments["window_size_right"] == reach


@pytest.mark.parametrize(
    ("dtype", "causal", "key_heads"),
    [
        (torch.bfloat16, True, KV_HEADS),
        (torch.float32, True, HEADS),
        (torch.bfloat16, False, HEADS),
    ],
)
def test_grouped_heads_reach_only_the_kernel_that_takes_them(monkeypatch, dtype, causal, key_heads):
    seen = []
    torch_kernel = sdpa.scaled_dot_product_attention

    def watched_kernel(query, key, *arguments, **keywords):
        seen.append(key.shape[1])
        return torch_kernel(query, key, *arguments, **keywords)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watched_kernel)
    attend = cuda_kernels(varlen=False).attention([5, 4], causal, torch.device("cpu"))
    attend(*random_inputs(9, dtype, "cpu"), 0.0)
    assert seen == [key_heads]
