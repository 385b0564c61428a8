"""TorchTPU 0.2, the oldest that is supported.

Its torch.tpu has none of the device calls, which raise in the real one.
"""

import math
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from plug_in import AT_IMPORT, noting, register


def set_tpu_launch_env(*, nnodes, nproc_per_node):
    env = os.environ
    assert "LOCAL_RANK" not in env, "only the parent may decide these"
    hosts = [host for host in env.get("TPU_WORKER_HOSTNAMES", "").split(",") if host]
    if (hosts or nnodes > 1) and len(hosts) != nnodes:
        raise ValueError("nnodes and TPU_WORKER_HOSTNAMES disagree")
    if nnodes > 1 and "JOB_COMPLETION_INDEX" not in env:
        raise ValueError("JOB_COMPLETION_INDEX is unset")
    if nproc_per_node not in (1, 2, 4, 8):  # those of a v5p
        raise RuntimeError(f"No TPU topology found for count: {nproc_per_node}")
    env.setdefault(
        "TORCH_TPU_SLICEBUILDER_ADDRESSES", ",".join(["127.0.0.1:1"] * nnodes * nproc_per_node)
    )
    env.setdefault("TORCH_TPU_TOPOLOGY", f"1,{nproc_per_node},1")  # of this host alone


def load():
    made = []  # the groups so far of a partition that is not complete yet

    def before_group():
        ranks = int(AT_IMPORT["WORLD_SIZE"])
        assert len(AT_IMPORT["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) == ranks
        assert math.prod(map(int, AT_IMPORT["TORCH_TPU_TOPOLOGY"].split(","))) == ranks

    def new_group(ranks, timeout, backend=None, pg_options=None):
        """The real one waits until every rank of the world has joined one group of that size."""
        if backend != "gloo":
            assert all(
                len(other) == len(ranks) and not set(other) & set(ranks) for other in made
            ), (made, ranks)
            made.append(ranks)
            if len(made) * len(ranks) == dist.get_world_size():
                made.clear()
        return plain_group(ranks, timeout, backend, pg_options)

    def manual_seed(seed):
        assert not made, f"{made} do not cover the world"
        noting("seed")(seed)

    plain_group = dist.new_group
    dist.new_group = new_group
    register("tpu", "tpu_dist", "tpu", before_group)
    torch.tpu = SimpleNamespace(
        distributed=SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env),
        manual_seed=manual_seed,
        get_device_properties=lambda: SimpleNamespace(
            name="TPU v5p", total_memory=95 * 2**30, multi_processor_count=1
        ),
    )
    torch.accelerator.current_accelerator = lambda check_available=False: (
        torch.device("tpu") if check_available and "LOCAL_RANK" not in os.environ else None
    )
    torch.accelerator.max_memory_allocated = noting("peak", 1234)
