"""One rank: join the others, build the run, do the work."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loomtrain import console
from loomtrain.config import Config
from loomtrain.config.derive import layout_of, max_seconds_of
from loomtrain.devices.base import Device
from loomtrain.errors import RunError
from loomtrain.inputs import Inputs
from loomtrain.launch.place import LOOPBACK, Place
from loomtrain.parallel.mesh import Mesh
from loomtrain.run import Run, build
from loomtrain.stop import Stop

MEMORY_ADVICE = (
    "These need less memory: a smaller data.micro_batch_size, model.activations_checkpoint_granularity=full, "
    "distributed_strategy.zero1=true on more ranks, a larger distributed_strategy.tensor_model_parallel_size or "
    "pipeline_model_parallel_size, a shorter data.seq_length."
)


@dataclass(frozen=True)
class Job:
    config: Config
    inputs: Inputs
    device: type[Device]
    work: Callable[[Run, Stop], Any]
    started: float  # on the wall clock


def join(
    job: Job, place: Place, rendezvous: str = "env://", beat: Callable[[bool], None] = lambda watched: None
) -> Any:
    config, trainer = job.config, job.config.trainer
    _connect(job, place, rendezvous)
    rank = dist.get_rank()  # a TPU slice numbers its chips itself
    console.speak_if(rank == 0)
    device = job.device(place.local_rank, place.local_ranks, trainer.deterministic)
    try:
        kv_heads = job.inputs.task.architecture.kv_heads
        mesh = Mesh(layout_of(config, place.ranks), rank, device, kv_heads, trainer.hang_timeout)
        stop = Stop(job.started + max_seconds_of(config), trainer.shutdown_timeout, beat)
        result = job.work(build(config, job.inputs, mesh), stop)
    except OSError as error:  # a full disk, a store that does not answer
        raise RunError(f"{type(error).__name__}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RunError(f"Out of memory: {str(error).partition(chr(10))[0]}\n{MEMORY_ADVICE}") from error
        raise
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are waiting for this one
    return result


def _connect(job: Job, place: Place, rendezvous: str) -> None:
    seconds = job.config.trainer.hang_timeout
    if place.address == LOOPBACK:  # or the ranks would listen on the network, or look up the host's name
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = loopback
    method = job.device.rendezvous(rendezvous)
    try:
        dist.init_process_group(job.device.backend, method, timedelta(seconds=seconds), place.ranks, place.rank)
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        if rendezvous.startswith("file:"):
            raise
        raise RunError(
            f"The {place.ranks} ranks did not meet at {place.address}, port {place.port} "
            f"(trainer.hang_timeout={seconds:g} seconds): {str(error).partition(chr(10))[0]}\n"
            "Check that every node has started and can reach that address. MASTER_ADDR and MASTER_PORT choose another."
        ) from error
