"""attention.cpp, built on first use, as operators that have a gradient and take fake tensors."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loomtrain.devices.dropout import new_seed
from loomtrain.files import cached

_FLAGS = ["-std=c++17", "-O2", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]
_TENSORS = "query", "key", "value", "out", "log_sums", "d_out", "d_query", "d_key", "d_value", "edges"
_COUNTS = "sequences", "heads", "shared_heads", "size", "causal", "seed", "threads"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_long) for name in _COUNTS),
        ("rate", ctypes.c_double),
    )


@cache
def library() -> ctypes.CDLL:
    """Raises OSError or CalledProcessError where it cannot be built."""
    source = Path(__file__).with_name("attention.cpp")

    def build(folder: Path) -> None:
        command = [os.environ.get("CXX", "g++"), *_FLAGS, str(source), "-o", str(folder / "attention.so")]
        subprocess.run(command, check=True, capture_output=True, text=True)

    texts = [path.read_text() for path in (source, source.with_name("tiles.h"))]
    return ctypes.CDLL(str(cached("kernels", [texts, _FLAGS, platform.libc_ver()], build) / "attention.so"))


def _run(function: str, causal: bool, rate: float, seed: Tensor, **tensors: Tensor) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    tokens, heads, size = tensors["query"].shape
    assert tokens == len(tensors["key"]) == tensors["edges"][-1]  # the kernel would read past them in silence
    job = _Job(
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        sequences=len(tensors["edges"]) - 1,
        heads=heads,
        shared_heads=tensors["key"].shape[1],
        size=size,
        causal=causal,
        seed=int(seed),
        threads=torch.get_num_threads(),
        rate=rate,
    )
    getattr(library(), function)(ctypes.byref(job))


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2])


def _gradients(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)


@torch.library.custom_op("loomtrain::attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, seed: Tensor, causal: bool, rate: float
) -> tuple[Tensor, Tensor]:
    out, log_sums = _results(query)
    _run("attend", causal, rate, seed, query=query, key=key, value=value, edges=edges, out=out, log_sums=log_sums)
    return out, log_sums


@torch.library.custom_op("loomtrain::attend_backward", mutates_args=())
def _attend_backward(d_out: Tensor, saved: list[Tensor], causal: bool, rate: float) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, seed = saved
    d_query, d_key, d_value = _gradients(d_out)
    named = dict(zip(("out", "log_sums", "query", "key", "value", "edges"), inputs, strict=True))
    _run("attend_backward", causal, rate, seed, **named, d_out=d_out, d_query=d_query, d_key=d_key, d_value=d_value)
    return d_query, d_key, d_value


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal, ctx.rate = inputs
    ctx.shared_heads = tensors[1].shape[1]
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_query, *by_query_head = _attend_backward(d_out, list(ctx.saved_tensors), ctx.causal, ctx.rate)
    if ctx.shared_heads < d_query.shape[1]:
        by_query_head = [each.unflatten(1, (ctx.shared_heads, -1)).sum(2) for each in by_query_head]
    return d_query, *by_query_head, None, None, None, None


_attend.register_fake(_results)
_attend_backward.register_fake(_gradients)
_attend.register_autograd(_backward, setup_context=_remember)


class Blockwise:
    """Made once for a micro-batch and called by every layer, on fp32 tensors of (tokens, heads, size)."""

    def __init__(self, lengths: Sequence[int], causal: bool) -> None:
        self.edges, self.causal = torch.tensor([0, *accumulate(lengths)]), causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        seed = new_seed() if dropout else self.edges[0]
        return _attend(query, key, value, self.edges, seed, self.causal, dropout)[0].flatten(1)
