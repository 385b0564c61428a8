"""Start this node's ranks, or join as one of those that a launcher started."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from loomtrain import devices
from loomtrain.config import Config
from loomtrain.config.check import problems_of
from loomtrain.errors import UserError
from loomtrain.launch.place import Place, origin

__all__ = ["launch", "problems_here", "set_up"]

T = TypeVar("T")


def problems_here(config: Config) -> Iterable[str]:
    """A config's problems, with as much as is known of the ranks before torch is imported."""
    trainer, ranks = config.trainer, None
    try:
        yield from _launcher_problems(config)
        here = origin()
        each = 1 if trainer.devices == "auto" and trainer.accelerator == "cpu" else trainer.devices
        if isinstance(here, Place):
            ranks = here.ranks
        elif each != "auto" and config.launcher.name != "ray":
            ranks = each * (here.count if here.launcher or trainer.num_nodes == "auto" else trainer.num_nodes)
    except UserError as error:
        yield str(error)
    yield from problems_of(config, ranks)


def _launcher_problems(config: Config) -> Iterable[str]:
    here, trainer = origin(), config.trainer
    if config.launcher.name == "ray":
        if isinstance(here, Place) or here.count > 1:
            yield f"launcher=ray starts the ranks itself, and {here.launcher} has started several. Use one of the two."
    elif isinstance(here, Place):
        if here.launcher != "torchrun" and trainer.devices not in ("auto", here.local_ranks):
            yield (
                f"{here.launcher} started {here.local_ranks} tasks on this node, for "
                f"trainer.devices={trainer.devices}. Start one task on each node, or one for each device."
            )
    elif not here.launcher and trainer.num_nodes not in ("auto", 1):
        yield (
            f"trainer.num_nodes={trainer.num_nodes}, but no launcher started this process. "
            "Start it with srun, mpirun or torchrun, or set trainer.num_nodes=1."
        )


def set_up(config: Config, compile_only: bool = False) -> None:
    """Export what this process's device reads when torch is imported. Call it before importing the work to launch."""
    if config.launcher.name != "ray":  # whose workers do it, each for itself
        if isinstance(here := origin(), Place):
            os.environ.update(here.variables())
        devices.select(config, compile_only)


def launch(config: Config, work: Callable[..., T], *, restarts: int = 0, compile_only: bool = False) -> T:
    """Call `work(run, stop)` on every rank, and return what the first one here returns."""
    if config.launcher.name == "ray":
        from loomtrain.launch.ray import on_ray

        return on_ray(config, work, compile_only)
    device = devices.select(config, compile_only)
    from loomtrain.launch.node import run_here

    return run_here(config, work, device, origin(), restarts)
