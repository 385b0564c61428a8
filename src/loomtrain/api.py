"""Training from Python."""

import signal
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from loomtrain.cli import train as command
from loomtrain.config import Config
from loomtrain.errors import Interrupted, refuse
from loomtrain.launch.environment import RankEnv, detect_launcher
from loomtrain.launch.process import SubprocessCall
from loomtrain.utils import console
from loomtrain.utils.signals import SIGNALS, handlers_restored


def train(config: Config) -> dict[str, Any]:
    """Train as `loomtrain train` does, and return what summary.json holds.

    Raises UserError for a mistake in the config or the data, and RunError when the run fails.
    """
    refuse(command.problems(config))
    if isinstance(detect_launcher(), RankEnv):
        with handlers_restored(), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):  # which puts them back
            console.ignore_write_errors()
            return command.train(config)
    call = SubprocessCall(command.train, config)
    try:
        with handlers_restored():
            for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) is signal.SIG_DFL:  # which would end the run unsaved
                    signal.signal(number, lambda *_: call.process.terminate())
            return call.result()
    except Interrupted:
        raise KeyboardInterrupt from None
