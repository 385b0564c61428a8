"""One rank: join the others, build the run, do the work."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loomtrain.config import Config
from loomtrain.config.derive import layout_of, max_seconds_of
from loomtrain.devices.base import Device
from loomtrain.engine.build import build
from loomtrain.engine.inputs import Inputs
from loomtrain.engine.run import Run
from loomtrain.errors import RunError
from loomtrain.launch.environment import LOOPBACK, RankEnv
from loomtrain.parallel.mesh import Mesh
from loomtrain.utils import console
from loomtrain.utils.signals import PreemptionSignal

MEMORY_ADVICE = (
    "To use less memory, try a smaller data.micro_batch_size, model.activations_checkpoint_granularity=full, "
    "distributed_strategy.zero1=true on more ranks, a larger distributed_strategy.tensor_model_parallel_size or "
    "pipeline_model_parallel_size, or a shorter data.seq_length."
)


Work = Callable[[Run, PreemptionSignal], Any]


@dataclass(frozen=True)
class Job:
    config: Config
    inputs: Inputs
    device: Device
    work: Work
    started: float  # on the wall clock


def run_rank(job: Job, rank_env: RankEnv, rendezvous: str = "env://", heartbeat: Callable[[bool], Any] = bool) -> Any:
    config, trainer = job.config, job.config.trainer
    _connect(job, rank_env, rendezvous)
    rank = dist.get_rank()  # a TPU slice numbers its chips itself
    console.speak_if(rank == 0)
    job.device.setup(rank_env.local_rank, rank_env.local_ranks)
    try:
        kv_heads = job.inputs.task.architecture.kv_heads
        mesh = Mesh(layout_of(config, rank_env.ranks), rank, job.device, kv_heads, trainer.hang_timeout)
        stop = PreemptionSignal(job.started + max_seconds_of(config), trainer.shutdown_timeout, heartbeat)
        result = job.work(build(config, job.inputs, mesh), stop)
    except OSError as error:  # a full disk, a store that does not answer
        raise RunError(f"{type(error).__name__}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RunError(f"Out of memory: {str(error).partition(chr(10))[0]}\n{MEMORY_ADVICE}") from error
        raise
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are waiting for this one
    return result


def _connect(job: Job, rank_env: RankEnv, rendezvous: str) -> None:
    seconds = job.config.trainer.hang_timeout
    if rank_env.address == LOOPBACK:  # or the ranks would listen on the network, or look up the host's name
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = loopback
    method = job.device.init_method(rendezvous)
    try:
        dist.init_process_group(job.device.backend, method, timedelta(seconds=seconds), rank_env.ranks, rank_env.rank)
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        if rendezvous.startswith("file:"):
            raise
        raise RunError(
            f"The {rank_env.ranks} ranks could not connect at {rank_env.address}, port {rank_env.port} "
            f"(trainer.hang_timeout={seconds:g} seconds): {str(error).partition(chr(10))[0]}\n"
            "Check that every node has started and can reach that address. MASTER_ADDR and MASTER_PORT choose another."
        ) from error
