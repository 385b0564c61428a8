"""Every use of a private torch API. tests/test_torch_private.py fails when torch moves one."""

import torch


def cpu_computes_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def mark_length_dynamic(tensor: torch.Tensor, typical: int) -> None:
    """Let one graph serve every size of the first dimension, tuned for `typical` whichever size it meets first."""
    torch._dynamo.mark_dynamic(tensor, 0, hint_override=typical)


def graph_counts() -> tuple[int, int]:
    """The graphs that this process compiled, and those that it took from the cache."""
    from torch._dynamo.utils import counters

    counts = counters["inductor"]
    return counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"], counts["fxgraph_cache_hit"]


def configure_compiler() -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    dynamo.recompile_limit = 64
    # A backward graph is otherwise compiled on first use, which compiling ahead never reaches.
    functorch.force_non_lazy_backward_lowering = True
    inductor.compile_threads = 1  # each rank would start a pool of workers, at a few hundred MB each


def compiler_error() -> type[Exception]:
    from torch._dynamo.exc import BackendCompilerFailed, ShortenTraceback

    assert issubclass(BackendCompilerFailed, ShortenTraceback)  # Inductor's errors are too
    return ShortenTraceback
