"""The supervisor of local ranks: it passes signals on, and ends all of them when one fails or hangs."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from loomtrain import console
from loomtrain.errors import Interrupted, RunError, UserError, some
from loomtrain.launch.child import CONTEXT, Child
from loomtrain.launch.place import LOOPBACK, Node, Place
from loomtrain.launch.rank import MEMORY_ADVICE, Job, join
from loomtrain.stop import SIGNALS

_GRACE = 3  # seconds for the other ranks to report, after the first has failed


class Supervisor:
    def __init__(self, hang_timeout: float, shutdown_timeout: float) -> None:
        self.hang_timeout, self.shutdown_timeout = hang_timeout, shutdown_timeout
        self.children: list[Child] = []
        self.first_rank = 0  # of this node
        self.signalled: float | None = None
        self.last_beat = CONTEXT.RawValue("d", float("inf"))

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="loomtrain-")
        self.folder = Path(self._folder.name)
        self._handlers = {number: signal.signal(number, self._pass_on) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._folder.cleanup()

    def alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._supervise([(function, *arguments)], lambda _: "Preparing the run")

    def pool(self, calls: list[tuple[Any, ...]], workers: int, title: str) -> Iterator[tuple[int, Any]]:
        """Each call in a process of its own, so many at a time. Yields their numbers and results as they end."""
        waiting = list(enumerate(calls))
        running: dict[int, Child] = {}
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    index, call = waiting.pop(0)
                    running[index] = Child(self.folder / f"ending-{index}", *call)
                self.children = list(running.values())
                self._wait(0.5)
                for index in [index for index, child in running.items() if not child.running]:
                    yield index, self._verdict([running[index]], lambda _: title)
                    running.pop(index).end()
        finally:
            for child in running.values():
                child.end()

    def ranks(self, job: Job, node: Node, count: int, restarts: int) -> Any:
        self.first_rank = node.index * count
        for attempt in range(restarts + 1):
            # A file opens no port. Vendors' runtimes find one another through the first rank's address.
            by_file = node.count == 1 and job.device.forks
            rendezvous = f"file://{self.folder}/rendezvous-{attempt}" if by_file else "env://"
            places = (replace(node, address=LOOPBACK, port=0) if node.count == 1 else node).places(count)
            calls = [(_rank, job, place, rendezvous, self.last_beat) for place in places]
            fresh = None if job.device.forks else [place.variables() for place in places]
            try:
                return self._supervise(calls, lambda index: f"Rank {self.first_rank + index}", fresh)
            except RunError as error:
                if attempt == restarts or self.signalled:
                    raise
                console.say(f"{error}\nRestarting from the last checkpoint ({attempt + 1} of {restarts}).")

    def _pass_on(self, number: int, _: object) -> None:
        if self.signalled is None:
            self.signalled = time.time()
            os.write(1, b"\nStopping.\n")  # print is not safe in a handler
        for child in self.children:
            child.signal(number)

    def _supervise(
        self, calls: list[tuple[Any, ...]], title: Callable[[int], str], fresh: list[dict[str, str]] | None = None
    ) -> Any:
        self.last_beat.value, self.children = float("inf"), []
        try:
            for index, call in enumerate(calls):
                if self.signalled:
                    raise Interrupted
                self.children.append(
                    Child(self.folder / f"ending-{index}", *call, fresh=fresh[index] if fresh else None)
                )
            while not any(child.process.exitcode for child in self.children) and self._wait(0.5):
                self._check_clocks()
            deadline = time.time() + _GRACE
            while time.time() < deadline and self._wait(0.1):
                pass
            return self._verdict(self.children, title)
        finally:
            for child in self.children:
                child.end()

    def _wait(self, seconds: float) -> bool:
        """Whether any child was still running."""
        running = [child.process.sentinel for child in self.children if child.running]
        if running:
            wait(running, seconds)
        return bool(running)

    def _check_clocks(self) -> None:
        # A rank that waits for another gives up first, and so tells us which one is stuck.
        if time.time() > self.last_beat.value + 2 * self.hang_timeout + _GRACE:
            raise RunError(f"No rank has finished a step within trainer.hang_timeout={self.hang_timeout:g} seconds.")
        if self.signalled and time.time() > self.signalled + self.shutdown_timeout + _GRACE:
            raise self._too_slow()

    def _too_slow(self) -> RunError:
        return RunError(f"Stopping took longer than trainer.shutdown_timeout={self.shutdown_timeout:g} seconds.")

    def _verdict(self, children: list[Child], title: Callable[[int], str]) -> Any:
        """The first rank's result, or the error that caused the others."""
        endings = [child.ending() for child in children]
        for index, (child, ending) in enumerate(zip(children, endings, strict=True)):
            if ending is None and (code := child.process.exitcode) is not None:
                if -code in SIGNALS:
                    raise Interrupted  # before it began to train, so nothing is lost
                if -code == signal.SIGALRM:
                    raise self._too_slow()
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                advice = f" If the machine ran out of memory: {MEMORY_ADVICE}" if -code == signal.SIGKILL else ""
                raise RunError(f"{title(index)} {cause}.{advice}")

        failures = [
            (ending.secondhand, ending.time, index, ending.error)
            for index, ending in enumerate(endings)
            if ending and ending.error
        ]
        if not failures:
            assert endings[0] is not None
            return endings[0].value
        secondhand, _, index, error = min(failures)
        if isinstance(error, UserError):
            raise error
        if secondhand and (
            silent := [self.first_rank + index for index, ending in enumerate(endings) if ending is None]
        ):
            raise RunError(
                f"Rank {some(silent)} stopped answering (trainer.hang_timeout={self.hang_timeout:g} seconds)."
            )
        if secondhand:
            raise RunError(f"{title(index)} lost touch with another rank: {str(error).splitlines()[-1]}")
        raise RunError(f"{title(index)} failed: {error}")


def _rank(job: Job, place: Place, rendezvous: str, last_beat: Any) -> Any:
    os.environ.update(place.variables())
    console.quiet_libraries()

    def beat(watched: bool) -> None:
        last_beat.value = time.time() if watched else float("inf")

    return join(job, place, rendezvous, beat)
