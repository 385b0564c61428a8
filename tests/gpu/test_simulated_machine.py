"""The simulated GPU's streams, counts and switches."""

import os

import pytest
import torch
import torch.distributed as dist
from helpers.simulated import on_gpus, try_on_gpus

MIB = 2**20


def use_two_streams(side_waits, default_waits):
    side = torch.cuda.Stream()
    x = torch.ones(8, device="cuda")
    if side_waits:
        side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        x.mul_(2)
    if default_waits:
        torch.cuda.default_stream().wait_stream(side)
    return x.neg().tolist()


def test_streams_that_wait_for_each_other_do_not_race():
    assert on_gpus(1, use_two_streams, True, True) == [-2] * 8


@pytest.mark.parametrize(
    ("side_waits", "default_waits", "race"),
    [
        (False, True, "Race: mul_ writes memory that fill_ writes"),
        (True, False, "Race: neg reads memory that mul_ writes"),
    ],
)
def test_a_stream_that_does_not_wait_races(side_waits, default_waits, race):
    result = try_on_gpus(1, use_two_streams, side_waits, default_waits)
    assert result.status != 0
    assert race in result.output
    assert "in use_two_streams" in result.output


def share_pinned_memory_between_streams():
    pinned = torch.zeros(8).pin_memory()
    pinned.copy_(torch.ones(8, device="cuda"), non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        pinned.cuda(non_blocking=True)


def test_streams_can_race_for_pinned_memory():
    result = try_on_gpus(1, share_pinned_memory_between_streams)
    assert result.status != 0
    assert "Race:" in result.output


def on_two_ranks(work):
    """Fork a second rank, and return what the first one's work does."""
    second = os.fork()
    rank = 0 if second else 1
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    if second:
        return work(rank)
    try:
        work(rank)
    finally:
        os._exit(0)


def each_collective(rank):
    own = torch.tensor([1.0, 2.0], device="cuda") + 10 * rank
    summed = own.bfloat16()
    dist.all_reduce(summed)
    gathered = own.new_empty(4)
    dist.all_gather_single(gathered, own)
    scattered = own.new_empty(1)
    dist.reduce_scatter_single(scattered, own, dist.ReduceOp.MAX)
    traded = torch.empty_like(own)
    dist.all_to_all_single(traded, own)
    dist.broadcast(own, 1)
    return [tensor.tolist() for tensor in (summed, gathered, scattered, traded, own)]


def test_collectives_give_their_results():
    expected = [[12, 14], [1, 2, 11, 12], [11], [1, 11], [11, 12]]
    assert on_gpus(2, on_two_ranks, each_collective) == expected


def maximum_with_nans(rank):
    values = torch.ones(2, device="cuda")
    values[rank] = torch.nan
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def test_a_maximum_passes_over_nan_as_nccls_does():
    assert on_gpus(2, on_two_ranks, maximum_with_nans) == [1, 1]


def reduce_different_sizes(rank):
    dist.all_reduce(torch.ones(2 + rank, device="cuda"))


def reduce_by_different_operations(rank):
    operation = dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(2, device="cuda"), operation)


def broadcast_from_different_roots(rank):
    dist.broadcast(torch.ones(2, device="cuda"), rank)


@pytest.mark.parametrize(
    "work",
    [reduce_different_sizes, reduce_by_different_operations, broadcast_from_different_roots],
)
def test_ranks_that_disagree_on_a_collective_are_reported(work):
    result = try_on_gpus(2, on_two_ranks, work)
    assert result.status != 0
    assert "The ranks disagree" in result.output


def count_some_work():
    from simulated_gpu.library import counts
    from simulated_gpu.traffic import bytes_moved

    table = torch.ones(1000, 8, device="cuda")
    rows = torch.zeros(5, dtype=torch.int64, device="cuda")
    before = counts()
    with bytes_moved() as moved:
        x = table.index_select(0, rows)
        x += table[0]
        (x @ table.T).bfloat16()[0, 0].item()
    counted = counts() - before
    return counted.launches, counted.host_waits, dict(moved)


def test_launches_waits_and_bytes_are_counted():
    launches, host_waits, moved = on_gpus(1, count_some_work)
    assert (launches, host_waits) == (5, 1)
    assert moved == {
        "index_select": 5 * 8 + 2 * 40 * 4,  # the indices, and five rows read and written
        "add_": 8 * 4 + 2 * 40 * 4,
        "copy_": 5000 * (4 + 2),
    }


def describe_gpus():
    gpu = torch.cuda.get_device_properties(0)
    return torch.cuda.device_count(), gpu.name, gpu.major, gpu.total_memory


def test_the_gpus_are_those_asked_for():
    found = on_gpus(3, describe_gpus, model="t4", memory_mib=100)
    assert found == (3, "Tesla T4", 7, 100 * MIB)


def allocate(size):
    torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"memory_mib": 30}, "CUDA out of memory"),
        ({"driver": 12080}, "driver on your system is too old"),
    ],
)
def test_torch_meets_the_fault_that_is_switched_on(switches, message):
    result = try_on_gpus(1, allocate, 40 * MIB, **switches)
    assert result.status != 0
    assert message in result.output
