"""Running a command's work on every rank. This joins `launch/`, which knows no training, to it.

`node.py` has what a node does before its ranks start, and `worker.py` what each rank then does.
Importing this package does not import torch.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from loomtrain import devices
from loomtrain.commands.ranks.problems import problems_here
from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.launch.environment import detect_launcher
from loomtrain.resolve.commits import with_all_commits

__all__ = ["launcher_for", "problems_here", "set_up"]


def set_up(config: Config, compile_only: bool = False) -> Device:
    """Select this process's device, and export the variables that it reads when torch loads.

    Call this before importing the work.
    """
    launched = detect_launcher()
    os.environ.update(launched.variables())
    device = devices.select(config, compile_only)
    if not launched.starts_ranks:  # choosing a layout may start the device in this very process
        device.claim(launched.local_rank)
    return device


def launcher_for(config: Config, device: Device | None = None) -> Callable[..., Any]:
    """Return a function that runs `work(run, control)` on every rank. See `node.run_node`.

    Call this before importing the work, or else pass the device from `set_up`.
    """
    config = with_all_commits(config)  # here, so that every rank and restart gets the same
    if config.launcher.name == "ray":  # each worker selects its own device
        from loomtrain.commands.ranks.ray import run_on_ray

        compile_only = device is not None and device.compile_only
        return partial(run_on_ray, config, compile_only)

    launched = detect_launcher()  # first, since `set_up` makes any rank look like one of torchrun
    if device is None:
        device = set_up(config)
    from loomtrain.commands.ranks.node import run_node  # only now, since it imports torch

    return partial(run_node, config, device, launched)
