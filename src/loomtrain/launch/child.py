"""A process that reports how it ended, and that never outlives its parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loomtrain.errors import RunError, UserError
from loomtrain.stop import SIGNALS

# Forking spares each rank several seconds of imports and their memory. Only on Linux is it safe.
CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_WAITING_FOR_A_PEER = ("gloo", "nccl", "connection reset", "connection closed", "timed out", "timeout")


@dataclass(frozen=True)
class Ending:
    value: Any = None
    error: UserError | RunError | None = None
    time: float = 0.0
    secondhand: bool = False  # the error only says that another rank is gone or silent


class Child:
    def __init__(
        self, report: Path, function: Callable[..., Any], *arguments: Any, fresh: dict[str, str] | None = None
    ) -> None:
        """With `fresh` it is a new interpreter, which has those variables before it imports anything."""
        self.report = report
        report.unlink(missing_ok=True)
        sys.stdout.flush()
        # Until the child has put the usual handlers back, a signal would reach its copy of ours.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        context: Any = multiprocessing.get_context("spawn") if fresh else CONTEXT
        self.process = context.Process(target=_main, args=(os.getpid(), report, function, arguments))
        os.environ.update(fresh or {})
        self.process.start()
        for name in fresh or ():
            del os.environ[name]
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    @property
    def running(self) -> bool:
        return self.process.is_alive()

    def ending(self) -> Ending | None:
        """None until it has reported. A killed process never does."""
        return pickle.loads(self.report.read_bytes()) if self.report.exists() else None

    def signal(self, number: int) -> None:
        if self.running:
            os.kill(self.process.pid, number)

    def end(self) -> None:
        """With whatever it started, such as a compiler."""
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def _main(parent: int, report: Path, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)  # so Ctrl-C reaches the parent alone, and not a compiler in mid-work
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    die_with(parent)
    tempfile.tempdir = str(report.parent)  # which the parent clears, however this process ends
    try:
        ending = Ending(function(*arguments))
    except (UserError, RunError) as error:
        ending = Ending(error=type(error)(str(error)), time=time.time())
    except BaseException as error:
        secondhand = isinstance(error, RuntimeError) and any(mark in str(error).lower() for mark in _WAITING_FOR_A_PEER)
        ending = Ending(error=RunError(traceback.format_exc().strip()), time=time.time(), secondhand=secondhand)
    sys.stdout.flush()
    draft = report.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(ending))
    draft.rename(report)
    if ending.error:
        os._exit(1)  # a thread may be waiting in a collective, and a usual exit would wait for it


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(0 if os.getpgid(0) == os.getpid() else os.getpid(), signal.SIGKILL)  # 0: the group that we lead

    threading.Thread(target=watch, daemon=True).start()
