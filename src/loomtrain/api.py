"""Training from Python."""

from typing import Any

from loomtrain.commands import train as command
from loomtrain.config import Config
from loomtrain.errors import Interrupted, refuse
from loomtrain.launch.apart import Apart
from loomtrain.launch.place import Place, origin
from loomtrain.stop import handlers_restored


def train(config: Config) -> dict[str, Any]:
    """Train as `loomtrain train` does, and return what summary.json holds.

    Raises UserError for a mistake in the config or the data, and RunError when the run fails.
    """
    refuse(command.problems(config))
    if isinstance(origin(), Place):
        with handlers_restored():
            return command.train(config)
    try:
        return Apart(command.train, config).result()
    except Interrupted:
        raise KeyboardInterrupt from None
