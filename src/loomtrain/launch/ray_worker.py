"""What a Ray worker does: run its node's function in a new interpreter, and report to Ray.

Ray calls a worker in a thread, after importing torch. But ranks need signals, and their variables
before that import. The new interpreter imports this module too, so torch is imported late here.
"""

import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from loomtrain.launch.environment import LOOPBACK, NodeEnv, free_port
from loomtrain.launch.outcome import FailureKind, Outcome
from loomtrain.launch.process import SubprocessCall
from loomtrain.launch.restarts import is_worth_retrying
from loomtrain.launch.secret import SECRET_VARIABLE, new_secret

if TYPE_CHECKING:
    from loomtrain.collectives.group import Group

_SECONDS_BETWEEN_REPORTS = 0.5
_WAIT_FOR_WORKERS = timedelta(minutes=30)
_CHIP_AXES = 3  # of a TPU slice


@dataclass(frozen=True)
class WorkerSettings:
    local_ranks: int
    usable_nodes: Callable[[int], int]  # how many of so many nodes the job can use
    variables: dict[str, str]  # for the node's process
    metrics_file: Path  # JSON lines, which are reported to Ray as they appear
    seconds_to_save: float
    # For work that resumes: whether a node that returned this value has stopped before its end.
    is_unfinished: Callable[[Any], bool] | None


@dataclass(frozen=True)
class WorkerJob:
    """What the driver hands each worker."""

    function: Callable[[NodeEnv], Any]
    settings: WorkerSettings
    directory: Path  # the driver's, which relative paths start from
    stop_file: Path  # appears when the driver is signalled
    tpu_shape: str | None  # such as 4x4, on several TPU hosts


class _Invitation(NamedTuple):
    """Where the workers meet. It reaches them through Ray."""

    address: str
    port: int
    secret: str


class _WorkerNews(NamedTuple):
    outcome: Outcome | None  # None while its node runs
    metrics: dict[str, Any]
    must_leave: bool  # Ray is about to take one of the job's nodes away


def run_worker(train_loop_config: dict[str, WorkerJob]) -> Outcome:
    """Run one node. A failure that is worth another try is raised, since Ray retries those."""
    job = train_loop_config["job"]
    invitation = _invite_workers()
    workers = _meet_workers(invitation)
    call = _start_node(job, workers, invitation)
    try:
        outcome = _follow_nodes(job, workers, call)
    finally:
        call.process.kill()

    if outcome.failure is not None and is_worth_retrying(outcome.failure):
        raise outcome.failure.to_error()
    return outcome


def _invite_workers() -> _Invitation:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from loomtrain.launch.rendezvous import serve_store

    context = ray.train.get_context()
    invitation = None
    if context.get_world_rank() == 0:
        is_on_one_host = context.get_local_world_size() == context.get_world_size()
        address = LOOPBACK if is_on_one_host else ray.util.get_node_ip_address()
        store = serve_store(address, 0)
        invitation = _Invitation(address, store.port, new_secret())
    return broadcast_from_rank_zero(invitation)


def _meet_workers(invitation: _Invitation) -> "Group":
    import ray.train
    import torch.distributed as dist

    from loomtrain.collectives.encoding import SignedPickle
    from loomtrain.collectives.store import StoreGroup

    context = ray.train.get_context()
    all_workers = list(range(context.get_world_size()))
    store = dist.TCPStore(invitation.address, invitation.port, timeout=_WAIT_FOR_WORKERS)
    encoding = SignedPickle(invitation.secret.encode())
    return StoreGroup(
        all_workers, context.get_world_rank(), store, name="workers", encoding=encoding
    )


def _start_node(job: WorkerJob, workers: "Group", invitation: _Invitation) -> SubprocessCall:
    import ray

    hosts = workers.all_gather_object(ray.util.get_node_ip_address())
    port = workers.on_first_rank(free_port)
    nodes = job.settings.usable_nodes(workers.size)
    node = NodeEnv(workers.rank, nodes, invitation.address, port, "Ray")

    variables = {**job.settings.variables, SECRET_VARIABLE: invitation.secret}
    if job.tpu_shape:
        ranks = nodes * job.settings.local_ranks
        variables["TPU_WORKER_HOSTNAMES"] = ",".join(hosts)
        variables["TORCH_TPU_TOPOLOGY"] = torch_tpu_topology(job.tpu_shape, ranks)
    return SubprocessCall(_run_node, job.function, node, cwd=job.directory, **variables)


def _run_node(function: Callable[[NodeEnv], Any], node: NodeEnv) -> Any:
    if node.index >= node.count:
        return None  # the job has no use for this worker
    return function(node)


def _follow_nodes(job: WorkerJob, workers: "Group", call: SubprocessCall) -> Outcome:
    """Return the first failure of any node, or this node's outcome once all have ended."""
    import ray.train

    metrics = MetricsTail(job.settings.metrics_file)
    own_outcome = None
    is_stopping = False
    is_preempted = False
    while True:
        time.sleep(_SECONDS_BETWEEN_REPORTS)
        if not is_stopping and (is_preempted or job.stop_file.exists()):
            is_stopping = True
            call.process.terminate()
        if own_outcome is None and call.process.poll() is not None:
            own_outcome = call.outcome()

        # Every worker must report as often as the others, and none may wait for a failed node.
        own_news = _WorkerNews(own_outcome, metrics.read_new(), _must_leave(job.settings))
        all_news = workers.all_gather_object(own_news)
        first_workers_metrics = all_news[0].metrics
        if first_workers_metrics:
            ray.train.report(first_workers_metrics)
        if any(news.must_leave for news in all_news):
            is_preempted = True

        outcomes = [news.outcome for news in all_news if news.outcome is not None]
        failures = [outcome for outcome in outcomes if outcome.failure is not None]
        if not failures and len(outcomes) < workers.size:
            continue
        outcome_of_job = failures[0] if failures else outcomes[0]
        if is_preempted and _was_stopped(outcome_of_job, job.settings):
            _wait_for_restart(job)
        return failures[0] if failures else outcomes[workers.rank]


def _must_leave(settings: WorkerSettings) -> bool:
    """Whether it is time to save, since a node has had notice. All workers must ask together."""
    import ray.train

    if settings.is_unfinished is None:  # it has nothing to save
        return False
    notice = ray.train.get_preemption_info()
    if notice is None:
        return False
    if notice.deadline_ms is None:
        return True
    return time.time() + settings.seconds_to_save >= notice.deadline_ms / 1000


def _was_stopped(outcome: Outcome, settings: WorkerSettings) -> bool:
    if outcome.failure is not None:
        return outcome.failure.kind is FailureKind.INTERRUPTED
    return settings.is_unfinished is not None and settings.is_unfinished(outcome.value)


def _wait_for_restart(job: WorkerJob) -> None:
    """Wait for Ray to end this worker, as it does when the notice runs out, or for the user.

    If the worker returned, Ray would end the job. If it raised, Ray would count a failure.
    """
    while not job.stop_file.exists():
        time.sleep(_SECONDS_BETWEEN_REPORTS)


def torch_tpu_topology(shape: str, ranks: int) -> str:
    """Return three axes of chips, and a fourth if each chip has several ranks."""
    axes = [int(length) for length in shape.split("x")]
    if len(axes) < _CHIP_AXES:
        axes.append(1)
    ranks_per_chip = ranks // math.prod(axes)
    if ranks_per_chip > 1:
        axes.append(ranks_per_chip)
    return ",".join(map(str, axes))


class MetricsTail:
    """Follows a file of JSON lines from its present end, as `tail -F` does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode = None
        self._bytes_read = 0
        if path.exists():
            status = path.stat()
            self._inode = status.st_ino
            self._bytes_read = status.st_size

    def read_new(self) -> dict[str, Any]:
        """Return the latest value of every metric that has been logged since the last call."""
        if not self._path.exists():
            return {}
        with self._path.open("rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            if inode != self._inode:  # a resume writes the file anew
                self._inode = inode
                self._bytes_read = 0
            file.seek(self._bytes_read)
            *lines, _unfinished = file.read().split(b"\n")

        metrics = {}
        for line in lines:
            metrics.update(json.loads(line))
            self._bytes_read += len(line) + 1
        return metrics
