"""Our own attention kernel for x86: attention.cpp, built with g++ and wrapped as torch operators.

Torch's kernel holds every score under dropout, pads ragged sequences, and computes much of what a causal mask hides.
"""

import ctypes
import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels.cpu_dropout import new_seed
from loomtrain.utils import console, torch_private
from loomtrain.utils.files import cached

_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-mfma", "-fopenmp", "-shared", "-fPIC"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"avx2": ["-mavx2"], "avx512": _AVX512, "avx512_bf16": [*_AVX512, "-mavx512bf16"]}  # in rising order
_DTYPES = torch.float32, torch.bfloat16
_TENSORS = "query", "key", "value", "out", "d_out", "d_query", "d_key", "d_value", "log_sums", "edges"
_COUNTS = "sequences", "heads", "shared_heads", "size", "bf16", "behind", "ahead", "seed", "threads"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_long) for name in _COUNTS),
        ("rate", ctypes.c_double),
    )


def supported() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def instruction_set() -> str:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "avx2"
    return "avx512_bf16" if torch_private.cpu_has_avx512_bf16() else "avx512"


def build() -> bool:
    """Whether the kernel can be used. If building it fails, the user is told."""
    try:
        return supported() and bool(library(instruction_set()))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = str(getattr(error, "stderr", error)).strip().partition("\n")[0]
        console.say(
            f"The attention kernel was not built, so torch's slower one is used: {reason}\n"
            "Install g++, or set compile.cpu_attention=false."
        )
        return False


@cache
def library(instructions: str) -> ctypes.CDLL:
    """Raises OSError or CalledProcessError where it cannot be built."""
    source, flags = Path(__file__).with_name("attention.cpp"), _FLAGS + INSTRUCTION_SETS[instructions]

    def make(folder: Path) -> None:
        command = [os.environ.get("CXX", "g++"), *flags, str(source), "-o", str(folder / "attention.so")]
        subprocess.run(command, check=True, capture_output=True, text=True)

    texts = [path.read_text() for path in (source, source.with_name("tiles.h"))]
    return ctypes.CDLL(str(cached("kernels", [texts, flags, platform.libc_ver()], make) / "attention.so"))


def _run(function: str, behind: int, ahead: int, rate: float, seed: Tensor, **tensors: Tensor) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    tokens, heads, size = tensors["query"].shape
    key, value = tensors["key"], tensors["value"]
    # The kernel would read past them in silence.
    assert tokens == tensors["edges"][-1] and key.shape == value.shape == (tokens, key.shape[1], size)
    assert heads % key.shape[1] == 0 and tensors["query"].dtype == key.dtype == value.dtype in _DTYPES
    job = _Job(
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        sequences=len(tensors["edges"]) - 1,
        heads=heads,
        shared_heads=key.shape[1],
        size=size,
        bf16=key.dtype == torch.bfloat16,
        behind=behind,
        ahead=ahead,
        seed=int(seed),
        threads=torch.get_num_threads(),
        rate=rate,
    )
    getattr(library(instruction_set()), function)(ctypes.byref(job))


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _gradients(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)


@torch.library.custom_op("loomtrain::attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, seed: Tensor, behind: int, ahead: int, rate: float
) -> tuple[Tensor, Tensor]:
    out, log_sums = _results(query)
    inputs = {"query": query, "key": key, "value": value, "edges": edges}
    _run("attend", behind, ahead, rate, seed, **inputs, out=out, log_sums=log_sums)
    return out, log_sums


@torch.library.custom_op("loomtrain::attend_backward", mutates_args=())
def _attend_backward(
    d_out: Tensor, saved: list[Tensor], behind: int, ahead: int, rate: float
) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, seed = saved
    d_query, d_key, d_value = _gradients(d_out)
    named = dict(zip(("out", "log_sums", "query", "key", "value", "edges"), inputs, strict=True))
    _run(
        "attend_backward",
        behind,
        ahead,
        rate,
        seed,
        **named,
        d_out=d_out,
        d_query=d_query,
        d_key=d_key,
        d_value=d_value,
    )
    return d_query, d_key, d_value


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.numbers = inputs[:5], inputs[5:]
    ctx.shared_heads = tensors[1].shape[1]
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_query, *by_query_head = _attend_backward(d_out, list(ctx.saved_tensors), *ctx.numbers)
    if ctx.shared_heads < d_query.shape[1]:
        by_query_head = [each.unflatten(1, (ctx.shared_heads, -1)).sum(2) for each in by_query_head]
    return d_query, *by_query_head, None, None, None, None, None


_attend.register_fake(_results)
_attend_backward.register_fake(_gradients)
_attend.register_autograd(_backward, setup_context=_setup_context)


def suits(query: Tensor, *_: Any) -> bool:
    """In bf16, torch's products use AMX where the CPU has it, and ours do not."""
    return query.dtype == torch.float32 or (query.dtype == torch.bfloat16 and not torch_private.cpu_has_amx())


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    causal: bool,
    rate: float,
    window: int | None = None,
) -> Tensor:
    edges, reach = cu_seqlens.long(), (window or longest) - 1
    return _attend(q, k, v, edges, new_seed() if rate else edges[0], reach, 0 if causal else reach, rate)[0]
