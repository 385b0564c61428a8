"""Preemption. A signal only sets a flag, which the step's own reduction carries to every rank."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class PreemptionSignal:
    def __init__(self, deadline: float, timeout: float, heartbeat: Callable[[bool], None]) -> None:
        """`deadline` is on the wall clock. `heartbeat(True)` tells a supervisor of progress; False ends its watch."""
        self.deadline, self.timeout, self.heartbeat = deadline, timeout, heartbeat
        self.signalled = False

    def install_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                signal.signal(number, self._handle)

    def __call__(self) -> bool:
        self.heartbeat(True)
        return self.signalled or time.time() >= self.deadline

    def _handle(self, *_: object) -> None:
        if not self.signalled:
            self.signalled = True
            signal.setitimer(signal.ITIMER_REAL, self.timeout)  # SIGALRM ends the process, wherever it is stuck


@contextmanager
def handlers_restored() -> Iterator[None]:
    """Leave the process's signals as they were: it may be a user's own script."""
    before = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
