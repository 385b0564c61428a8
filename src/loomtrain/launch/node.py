"""One process's part in a job: prepare the inputs, then be a rank, or start and watch the node's ranks."""

import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from loomtrain.config import Config
from loomtrain.config.derive import layout_of
from loomtrain.config.validate import problems_of
from loomtrain.devices.base import Device
from loomtrain.engine.inputs import Inputs, gather_inputs
from loomtrain.errors import FAILED, MISTAKE, UserError, refuse
from loomtrain.launch.environment import NodeEnv, RankEnv
from loomtrain.launch.supervisor import Supervisor
from loomtrain.launch.worker import Job, Work, run_rank
from loomtrain.preflight.plan.warning import warn_unless_it_fits
from loomtrain.utils import console

_OPEN_FILES = 65536
_RESTARTS_INSTEAD = {
    "torchrun": "Give torchrun --max-restarts={}",
    "srun": "Repeat srun in a loop in the batch script, or start torchrun --max-restarts={} on each node",
}


def run_node(
    config: Config,
    device: Device,
    launched: RankEnv | NodeEnv,
    work: Work,
    restarts: int = 0,
    on_abort: Callable[[Exception], Any] = bool,
) -> Any:
    """`on_abort` gets an error that cannot be raised, because a launcher's rank is stuck and must exit at once."""
    started, trainer = time.time(), config.trainer
    _allow_more_open_files()
    if isinstance(launched, RankEnv):
        first = launched
    else:
        first = launched.rank_envs(device.count() if trainer.devices == "auto" else trainer.devices)[0]
    console.speak_if(first.rank == 0)
    refuse(list(problems_of(config, first.ranks)))
    for name, count in (("devices", first.local_ranks), ("num_nodes", first.ranks // first.local_ranks)):
        if getattr(trainer, name) not in ("auto", count):
            console.say(f"The launcher's count, {count}, replaces trainer.{name}={getattr(trainer, name)}.")
    if not launched.launcher and (nodes := os.environ.get("SLURM_JOB_NUM_NODES", "1")) != "1":
        console.say(f"Warning: this Slurm job has {nodes} nodes, and only this one trains. Start the run with srun.")
    if restarts and (isinstance(launched, RankEnv) or launched.count > 1):
        instead = _RESTARTS_INSTEAD.get(launched.launcher or "", "Start torchrun --max-restarts={} on each node")
        console.say(
            f"Warning: trainer.max_restarts={restarts} has no effect, since loomtrain restarts only a one-node job "
            f"whose ranks it started itself. {instead.format(restarts)}."
        )
    if not device.shared and first.local_ranks > device.count():
        raise UserError(
            f"This node has {device.count()} {device.name} devices for {first.local_ranks} ranks. Lower "
            "trainer.devices or the launcher's count, or let every rank see all of the node's devices."
        )
    if isinstance(launched, NodeEnv) and launched.count > 1:
        os.environ["NODE_RANK"] = str(launched.index)  # for vendors' software, whichever launcher it came from
    device.prepare_node(layout_of(config, first.ranks), first.local_ranks, isinstance(launched, RankEnv))
    if isinstance(launched, RankEnv):
        job = Job(config, _prepare(config, device, launched), device, work, started)
        return run_rank(job, launched, partial(_abort, launched, on_abort))

    with Supervisor(trainer.hang_timeout, trainer.shutdown_timeout) as supervisor:
        # In a process of its own, so that this one stays without threads and can fork the ranks.
        job = Job(config, supervisor.call(_prepare, config, device, first), device, work, started)
        return supervisor.run_ranks(job, launched, first.local_ranks, restarts if launched.count == 1 else 0)


def _allow_more_open_files() -> None:
    """The first rank has a socket for every other, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


def _abort(rank_env: RankEnv, on_abort: Callable[[Exception], Any], error: Exception) -> None:
    try:
        on_abort(error)
        if rank_env.local_rank == 0:
            os.write(2, f"{console.printable(str(error))}\n".encode())
    finally:
        os._exit(MISTAKE if isinstance(error, UserError) else FAILED)


def _prepare(config: Config, device: Device, rank_env: RankEnv) -> Inputs:
    inputs = gather_inputs(config)
    if rank_env.rank == 0:
        warn_unless_it_fits(config, inputs.task, layout_of(config, rank_env.ranks), device, rank_env.local_ranks)
    return inputs
