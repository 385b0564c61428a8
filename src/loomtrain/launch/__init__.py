"""Start this node's ranks, or join as one of those that a launcher started."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from loomtrain import console
from loomtrain.config import Config
from loomtrain.config.check import problems_of
from loomtrain.config.derive import layout_of
from loomtrain.errors import refuse
from loomtrain.launch.place import Place, counted_ranks, launched_place

if TYPE_CHECKING:
    from loomtrain.devices import Device
    from loomtrain.inputs import Inputs

__all__ = ["launch", "problems_here"]

T = TypeVar("T")


def problems_here(config: Config) -> Iterable[str]:
    """A config's problems, with as much as is known of the ranks before torch is imported."""
    if launched_place() is None and config.trainer.num_nodes not in ("auto", 1):
        yield (
            f"trainer.num_nodes={config.trainer.num_nodes}, but no launcher started this process. "
            "Start it with torchrun on each node, or set trainer.num_nodes=1."
        )
    yield from problems_of(config, counted_ranks(config))


def launch(config: Config, work: Callable[..., T], *, restarts: int = 0) -> T:
    """Call `work(run, stop)` on every rank, and return what the first one returns."""
    started = time.time()
    from loomtrain import devices
    from loomtrain.launch.local import Supervisor
    from loomtrain.launch.rank import Job, join

    device = devices.select(config.trainer.accelerator)
    ranks = counted_ranks(config) or device.count()
    refuse(list(problems_of(config, ranks)))
    if place := launched_place():
        console.speak_if(place.rank == 0)
        _note_overridden_counts(config, place)
        return join(Job(config, _prepare(config, device, place), device, work, started), place, "env://")

    with Supervisor(config.trainer.hang_timeout, config.trainer.shutdown_timeout) as supervisor:
        # In a process of its own, so that this one stays without threads and can fork the ranks.
        inputs = supervisor.alone(_prepare, config, device, Place(0, ranks, 0, ranks))
        return supervisor.ranks(Job(config, inputs, device, work, started), ranks, restarts)


def _prepare(config: Config, device: "type[Device]", place: Place) -> "Inputs":
    from loomtrain.inputs import gather_inputs
    from loomtrain.planning.warning import warn_unless_it_fits

    inputs = gather_inputs(config)
    if place.rank == 0:
        warn_unless_it_fits(config, inputs.task, layout_of(config, place.ranks), device, place.local_ranks)
    return inputs


def _note_overridden_counts(config: Config, place: Place) -> None:
    for name, count in (("devices", place.local_ranks), ("num_nodes", place.ranks // place.local_ranks)):
        if getattr(config.trainer, name) not in ("auto", count):
            console.say(f"The launcher's count, {count}, replaces trainer.{name}={getattr(config.trainer, name)}.")
