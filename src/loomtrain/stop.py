"""Being asked to stop. A signal only sets a flag, which the step's own reduction carries to every rank."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stop:
    def __init__(self, deadline: float, timeout: float, beat: Callable[[bool], None]) -> None:
        """`deadline` is on the wall clock. `beat(True)` tells a supervisor of progress; False ends its watch."""
        self.deadline, self.timeout, self.beat = deadline, timeout, beat
        self.signalled = False

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                signal.signal(number, self._note)

    def __call__(self) -> bool:
        self.beat(True)
        return self.signalled or time.time() >= self.deadline

    def _note(self, *_: object) -> None:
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
