"""Which kernel attends. A stand-in for FlashAttention-3 lies behind the real switch in torch."""

import sys
from pathlib import Path

import pytest
import torch
from helpers.gpu_training import BF16, UNCLIPPED, assert_equals_transformers, train
from helpers.one_device import run_of
from helpers.simulated import ON_GPU, on_gpus, try_on_gpus

from loomtrain import devices, load_config

RAGGED = "bert_classes"
calls = []


def end_to_end(tensor):
    """Return (tokens, heads, size) on the CPU. Sequences of one length come as rows."""
    return tensor.float().cpu().flatten(0, -3)


def weights_of(query, key, edges, scale, causal, behind, ahead):
    """Return attention's weights, as (heads, queries, keys), and the scale of the scores."""
    assert not causal
    assert behind == ahead == -1
    lengths = [query.shape[1]] * len(query) if edges is None else edges.diff().tolist()
    seen = torch.block_diag(*(torch.ones(length, length) for length in lengths))
    scale = scale or query.shape[-1] ** -0.5
    scores = torch.einsum("qhs,khs->hqk", end_to_end(query), end_to_end(key)) * scale
    return scores.masked_fill(seen == 0, -torch.inf).softmax(-1), scale


def write(target, formula, *factors):
    target.copy_(torch.einsum(formula, *factors).reshape(target.shape))


def forward(query, key, value, new_key, new_value, query_value, out, edges, *rest):
    """Take the arguments that torch gives `flash_attn_3::fwd`."""
    calls.append("forward")
    weights, _ = weights_of(query, key, edges, *rest[15:19])
    out = torch.empty_like(query) if out is None else out
    write(out, "hqk,khs->qhs", weights, end_to_end(value))
    log_sums = torch.zeros(query.shape[:-1], device=query.device).mT
    return out, log_sums, None, None


def backward(d_out, query, key, value, out, log_sums, d_query, d_key, d_value, edges, *rest):
    """Take the arguments that torch gives `flash_attn_3::bwd`."""
    calls.append("backward")
    weights, scale = weights_of(query, key, edges, *rest[5:9])
    d_weights = torch.einsum("qhs,khs->hqk", end_to_end(d_out), end_to_end(value))
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    write(d_query, "hqk,khs->qhs", d_scores, end_to_end(key))
    write(d_key, "hqk,qhs->khs", d_scores, end_to_end(query))
    write(d_value, "hqk,qhs->khs", weights, end_to_end(d_out))


WORKING = f"""
import torch, {__name__} as stand_in
torch.ops.flash_attn_3.fwd = stand_in.forward
torch.ops.flash_attn_3.bwd = stand_in.backward
"""
BROKEN = "raise ImportError('undefined symbol')"


def train_with_package(source, words):
    Path("flash_attn_interface.py").write_text(source)
    sys.path.insert(0, str(Path.cwd()))
    return train(run_of(*words, ON_GPU, BF16, UNCLIPPED)), set(calls)


def test_ragged_batches_train_on_it_as_in_transformers(zoo):
    found, called = on_gpus(1, train_with_package, WORKING, [zoo.config(RAGGED)])
    assert called == {"forward", "backward"}
    assert_equals_transformers(found, zoo, RAGGED, bf16=True)


@pytest.mark.parametrize(
    ("gpu", "setting"),
    [
        ("h100", "model.dropout=0.1"),
        ("h100", "trainer.deterministic=true"),
        ("a100", "model.dropout=0"),
        ("b200", "model.dropout=0"),
    ],
)
def test_it_is_left_alone_where_it_does_not_fit(zoo, gpu, setting):
    _, called = on_gpus(1, train_with_package, WORKING, [zoo.config(RAGGED), setting], model=gpu)
    assert called == set()


def test_a_broken_package_is_named_and_the_run_goes_on(zoo):
    result = try_on_gpus(1, train_with_package, BROKEN, [zoo.config(RAGGED)])
    assert "FlashAttention-3 cannot be loaded" in result.output
    found, _ = result.value
    assert_equals_transformers(found, zoo, RAGGED, bf16=True)


def whether_cudnn_may_attend(path):
    device = devices.select(load_config(path, [ON_GPU])).setup(0, 1)
    answers = [torch.backends.cuda.cudnn_sdp_enabled()]
    for fixed in (True, False):
        device.expect_lengths(fixed)
        answers.append(torch.backends.cuda.cudnn_sdp_enabled())
    return answers


def test_cudnn_attends_only_once_lengths_are_known_to_be_fixed(zoo):
    assert on_gpus(1, whether_cudnn_may_attend, zoo.config("llama")) == [False, True, False]
