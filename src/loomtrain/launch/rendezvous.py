"""The store in which a job's ranks meet."""

import os
import socket
import time
from datetime import timedelta
from uuid import uuid4

import torch.distributed as dist

from loomtrain.devices.base import Device
from loomtrain.errors import RunError
from loomtrain.launch.environment import LOOPBACK, RankEnv

_POLL = 0.2  # seconds


def connect(device: Device, rank_env: RankEnv, url: str, seconds: float) -> dist.Store:
    """Create the default process group, and return its store."""
    if rank_env.address == LOOPBACK:  # or the ranks would listen on the network, or look up the host's name
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = loopback
    timeout = timedelta(seconds=seconds)
    try:
        store, rank, ranks = next(
            dist.rendezvous(device.init_method(url), rank_env.rank, rank_env.ranks, timeout=timeout)
        )
        store.set_timeout(timeout)
        shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = dist.PrefixStore(this_attempt(store, rank, ranks, seconds) if shared else "loomtrain", store)
        dist.init_process_group(device.backend, timeout=timeout, world_size=ranks, rank=rank, store=store)
    except (dist.DistStoreError, dist.DistNetworkError, TimeoutError) as error:
        if url.startswith("file:"):
            raise
        raise RunError(
            f"The {rank_env.ranks} ranks could not connect at {rank_env.address}, port {rank_env.port} "
            f"(trainer.hang_timeout={seconds:g} seconds): {str(error).partition(chr(10))[0]}\n"
            "Check that every node has started and can reach that address. MASTER_ADDR and MASTER_PORT choose another."
        ) from error
    return store


def this_attempt(store: dist.Store, rank: int, ranks: int, seconds: float) -> str:
    """A new name that all ranks agree on. torchrun's store outlives a restart, with the addresses of dead ranks in it.

    Its count of restarts will not do, since that differs between nodes. Instead each rank takes a ticket, and believes
    only a name that was posted after that ticket was taken, which no earlier attempt can have done.
    """
    store, deadline = dist.PrefixStore("loomtrain/attempts", store), time.monotonic() + seconds
    name, ticket = uuid4().hex, store.add("tickets", 1)
    while time.monotonic() < deadline:
        if rank == 0:
            store.set("latest", f"{name} {store.add('tickets', 0)}")
            if store.add(name, 0) == ranks - 1:
                return name
        else:
            name, tickets = store.get("latest").decode().split()
            if int(tickets) >= ticket:
                store.add(name, 1)
                return name
        time.sleep(_POLL)
    raise TimeoutError("Not all of them arrived.")


def disconnect(store: dist.Store) -> None:
    """Not after an error: it would wait for ranks that are waiting for this one."""
    if store.add("left", 1) == dist.get_world_size():
        store.set("empty", "")
    elif dist.get_rank() == 0:  # the store ends with this process, and the others may still be reading from it
        store.wait(["empty"])
    dist.destroy_process_group()
