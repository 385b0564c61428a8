"""One process's part in a job: prepare the inputs, then be a rank, or start and watch the node's ranks."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from loomtrain import console
from loomtrain.config import Config
from loomtrain.config.check import problems_of
from loomtrain.config.derive import layout_of
from loomtrain.devices.base import Device
from loomtrain.errors import refuse
from loomtrain.inputs import Inputs, gather_inputs
from loomtrain.launch.local import Supervisor
from loomtrain.launch.place import Node, Place
from loomtrain.launch.rank import Job, join
from loomtrain.planning.warning import warn_unless_it_fits

T = TypeVar("T")


def run_here(config: Config, work: Callable[..., T], device: type[Device], here: Place | Node, restarts: int) -> T:
    started, trainer = time.time(), config.trainer
    if isinstance(here, Place):
        first = here
    else:
        first = here.places(device.count() if trainer.devices == "auto" else trainer.devices)[0]
    console.speak_if(first.rank == 0)
    refuse(list(problems_of(config, first.ranks)))
    for name, count in (("devices", first.local_ranks), ("num_nodes", first.ranks // first.local_ranks)):
        if getattr(trainer, name) not in ("auto", count):
            console.say(f"The launcher's count, {count}, replaces trainer.{name}={getattr(trainer, name)}.")
    if not here.launcher and (nodes := os.environ.get("SLURM_JOB_NUM_NODES", "1")) != "1":
        console.say(f"Warning: this Slurm job has {nodes} nodes, and only this one trains. Start the run with srun.")
    device.prepare_node(layout_of(config, first.ranks), first.local_ranks, isinstance(here, Place))
    if isinstance(here, Place):
        return join(Job(config, _prepare(config, device, here), device, work, started), here)

    with Supervisor(trainer.hang_timeout, trainer.shutdown_timeout) as supervisor:
        # In a process of its own, so that this one stays without threads and can fork the ranks.
        job = Job(config, supervisor.alone(_prepare, config, device, first), device, work, started)
        return supervisor.ranks(job, here, first.local_ranks, restarts if here.count == 1 else 0)


def _prepare(config: Config, device: type[Device], place: Place) -> Inputs:
    inputs = gather_inputs(config)
    if place.rank == 0:
        warn_unless_it_fits(config, inputs.task, layout_of(config, place.ranks), device, place.local_ranks)
    return inputs
