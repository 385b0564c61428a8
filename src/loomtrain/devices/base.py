"""What a node asks of its kind of device, with the answers that suit most.

This module and the subclasses' modules are imported before torch may be.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from loomtrain.config import Config
from loomtrain.specs.devices import Capabilities, DeviceSpec
from loomtrain.specs.layout import Layout

if TYPE_CHECKING:
    from loomtrain.devices.ranks.base import RankDevice


class Device(ABC):
    """A node's devices of one kind. It is made in the process that starts the ranks.

    The methods stand in the order in which a job calls them.
    """

    spec: ClassVar[DeviceSpec]
    backend: ClassVar[str]  # of torch's process group
    compile_note: ClassVar[str]  # tells the user what compiling ahead needs of the machine
    forks: ClassVar[bool] = True  # a rank may be forked from a process that has imported torch
    shared: ClassVar[bool] = False  # any number of ranks can use one device

    def __init__(self, config: Config, compile_only: bool = False) -> None:
        self.config = config
        self.compile_only = compile_only

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def capabilities(self) -> Capabilities:
        return self.spec.capabilities

    # Before torch is imported:

    def check_software(self) -> None:
        """Raise UserError if this config cannot run with what is installed."""
        return

    def environment(self) -> dict[str, str]:
        """Return the variables to export."""
        return {}

    # Before the ranks connect:

    @abstractmethod
    def count(self) -> int:
        """Return how many ranks `trainer.devices=auto` starts, or raise UserError if none can."""

    @abstractmethod
    def memory(self, local_ranks: int) -> int:
        """Return the bytes that one rank can have."""

    def warmup_wrapper(self) -> list[str]:
        """Return the command, if any, under which `loomtrain compile` must start its warm-up."""
        return []

    def prepare_node(self, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        """Refuse a layout that cannot run, and set up what the node's ranks share.

        The process that starts the ranks calls it. If a launcher started them, each rank does.
        """
        return

    # In a rank:

    def claim(self, local_rank: int) -> None:
        """Tell the runtime which device is this process's, before anything can start it."""
        return

    def init_method(self, default: str) -> str:
        """Return the URL at which the process group meets, having registered its back end."""
        return default

    @abstractmethod
    def setup(self, local_rank: int, local_ranks: int) -> "RankDevice":
        """Take this rank's device.

        The process group must be made first: Neuron's fails if the runtime has been started.
        """
