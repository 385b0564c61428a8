"""A call in a new interpreter, for a caller that has threads or a device in use and so cannot fork ranks."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from loomtrain.errors import Interrupted, RunError, UserError
from loomtrain.launch.child import die_with
from loomtrain.stop import SIGNALS


class Apart:
    """SIGTERM to `process` asks a run to save and leave."""

    def __init__(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        env: Mapping[str, str] = os.environ,
        cwd: Path | None = None,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="loomtrain-")
        self._exchange = Path(self._folder.name, "exchange")
        self._exchange.write_bytes(pickle.dumps((function, arguments)))
        code = "import sys; from loomtrain.launch.apart import serve; serve(*sys.argv[1:])"
        env = {**env, "PYTHONPATH": os.pathsep.join(sys.path)}  # for the caller's callbacks
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, self._exchange, str(os.getpid())], env=env, cwd=cwd
        )

    def result(self) -> Any:
        """Waits, and raises what the call raised."""
        while self.process.poll() is None:
            try:
                self.process.wait()
            except KeyboardInterrupt:
                self.process.terminate()
        with self._folder:
            if -self.process.returncode in SIGNALS:
                raise Interrupted  # before it listened
            if self.process.returncode:
                raise RunError(f"Training ended with status {self.process.returncode}.")
            result = pickle.loads(self._exchange.read_bytes())
        if isinstance(result, BaseException):
            raise result
        return result


def serve(exchange: str, caller: str) -> None:
    die_with(int(caller))
    function, arguments = pickle.loads(Path(exchange).read_bytes())
    try:
        result = function(*arguments)
    except (UserError, RunError, Interrupted) as error:
        result = type(error)(str(error))
    Path(exchange).write_bytes(pickle.dumps(result))
