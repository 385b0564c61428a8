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

from loomtrain.errors import Interrupted, RunError, UserError, short_list
from loomtrain.launch.environment import LOOPBACK, NodeEnv, RankEnv
from loomtrain.launch.process import CONTEXT, ChildProcess
from loomtrain.launch.worker import MEMORY_ADVICE, Job, run_rank
from loomtrain.utils import console
from loomtrain.utils.signals import SIGNALS

_GRACE = 3  # seconds for the other ranks to report, after the first has failed


class Supervisor:
    def __init__(self, hang_timeout: float, shutdown_timeout: float) -> None:
        self.hang_timeout, self.shutdown_timeout = hang_timeout, shutdown_timeout
        self.children: list[ChildProcess] = []
        self.first_rank = 0  # of this node
        self.signalled: float | None = None
        self.last_heartbeat = CONTEXT.RawValue("d", float("inf"))

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="loomtrain-")
        self.folder = Path(self._folder.name)
        self._handlers = {number: signal.signal(number, self._forward_signal) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._folder.cleanup()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._supervise([(function, *arguments)], lambda _: "Preparing the run")

    def pool(self, calls: list[tuple[Any, ...]], workers: int, title: str) -> Iterator[tuple[int, Any]]:
        """Each call in a process of its own, so many at a time. Yields their numbers and results as they end."""
        waiting = list(enumerate(calls))
        running: dict[int, ChildProcess] = {}
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    index, call = waiting.pop(0)
                    running[index] = ChildProcess(self.folder / f"result-{index}", *call)
                self.children = list(running.values())
                self._wait(0.5)
                for index in [index for index, child in running.items() if not child.running]:
                    yield index, self._result_of([running[index]], lambda _: title)
                    running.pop(index).end()
        finally:
            for child in running.values():
                child.end()

    def run_ranks(self, job: Job, node: NodeEnv, count: int, restarts: int) -> Any:
        self.first_rank = node.index * count
        for attempt in range(restarts + 1):
            # A file opens no port. Vendors' runtimes find one another through the first rank's address.
            by_file = node.count == 1 and job.device.forks
            rendezvous = f"file://{self.folder}/rendezvous-{attempt}" if by_file else "env://"
            rank_envs = (replace(node, address=LOOPBACK, port=0) if node.count == 1 else node).rank_envs(count)
            calls = [(_rank, job, rank_env, rendezvous, self.last_heartbeat) for rank_env in rank_envs]
            envs = None if job.device.forks else [rank_env.variables() for rank_env in rank_envs]
            try:
                return self._supervise(calls, lambda index: f"Rank {self.first_rank + index}", envs)
            except RunError as error:
                if attempt == restarts or self.signalled:
                    raise
                console.say(f"{error}\nRestarting from the last checkpoint ({attempt + 1} of {restarts}).")

    def _forward_signal(self, number: int, _: object) -> None:
        if self.signalled is None:
            self.signalled = time.time()
            os.write(1, b"\nStopping.\n")  # print is not safe in a handler
        for child in self.children:
            child.signal(number)

    def _supervise(self, calls: list[tuple[Any, ...]], title: Callable[[int], str], envs: Any = None) -> Any:
        self.last_heartbeat.value, self.children = float("inf"), []
        try:
            for index, call in enumerate(calls):
                if self.signalled:
                    raise Interrupted
                self.children.append(ChildProcess(self.folder / f"result-{index}", *call, env=envs and envs[index]))
            while not any(child.process.exitcode for child in self.children) and self._wait(0.5):
                self._check_clocks()
            deadline = time.time() + _GRACE
            while time.time() < deadline and self._wait(0.1):
                pass
            return self._result_of(self.children, title)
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
        if time.time() > self.last_heartbeat.value + 2 * self.hang_timeout + _GRACE:
            raise RunError(f"No rank has finished a step within trainer.hang_timeout={self.hang_timeout:g} seconds.")
        if self.signalled and time.time() > self.signalled + self.shutdown_timeout + _GRACE:
            raise self._too_slow()

    def _too_slow(self) -> RunError:
        return RunError(f"Stopping took longer than trainer.shutdown_timeout={self.shutdown_timeout:g} seconds.")

    def _result_of(self, children: list[ChildProcess], title: Callable[[int], str]) -> Any:
        """The first rank's result, or the error that caused the others."""
        results = [child.result() for child in children]
        for index, (child, result) in enumerate(zip(children, results, strict=True)):
            if result is None and (code := child.process.exitcode) is not None:
                if -code in SIGNALS:
                    raise Interrupted  # before it began to train, so nothing is lost
                if -code == signal.SIGALRM:
                    raise self._too_slow()
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                advice = f" If the machine ran out of memory: {MEMORY_ADVICE}" if -code == signal.SIGKILL else ""
                raise RunError(f"{title(index)} {cause}.{advice}")

        failures = [
            (each.peer_failure, each.time, i, each.error) for i, each in enumerate(results) if each and each.error
        ]
        if not failures:
            assert results[0] is not None
            return results[0].value
        peer_failure, _, index, error = min(failures)
        if isinstance(error, UserError):
            raise error
        silent = short_list(self.first_rank + index for index, result in enumerate(results) if result is None)
        if peer_failure and silent:
            raise RunError(f"Rank {silent} stopped responding (trainer.hang_timeout={self.hang_timeout:g} seconds).")
        if peer_failure:
            raise RunError(f"{title(index)} lost its connection to another rank: {str(error).splitlines()[-1]}")
        raise RunError(f"{title(index)} failed: {error}")


def _rank(job: Job, rank_env: RankEnv, rendezvous: str, last_heartbeat: Any) -> Any:
    os.environ.update(rank_env.variables())
    console.quiet_libraries()

    def heartbeat(watched: bool) -> None:
        last_heartbeat.value = time.time() if watched else float("inf")

    return run_rank(job, rank_env, rendezvous, heartbeat)
