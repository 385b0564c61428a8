"""torch-xla 2.9 on TPUs, whose runtime numbers the processes in an order of its own."""

import os

import torch
import torch.distributed as dist
from plug_in import module, note, noting, register


def rendezvous(url, **_):
    """Without an agent's store, the real one serves a store in the process that it numbers 0."""
    env = os.environ
    ranks = int(env["WORLD_SIZE"])
    index = ranks - 1 - int(env["RANK"])
    serves = index == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_first_host = int(env["RANK"]) < int(env["LOCAL_WORLD_SIZE"])
    assert is_first_host or not serves, "the others would wait for it at the first host"
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), ranks, is_master=serves)
    yield store, index, ranks


def load():
    def new_group(ranks, timeout, backend=None, pg_options=None):
        return plain_group(ranks, timeout, backend)

    def sync():
        note("cache", os.environ["XLA_PERSISTENT_CACHE_PATH"])

    if "LOCAL_RANK" not in os.environ:
        return  # so the parent fails if it imports any of these
    register(None, "xla", None, before_group=lambda: None)
    dist.register_rendezvous_handler("xla", rendezvous)
    plain_group = dist.new_group
    dist.new_group = new_group
    hosts = os.environ["TPU_WORKER_HOSTNAMES"].split(",")
    module("torch_xla", device=lambda: torch.device("cpu"), sync=sync)
    module("torch_xla._internal.tpu", num_tpu_workers=lambda: len(hosts))
    module("torch_xla.backends", set_mat_mul_precision=noting("precision"))
    module("torch_xla.distributed.xla_backend")
    module(
        "torch_xla.core.xla_model",
        set_rng_state=noting("seed"),
        get_memory_info=lambda device: {"peak_bytes_used": 1234},
    )
    module("torch_xla.debug.metrics", counter_value=lambda name: 3)
