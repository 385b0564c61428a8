"""How fast the device multiplies matrices, and how fast its links are, with all ranks at work."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from loomtrain.config.layout import Layout
from loomtrain.devices.base import Device
from loomtrain.parallel.mesh import Mesh
from loomtrain.preflight.doctor.bench import Bench
from loomtrain.preflight.doctor.check import NAMES, Check, Finding
from loomtrain.preflight.doctor.collectives import ALONE
from loomtrain.preflight.doctor.report import BETWEEN_NODES, MATMUL, WITHIN_NODE

_IN_A_ROW = 4  # operations, between two waits for the device


def checks(bench: Bench) -> Iterator[Check]:
    yield Check(MATMUL, partial(_matmul, bench))
    if bench.local_ranks > 1:
        yield Check(WITHIN_NODE, partial(_link, bench, within=True), ALONE)
    if bench.ranks > bench.local_ranks:
        yield Check(BETWEEN_NODES, partial(_link, bench, within=False), "trainer.num_nodes=1")


def _seconds(device: Device, operation: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The best of a few tries. Each result feeds the next, or a lazy device would skip the work."""
    best = math.inf
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(_IN_A_ROW):
            x = operation(x)
        device.mark_step()
        x[0, :1].cpu()
        best = min(best, time.perf_counter() - started)
    return best / _IN_A_ROW


def _matmul(bench: Bench) -> Iterator[Finding]:
    dtype, rate = bench.dtypes[-1], 0.0
    for size in (512, 1024, 2048, 4096, 8192):
        x = (torch.randn(size, size) / math.sqrt(size)).to(bench.device.torch_device, dtype)
        seconds = _seconds(bench.device, x.mm, x)
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > 0.01:  # long enough to time, and the next would take eight times as long
            break
    peak = bench.device.peak_bf16_flops() if dtype == torch.bfloat16 else None
    share = f", {rate / peak:.0%} of the vendor's figure" if peak else ""
    yield Finding(f"{rate / 1e12:.3g} TFLOP/s in {NAMES[dtype]}{share}", rate=rate)


def _link(bench: Bench, within: bool) -> Iterator[Finding]:
    """Through the two collectives of a ZeRO-1 or a tensor-parallel step."""
    layout = Layout(dp=bench.ranks // bench.local_ranks, tp=bench.local_ranks)
    mesh = Mesh(layout, bench.launched.rank, bench.device, layout.tp, bench.config.trainer.hang_timeout)
    group, size = mesh.tp if within else mesh.dp, 1 << (23 if bench.on_cpu else 28)  # bytes
    collectives = bench.device.collectives(group)

    def there_and_back(parts: Tensor) -> Tensor:
        if wait := collectives.start_reduce_scatter(parts):
            wait()
        collectives.all_gather(parts)
        return parts

    parts = torch.zeros(group.size, size // 4 // group.size, device=bench.device.torch_device)
    rate = 2 * parts[1:].nbytes / _seconds(bench.device, there_and_back, parts)
    yield Finding(f"{rate / 1e9:.3g} GB/s from each rank", rate=rate)
