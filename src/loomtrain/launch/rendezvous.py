"""The store in which a job's ranks meet."""

import os
import resource
import socket
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import NamedTuple
from uuid import uuid4

import torch.distributed as dist

from loomtrain.errors import RunError
from loomtrain.launch.environment import LOOPBACK, RankEnv

ENVIRONMENT_URL = "env://"  # which stands for MASTER_ADDR and MASTER_PORT
XLA_URL = "xla://"  # the same place, but torch-xla numbers the ranks

_STORE_IS_SERVED = "TORCHELASTIC_USE_AGENT_STORE"  # torchrun sets it, since its agent has the store
_POLL = 0.2  # seconds
_OPEN_FILES = 65536
_COLLECTIVE_LIBRARIES = ("GLOO", "NCCL", "CCOM", "HCCL")  # of the CPU, CUDA, Trainium and Gaudi


class _Meeting(NamedTuple):
    store: dist.Store
    rank: int  # a TPU slice numbers its ranks itself
    ranks: int


def allow_more_open_files() -> None:
    """Raise the soft limit, which is often 1,024: the first rank has a socket for every other."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _OPEN_FILES:
        return
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_to_loopback_if_local(rank_env: RankEnv) -> None:
    """On one host, stop the libraries from listening on the network or looking up its name."""
    if rank_env.address != LOOPBACK:
        return
    interface = next(name for _index, name in socket.if_nameindex() if name.startswith("lo"))
    for library in _COLLECTIVE_LIBRARIES:
        os.environ[f"{library}_SOCKET_IFNAME"] = interface


def connect(backend: str, rank_env: RankEnv, url: str, seconds: float) -> dist.Store:
    """Create the default process group, and return its store."""
    if url.startswith("file:"):  # it is new for each attempt, and has no address to blame
        meeting = _open_store(url, rank_env, seconds)
        return _create_group(backend, meeting, "loomtrain", seconds)

    try:
        meeting = _open_store(url, rank_env, seconds)
        attempt = this_attempt(meeting.store, meeting.rank, meeting.ranks, seconds)
        return _create_group(backend, meeting, attempt, seconds)
    except (dist.DistStoreError, dist.DistNetworkError, OSError) as error:
        cause, _, _details = str(error).partition("\n")
        raise RunError(
            f"The {rank_env.ranks} ranks could not connect at {rank_env.address}, port "
            f"{rank_env.port} (trainer.hang_timeout={seconds:g} seconds): {cause}\n"
            "Check that every node has started and can reach that address. "
            "MASTER_ADDR and MASTER_PORT choose another."
        ) from error


def disconnect(store: dist.Store, rank_env: RankEnv) -> None:
    """Leave the process group. After an error, do not: it would wait for ranks that wait for us."""
    ranks_gone = store.add("left", 1)
    if ranks_gone == dist.get_world_size():
        store.set("empty", "")
    elif rank_env.is_first:
        store.wait(["empty"])  # the store ends with this process, and others may still read it
    dist.destroy_process_group()


@cache
def serve_store(address: str, port: int) -> dist.TCPStore:
    """Serve a store until this process ends. Port 0 takes a free one."""
    descriptor = None
    # torch would listen on every interface whatever the address, so it is handed a socket.
    if address == LOOPBACK:
        listener = socket.create_server((LOOPBACK, port))
        _host, port = listener.getsockname()
        descriptor = listener.detach()
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def this_attempt(store: dist.Store, rank: int, ranks: int, seconds: float) -> str:
    """Wait for all ranks, and return a new name that they agree on.

    The store may hold the addresses of dead ranks: torchrun's outlives a restart, and a script's
    outlives a run. torchrun's count of restarts will not do as a name, since it differs between
    nodes. Instead each rank takes a ticket, and believes only a name that was posted after that
    ticket was taken, which no earlier attempt can have done.
    """
    store = dist.PrefixStore("loomtrain/attempts", store)
    deadline = time.monotonic() + seconds
    ticket = store.add("tickets", 1)
    new_name = uuid4().hex

    while time.monotonic() < deadline:
        name = _post_name(store, new_name, ranks) if rank == 0 else _accept_name(store, ticket)
        if name is not None:
            return name
        time.sleep(_POLL)
    raise TimeoutError("Not all of them arrived.")


def _post_name(store: dist.Store, name: str, ranks: int) -> str | None:
    """Post the name with the tickets taken so far. Return it once all others have accepted it."""
    tickets_taken = store.add("tickets", 0)
    store.set("latest", f"{name} {tickets_taken}")
    acceptances = store.add(name, 0)
    return name if acceptances == ranks - 1 else None


def _accept_name(store: dist.Store, ticket: int) -> str | None:
    name, tickets_taken = store.get("latest").decode().split()
    if int(tickets_taken) < ticket:
        return None
    store.add(name, 1)
    return name


def _open_store(url: str, rank_env: RankEnv, seconds: float) -> _Meeting:
    timeout = timedelta(seconds=seconds)
    serves = rank_env.is_first and os.environ.get(_STORE_IS_SERVED) != "True"
    if url == XLA_URL:
        # torch-xla would serve it in the process that it numbers 0, which may be on any host.
        if serves:
            serve_store(rank_env.address, rank_env.port)
        os.environ[_STORE_IS_SERVED] = "True"

    if url == ENVIRONMENT_URL and serves:
        meeting = _Meeting(serve_store(rank_env.address, rank_env.port), 0, rank_env.ranks)
    else:
        meetings = dist.rendezvous(url, rank_env.rank, rank_env.ranks, timeout=timeout)
        meeting = _Meeting(*next(meetings))
    meeting.store.set_timeout(timeout)
    return meeting


def _create_group(backend: str, meeting: _Meeting, prefix: str, seconds: float) -> dist.Store:
    store = dist.PrefixStore(prefix, meeting.store)
    dist.init_process_group(
        backend,
        timeout=timedelta(seconds=seconds),
        world_size=meeting.ranks,
        rank=meeting.rank,
        store=store,
    )
    return store
