"""Calls in other processes. Each reports how it has ended, and never outlives its parent.

Calls and reports are pickles. They lie in folders that only this user can enter.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loomtrain.launch.outcome import Failure, FailureKind, Outcome
from loomtrain.specs.chips import cuda_driver
from loomtrain.utils import console
from loomtrain.utils.signals import SIGNALS, signals_blocked

_SPAWN = multiprocessing.get_context("spawn")
# Forking spares each rank several seconds of imports, and their memory. Only on Linux is it safe.
CONTEXT = multiprocessing.get_context("fork") if sys.platform == "linux" else _SPAWN

_POLL = 0.05  # seconds
_PARENT_POLL = 0.1

_own_report: Path  # in a child, the file that its parent will read


@dataclass(frozen=True)
class _Call:
    parent: int
    report: Path
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class ChildProcess:
    """A call in a child that leads a process group of its own."""

    def __init__(
        self,
        report: Path,
        function: Callable[..., Any],
        *arguments: Any,
        env: dict[str, str] | None = None,
    ) -> None:
        """With `env` it is a new interpreter, which has those variables before any import.

        So it is if a user's code has started CUDA here, which a fork could not use.
        """
        self._report = report
        report.unlink(missing_ok=True)
        sys.stdout.flush()  # or a fork would print the same text again

        context = _SPAWN if env or cuda_driver.has_started() else CONTEXT
        call = _Call(os.getpid(), report, function, arguments)
        self.process = context.Process(target=_run_as_child, args=(call,))
        # Until the child has put the usual handlers back, a signal would reach its copy of ours.
        with signals_blocked(), _exported(env or {}):
            self.process.start()

    @property
    def pid(self) -> int:
        assert self.process.pid is not None
        return self.process.pid

    @property
    def running(self) -> bool:
        return self.process.is_alive()

    @property
    def exit_code(self) -> int | None:
        return self.process.exitcode

    @property
    def sentinel(self) -> int:
        """A descriptor that becomes readable when the child ends."""
        return self.process.sentinel

    def result(self) -> Outcome | None:
        """Return the child's report, if it has written one. A killed process never does."""
        return _read_report(self._report)

    def signal(self, number: int) -> None:
        if self.running:
            os.kill(self.pid, number)

    def end(self) -> None:
        """Kill the child and whatever it has started, such as a compiler."""
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.join()


class SubprocessCall:
    """A call in a new interpreter, for a caller that has threads or a device, and so cannot fork.

    Unlike a spawned `ChildProcess`, it does not import the caller's script again. SIGTERM asks a
    run to save and exit.
    """

    def __init__(
        self, function: Callable[..., Any], *arguments: Any, cwd: Path | None = None, **env: str
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="loomtrain-")
        self._report = Path(self._folder.name, "result")
        call_file = Path(self._folder.name, "call")
        call_file.write_bytes(pickle.dumps(_Call(os.getpid(), self._report, function, arguments)))

        variables = {**os.environ, **env}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the caller's callbacks
        program = f"from {__name__} import _run_from_file; _run_from_file()"
        command = [sys.executable, "-c", program, str(call_file)]
        self.process = subprocess.Popen(command, env=variables, cwd=cwd)

    def result(self) -> Any:
        """Wait for the call, and return its value or raise its error."""
        return self.outcome().unwrap()

    def outcome(self) -> Outcome:
        """Wait for the call, and return how it has ended. Ask only once."""
        while self.process.poll() is None:
            try:
                time.sleep(_POLL)  # not `wait`: a signal just before that would not be handled
            except KeyboardInterrupt:
                self.process.terminate()
        with self._folder:
            report = _read_report(self._report)
        if report is not None:
            return report

        status = self.process.returncode
        if -status in SIGNALS:  # before it had installed its handlers
            return Outcome.failed(FailureKind.INTERRUPTED)
        return Outcome.failed(FailureKind.KILLED, f"Training ended with status {status}.")


def abort(failure: Failure) -> None:
    """End this child, from any of its threads, as if its call had failed in this way."""
    _write_report(Outcome(failure=Failure(failure.kind, failure.message, time.time())))


@contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    old_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in old_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _run_as_child(call: _Call) -> None:
    os.setpgid(0, 0)  # so that Ctrl-C reaches the parent alone, and not a compiler in mid-work
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    tempfile.tempdir = str(call.report.parent)  # the parent clears it, however this process ends
    _run(call)


def _run_from_file() -> None:
    call_file = Path(sys.argv[1])
    _run(pickle.loads(call_file.read_bytes()))


def _run(call: _Call) -> None:
    global _own_report
    _own_report = call.report
    threading.Thread(target=_die_with_parent, args=(call.parent,), daemon=True).start()
    console.quiet_libraries()
    console.ignore_write_errors()

    try:
        outcome = Outcome.of(call.function, *call.arguments)
    except KeyboardInterrupt:
        outcome = Outcome.failed(FailureKind.INTERRUPTED)
    except BaseException:
        failure = Failure(FailureKind.ERROR, traceback.format_exc().strip(), time.time())
        outcome = Outcome(failure=failure)
    _write_report(outcome)


def _write_report(outcome: Outcome) -> None:
    sys.stdout.flush()
    draft = _own_report.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(outcome))
    draft.rename(_own_report)
    if outcome.failure is not None:
        os._exit(1)  # a thread may be waiting in a collective, and a usual exit would wait for it


def _read_report(report: Path) -> Outcome | None:
    if not report.exists():
        return None
    return pickle.loads(report.read_bytes())


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL)
    pid = os.getpid()
    if os.getpgid(pid) == pid:  # this process leads a group, which ends with it
        os.killpg(pid, signal.SIGKILL)
    else:
        os.kill(pid, signal.SIGKILL)
