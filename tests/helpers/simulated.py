"""Running a test's function, or a command, in a new process that has simulated GPUs.

The test's own process has torch's CPU build. So it hands the call to a server that has the CUDA
build, and the server forks it as `helpers.processes` does.
"""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

from simulated_gpu.launch import environment

from helpers.processes import ROOT, Process, run_cli

ON_GPU = "trainer.accelerator=cuda"
_LONGEST_CALL = 900  # seconds


def on_gpus(gpus, function, *arguments, **switches):
    """Return the function's result. A switch such as `model="a100"` sets SIMULATED_GPU_MODEL."""
    result = try_on_gpus(gpus, function, *arguments, **switches)
    assert result.status == 0, result.output
    return result.value


def command_on_gpus(gpus, *words, status=0, **switches):
    """Run `loomtrain WORDS`, which must end with that status, and return all that it printed.

    Lightning and torch are imported already. To test the order of imports, use `run_script`.
    """
    result = try_on_gpus(gpus, run_cli, words, **switches)
    assert result.status == status, result.output
    return result.output


def run_script(gpus, *words, **switches):
    """Run scripts/simulate_gpus.sh as a user would, and return its `CompletedProcess`."""
    variables = os.environ | _variables_of(switches)
    # So that the script takes this Python, and installs no other.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    command = [ROOT / "scripts/simulate_gpus.sh", *map(str, (gpus, *words))]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def try_on_gpus(gpus, function, *arguments, **switches):
    """Return the `Result` of the call, however it ends."""
    variables = environment(gpus) | _variables_of(switches)
    call = pickle.dumps((function, arguments))
    server = _server(variables.get("SIMULATED_GPU_VALUES", "1"))
    try:
        pickle.dump((Path.cwd(), variables, sys.path, call), server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except BaseException:
        _server.cache_clear()  # or the next call would get this one's answer
        server.kill()
        raise


def _variables_of(switches):
    return {f"SIMULATED_GPU_{name.upper()}": str(value) for name, value in switches.items()}


@cache
def _server(values):
    """Only this switch is read when torch is imported. The others may differ from call to call."""
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        env=environment(1) | _variables_of({"values": values}),
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.terminate)
    return server


def _serve():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek():
        directory, variables, folders, call = pickle.load(sys.stdin.buffer)
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(variables)
        sys.path += [folder for folder in folders if folder not in sys.path]
        process = Process(_run, call)
        result = process.wait(_LONGEST_CALL)
        answers.write(pickle.dumps(result))
        answers.flush()


def _run(call):
    function, arguments = pickle.loads(call)
    return function(*arguments)


if __name__ == "__main__":
    _serve()
