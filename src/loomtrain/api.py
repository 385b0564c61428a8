"""Training from Python."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from loomtrain.commands import train as command
from loomtrain.config import Config
from loomtrain.errors import Interrupted, RunError, UserError, refuse
from loomtrain.launch.place import launched_place
from loomtrain.stop import handlers_restored


def train(config: Config) -> dict[str, Any]:
    """Train as `loomtrain train` does, and return what summary.json holds.

    Raises UserError for a mistake in the config or the data, and RunError when the run fails.
    """
    refuse(command.problems(config))
    if launched_place():
        with handlers_restored():
            return command.train(config)
    # A new interpreter: the caller's may have threads or a GPU in use, and then ranks cannot be forked from it.
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps(config))
        code = "import sys; from loomtrain.api import _serve; _serve(*sys.argv[1:])"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # for the caller's callbacks
        process = subprocess.Popen([sys.executable, "-c", code, exchange, str(os.getpid())], env=environment)
        while process.poll() is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.terminate()  # it saves, and reports `interrupted`
        if process.returncode:
            raise RunError(f"Training ended with status {process.returncode}.")
        result = pickle.loads(exchange.read_bytes())
    if isinstance(result, BaseException):
        raise result
    return result


def _serve(exchange: str, caller: str) -> None:
    from loomtrain.launch.child import die_with

    die_with(int(caller))
    result: Any
    try:
        result = command.train(pickle.loads(Path(exchange).read_bytes()))
    except (UserError, RunError) as error:
        result = type(error)(str(error))
    except Interrupted:
        result = KeyboardInterrupt()
    Path(exchange).write_bytes(pickle.dumps(result))
