"""How fast the device's kernels, memory and links are, and its host, with all ranks at work."""

import math
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from loomtrain.devices.stopwatch import Stopwatch
from loomtrain.diagnostics.doctor import report
from loomtrain.diagnostics.doctor.bench import Bench, tiny_run
from loomtrain.diagnostics.doctor.check import DTYPE_NAMES, ONE_DEVICE, Check, Finding
from loomtrain.parallel.mesh import Mesh
from loomtrain.specs.layout import Layout

_MIB = 1 << 20
_LONG_ENOUGH = 0.01  # seconds for one product
_TIMED_BLOCKS = 12  # so many that the embedding and the head hardly count
_TIMED_PASSES = 4


def checks(bench: Bench) -> Iterator[Check]:
    yield Check(report.MATMUL, partial(_matmul, bench))
    yield Check(report.ATTENTION, partial(_attention, bench))
    yield Check(report.MEMORY, partial(_memory, bench))
    if not bench.device.capabilities.compiles_every_operation:
        yield Check(report.HOST, partial(_host, bench))
    if bench.local_ranks > 1:
        yield Check(report.WITHIN_NODE, partial(_links, bench, within_node=True), ONE_DEVICE)
    if bench.ranks > bench.local_ranks:
        between_nodes = partial(_links, bench, within_node=False)
        yield Check(report.BETWEEN_NODES, between_nodes, "trainer.num_nodes=1")


def _matmul(bench: Bench) -> Iterator[Finding]:
    stopwatch = Stopwatch(bench.device, bench.dtype)
    rate = 0.0
    for size in (512, 1024, 2048, 4096, 8192):
        # At this scale, repeated products neither vanish nor overflow.
        matrix = torch.randn(size, size) / math.sqrt(size)
        matrix = matrix.to(bench.device.torch_device, bench.dtype)
        seconds = stopwatch.seconds(matrix.mm, matrix)
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH:  # the next size would take eight times as long
            break

    text = f"{rate / 1e12:.3g} TFLOP/s in {DTYPE_NAMES[bench.dtype]}"
    peak = bench.device.peak_bf16_flops() if bench.dtype == torch.bfloat16 else None
    if peak:
        text += f", {rate / peak:.0%} of the vendor's figure"
    yield Finding(text, rate=rate)


def _attention(bench: Bench) -> Iterator[Finding]:
    stopwatch = Stopwatch(bench.device, bench.dtype)
    if bench.on_cpu:
        rate = stopwatch.attention_rate([512], heads=4, size=64, causal=True, dropout=0.0)
    else:
        rate = stopwatch.attention_rate([4096], heads=32, size=128, causal=True, dropout=0.0)
    yield Finding(f"{rate / 1e12:.3g} TFLOP/s, forward and backward", rate=rate)


def _memory(bench: Bench) -> Iterator[Finding]:
    size = 64 * _MIB if bench.on_cpu else 1024 * _MIB
    rate = Stopwatch(bench.device, bench.dtype).memory_rate(size)
    yield Finding(f"{rate / 1e9:.3g} GB/s", rate=rate)


def _host(bench: Bench) -> Iterator[Finding]:
    """Time a block that is so small that the device waits for Python to launch its kernels."""
    alone = Layout()
    run = tiny_run(bench.config, bench.mesh(alone), bench.dtype, alone, layers=_TIMED_BLOCKS)
    best = math.inf
    for _ in range(_TIMED_PASSES):
        one_micro_batch = run.training_batch(0)[:1]
        started = time.perf_counter()
        run.train_step.forward_backward(one_micro_batch, 0)
        best = min(best, time.perf_counter() - started)
    seconds = best / _TIMED_BLOCKS
    text = f"{seconds * 1e3:.2g} ms for both passes of a tiny block, uncompiled"
    yield Finding(text, rate=1 / seconds)


def _links(bench: Bench, within_node: bool) -> Iterator[Finding]:
    """Time the two collectives of a ZeRO-1 step, or of a tensor-parallel one."""
    layout = Layout(dp=bench.ranks // bench.local_ranks, tp=bench.local_ranks)
    timeout = bench.config.trainer.hang_timeout
    mesh = Mesh(layout, bench.launched.rank, bench.device, layout.tp, timeout)
    group = mesh.tp if within_node else mesh.dp
    collectives = bench.device.collectives(group)

    def there_and_back(parts: Tensor) -> Tensor:
        wait = collectives.start_reduce_scatter(parts)
        if wait is not None:
            wait()
        collectives.all_gather(parts)
        return parts

    size = 8 * _MIB if bench.on_cpu else 256 * _MIB
    elements = size // torch.float32.itemsize
    parts = torch.zeros(group.size, elements // group.size, device=bench.device.torch_device)
    sent_bytes = 2 * parts[1:].nbytes  # in each collective, all parts but one
    rate = sent_bytes / Stopwatch(bench.device, bench.dtype).seconds(there_and_back, parts)
    yield Finding(f"{rate / 1e9:.3g} GB/s from each rank", rate=rate)
