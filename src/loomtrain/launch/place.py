"""Which rank this process is, if a launcher started it."""

import os
from dataclasses import dataclass

from loomtrain.config import Config


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def launched_place() -> Place | None:
    """From torchrun's variables."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    local_rank, local_ranks = os.environ.get("LOCAL_RANK", 0), os.environ.get("LOCAL_WORLD_SIZE", 1)
    return Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(local_rank), int(local_ranks))


def counted_ranks(config: Config) -> int | None:
    """The ranks of the whole job, unless it takes torch to count the devices."""
    if place := launched_place():
        return place.ranks
    devices, nodes = config.trainer.devices, config.trainer.num_nodes
    if devices == "auto":
        return 1 if config.trainer.accelerator == "cpu" else None
    return devices * (1 if nodes == "auto" else nodes)
