"""In a job of a thousand GPUs, the ranks' collectives match. Each rank is simulated alone."""

from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from helpers.every_task import PARALLEL
from helpers.simulated import ON_GPU, on_gpus
from simulated_gpu.lone_rank import lone_rank
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loomtrain import load_config
from loomtrain.engine.fake_rank import fake_batch
from loomtrain.resolve.layout import layout_of


class Collective(NamedTuple):
    """A call that all ranks of a group must make alike."""

    ranks: tuple
    name: str
    tensors: tuple  # each one's shape, dtype and name
    route: tuple | None = None  # the sender and the receiver, if it is between two ranks


class CollectiveLog(TorchDispatchMode):
    def __init__(self, named_tensors):
        """A collective on one of `named_tensors` is noted with that tensor's name."""
        super().__init__()
        self.collectives = []
        self.name_of_storage = {}
        for name, tensor in named_tensors.items():
            self.name_of_storage[tensor.untyped_storage()] = name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
            self._note_collective(func._opname, args, tensors)
        return func(*args, **(kwargs or {}))

    def _note_collective(self, name, args, tensors):
        described = tuple(
            (tuple(tensor.shape), tensor.dtype, self.name_of_storage.get(tensor.untyped_storage()))
            for tensor in tensors
        )
        if name in ("send", "recv_"):
            peer = args[2]
            route = (dist.get_rank(), peer) if name == "send" else (peer, dist.get_rank())
            self.collectives.append(Collective(tuple(sorted(route)), "transfer", described, route))
            return

        boxed = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
        group_name = dist.ProcessGroup.unbox(boxed).group_name
        group = dist.distributed_c10d._resolve_process_group(group_name)
        ranks = tuple(dist.get_process_group_ranks(group))
        self.collectives.append(Collective(ranks, name, described))


def layout_overrides(tp, pp, *more):
    return (
        f"{PARALLEL}.tensor_model_parallel_size={tp}",
        f"{PARALLEL}.pipeline_model_parallel_size={pp}",
        *more,
    )


def uneven_micro_batches(run):
    """Return a count that differs among data-parallel ranks where it may. The last has none."""
    dp = run.mesh.dp
    if run.buckets.in_lockstep:
        return 3
    if dp.rank == dp.size - 1:
        return 0
    return 4 + dp.rank % 2


def collectives_of_a_rank(run):
    named_tensors = {}
    for bucket in run.buckets.all:
        named_tensors[bucket.shards[0].name, "weights"] = bucket.weights
        named_tensors[bucket.shards[0].name, "gradients"] = bucket.gradients

    dp_rank = run.mesh.dp.rank  # the ranks' lengths differ too
    count = uneven_micro_batches(run)
    with CollectiveLog(named_tensors) as log:
        batches = [fake_batch(run, 5 + dp_rank % 7 + index) for index in range(count)]
        run.train_step.run(batches, 0, 1e-3, with_parameter_norm=True)
        run.train_step.evaluate([fake_batch(run, 9 + dp_rank % 3)] * count)
    return log.collectives


def collectives_of_ranks(config, ranks, watched_ranks):
    issued = {}
    for rank in watched_ranks:
        issued[rank] = collectives_of_a_rank(lone_rank(config, ranks, rank))
        dist.destroy_process_group()
    return issued


def assert_each_group_agrees(issued):
    """Check that the watched ranks of each group make the same calls in it. Return the groups."""
    calls_in_group = defaultdict(lambda: defaultdict(list))
    for rank, collectives in issued.items():
        for collective in collectives:
            calls_in_group[collective.ranks][rank].append(collective)
    for group, calls_of_rank in calls_in_group.items():
        first, *others = [calls_of_rank[rank] for rank in group if rank in issued]
        assert all(other == first for other in others), group
    return list(calls_in_group)


def assert_no_deadlock(issued):
    """Check that the ranks take their groups in one order, or each would wait in another."""
    queues = {}
    for rank, collectives in issued.items():
        # A send or a receive does not wait.
        queues[rank] = [collective.ranks for collective in collectives if collective.route is None]

    while any(queues.values()):
        waiting_in = {rank: queue[0] for rank, queue in queues.items() if queue}
        released = []
        for rank, group in waiting_in.items():
            if all(waiting_in.get(member) == group for member in group if member in queues):
                released.append(rank)
        assert released, f"deadlock: {waiting_in}"
        for rank in released:
            queues[rank].pop(0)


ZERO1 = f"{PARALLEL}.zero1=true", "model.activations_checkpoint_granularity=full"
INTERLEAVED = (f"{PARALLEL}.virtual_pipeline_model_parallel_size=2",)
ZERO3 = f"{PARALLEL}.zero_stage=3", f"{PARALLEL}.zero_shard_size=4"


@pytest.mark.parametrize(
    ("model", "ranks", "overrides"),
    [
        ("llama_tied", 1024, layout_overrides(4, 4, *ZERO1)),
        ("bert_masked", 512, layout_overrides(2, 2, *INTERLEAVED)),
        ("llama_tied", 64, layout_overrides(2, 2, *ZERO3)),
    ],
)
def test_the_ranks_of_each_group_issue_the_same_collectives_in_one_order(
    zoo, model, ranks, overrides
):
    without_data = "data.global_batch_size=2048", "data.train_dir=missing"
    config = load_config(zoo.config(model), [ON_GPU, *overrides, *without_data])
    layout = layout_of(config, ranks)
    watched_ranks = []
    for pp_rank in range(layout.pp):
        for dp_rank in (0, 1, layout.dp - 1):
            watched_ranks += [layout.rank(pp_rank, dp_rank, tp_rank) for tp_rank in (0, 1)]

    issued = on_gpus(8, collectives_of_ranks, config, ranks, watched_ranks, values=0)
    groups = assert_each_group_agrees(issued)
    assert {len(group) for group in groups} >= {2, layout.tp, layout.zero_ranks(), ranks}
    assert_no_deadlock(issued)
