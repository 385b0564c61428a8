"""Training from Python."""

from typing import Any

from loomtrain.cli import train as command
from loomtrain.config import Config
from loomtrain.errors import Interrupted, refuse
from loomtrain.launch.environment import RankEnv, detect_launcher
from loomtrain.launch.process import SubprocessCall
from loomtrain.utils.signals import handlers_restored


def train(config: Config) -> dict[str, Any]:
    """Train as `loomtrain train` does, and return what summary.json holds.

    Raises UserError for a mistake in the config or the data, and RunError when the run fails.
    """
    refuse(command.problems(config))
    if isinstance(detect_launcher(), RankEnv):
        with handlers_restored():
            return command.train(config)
    try:
        return SubprocessCall(command.train, config).result()
    except Interrupted:
        raise KeyboardInterrupt from None
