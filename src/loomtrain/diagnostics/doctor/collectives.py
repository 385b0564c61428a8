"""Each collective that training uses, on small whole numbers, whose sums are exact in any order."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain.diagnostics.doctor.bench import Bench
from loomtrain.diagnostics.doctor.check import (
    DTYPE_NAMES,
    ONE_DEVICE,
    PORTABLE,
    Check,
    Finding,
    compare,
)
from loomtrain.parallel import expert_parallel
from loomtrain.parallel.pipeline_parallel import run_pipeline
from loomtrain.specs.layout import Layout

_ELEMENTS = 1 << 20  # libraries change their algorithm with the size, and buckets are large
_MICRO_BATCHES = 3
_ROW_WIDTH = 256


def checks(bench: Bench) -> Iterator[Check]:
    if bench.ranks == 1:
        return
    simpler = PORTABLE if bench.on_eager_cpu else ONE_DEVICE
    yield Check("all-reduce", partial(_all_reduce, bench), ONE_DEVICE)
    yield Check("all-gather", partial(_all_gather, bench), simpler)
    yield Check("reduce-scatter", partial(_reduce_scatter, bench), simpler)
    if bench.device.capabilities.all_to_all:
        yield Check("all-to-all", partial(_all_to_all, bench), simpler)
    yield Check("send and receive", partial(_send_and_receive, bench), simpler)


class _Terms:
    """Two known tensors of shape [ranks, elements], and this rank's contribution to their sum.

    Each element has a term from just two ranks, so bf16 holds the sum however many ranks there are.
    """

    def __init__(self, bench: Bench, dtype: torch.dtype) -> None:
        self.group = bench.mesh(Layout(dp=bench.ranks)).dp
        self.device = bench.device
        self.dtype = dtype
        index = torch.arange(_ELEMENTS // bench.ranks * bench.ranks).view(bench.ranks, -1)
        self.first = 1 + index % 101
        self.second = 1 + index % 97
        own_first = torch.where(index % bench.ranks == self.group.rank, self.first, 0)
        own_second = torch.where((index + 1) % bench.ranks == self.group.rank, self.second, 0)
        self.contribution = (own_first + own_second).to(bench.device.torch_device, dtype)

    def compare(self, what: str, found: Tensor, expected: Tensor) -> Finding:
        self.device.mark_step()
        return compare(f"{what} in {DTYPE_NAMES[self.dtype]}", found, expected.float(), tolerance=0)


def _all_reduce(bench: Bench) -> Iterator[Finding]:
    terms = _Terms(bench, torch.float32)
    expected_sum = terms.first + terms.second
    total = terms.group.all_reduce(terms.contribution.clone())
    yield terms.compare("the sum", total, expected_sum)

    maximum = terms.group.all_reduce(terms.contribution.clone(), dist.ReduceOp.MAX)
    yield terms.compare("the maximum", maximum, torch.maximum(terms.first, terms.second))

    few_numbers = bench.launched.world.all_reduce(terms.contribution[0, :5].clone())
    yield terms.compare("the sum of a step's figures", few_numbers, expected_sum[0, :5])


def _all_gather(bench: Bench) -> Iterator[Finding]:
    for dtype in bench.dtypes:
        terms = _Terms(bench, dtype)
        rank = terms.group.rank
        parts = torch.zeros_like(terms.contribution)
        parts[rank] = terms.first[rank].to(parts)
        bench.device.collectives(terms.group).all_gather(parts)
        yield terms.compare("the result", parts, terms.first)


def _reduce_scatter(bench: Bench) -> Iterator[Finding]:
    for dtype in bench.dtypes:
        terms = _Terms(bench, dtype)
        rank = terms.group.rank
        collectives = bench.device.collectives(terms.group)
        expected = terms.first[rank] + terms.second[rank]
        yield terms.compare("the sum", collectives.reduce_scatter(terms.contribution), expected)

        wait = collectives.start_reduce_scatter(terms.contribution)
        if wait is not None:
            wait()
        yield terms.compare("the sum in place", terms.contribution[rank], expected)


def _all_to_all(bench: Bench) -> Iterator[Finding]:
    for dtype in bench.dtypes:
        terms = _Terms(bench, dtype)
        yield _exchange_equal_parts(bench, terms)
        yield _exchange_unequal_parts(bench, terms)


def _exchange_equal_parts(bench: Bench, terms: _Terms) -> Finding:
    """Do as context parallelism does. Each part tells its sender and its receiver."""
    rank = terms.group.rank
    parts = (terms.first + terms.second[rank]).to(terms.contribution)
    received = bench.device.collectives(terms.group).all_to_all(parts)
    return terms.compare("what was received", received, terms.first[rank] + terms.second)


def _exchange_unequal_parts(bench: Bench, terms: _Terms) -> Finding:
    """Do as expert parallelism does, where some ranks get no rows from a sender."""
    rank = terms.group.rank
    sent = [_rows_between(rank, other) for other in range(bench.ranks)]
    expected = [_rows_between(other, rank) for other in range(bench.ranks)]
    received = expert_parallel.all_to_all(
        terms.group,
        [len(rows) for rows in sent],
        [len(rows) for rows in expected],
        torch.cat(sent).to(terms.contribution),
    )
    return terms.compare("what was received in unequal parts", received, torch.cat(expected))


def _rows_between(sender: int, receiver: int) -> Tensor:
    rows = (1 + sender + 2 * receiver) % 3 * 64  # a rank always sends some to itself
    index = torch.arange(rows * _ROW_WIDTH).view(rows, _ROW_WIDTH)
    return 1 + (index + 7 * sender + 31 * receiver) % 101


def _send_and_receive(bench: Bench) -> Iterator[Finding]:
    for dtype in bench.dtypes:
        yield from _through_a_pipeline(bench, dtype)


def _through_a_pipeline(bench: Bench, dtype: torch.dtype) -> Iterator[Finding]:
    """Pass known values through stages that change nothing.

    The loss is half the sum of their squares, so the same values come back as the gradient.
    """
    mesh = bench.mesh(bench.pipeline)
    device = bench.device.torch_device
    counter = torch.arange(_ELEMENTS // 16) + mesh.dp.rank
    sent = [1.0 + (counter + 7 * index) % 101 for index in range(_MICRO_BATCHES)]
    received: dict[int, Tensor] = {}

    def forward(stage: int, index: int, x: Tensor | None) -> Tensor:
        if x is None:
            x = sent[index].to(device, dtype, copy=True).requires_grad_()
        received[index] = x
        if stage < mesh.layout.stages - 1:
            return x.clone()
        return x.float().square().sum() / 2

    def allocate(index: int) -> Tensor:
        return torch.empty_like(sent[index], dtype=dtype, device=device)

    run_pipeline(mesh, _MICRO_BATCHES, forward, allocate)
    name = DTYPE_NAMES[dtype]
    for index, values in enumerate(sent):
        gradient = received[index].grad
        assert gradient is not None
        yield compare(f"what was sent forward in {name}", received[index], values, tolerance=0)
        yield compare(f"what was sent backward in {name}", gradient, values, tolerance=0)
