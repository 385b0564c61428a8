"""What a launcher has made of this process: one rank, or the one that starts a node's ranks."""

import os
import socket
import zlib
from dataclasses import dataclass
from typing import ClassVar, Literal

from loomtrain.errors import UserError
from loomtrain.launch import slurm

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)  # below those that the kernel hands out
_OLD_MPI_JOB_VARIABLE = "OMPI_MCA_ess_base_jobid"


@dataclass(frozen=True)
class RankEnv:
    """The place of one rank in its job."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    address: str = LOOPBACK  # of the first rank; loopback keeps all sockets off the network
    port: int = 0
    launcher: str | None = None

    starts_ranks: ClassVar[Literal[False]] = False

    @property
    def node_index(self) -> int:
        return self.rank // self.local_ranks

    @property
    def nodes(self) -> int:
        return self.ranks // self.local_ranks

    @property
    def is_alone(self) -> bool:
        return False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_first_on_node(self) -> bool:
        return self.local_rank == 0

    def first_rank(self, devices: int) -> "RankEnv":
        """Return this rank, which is the only one that this process runs."""
        return self

    def variables(self) -> dict[str, str]:
        """Return this place in torchrun's variables, which is what vendors' software reads."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_ranks),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


@dataclass(frozen=True)
class NodeEnv:
    """The place of a process that starts its node's ranks. By default, there is no launcher."""

    index: int = 0
    count: int = 1
    address: str = LOOPBACK  # of the first node
    port: int = 0
    launcher: str | None = None

    starts_ranks: ClassVar[Literal[True]] = True

    @property
    def is_alone(self) -> bool:
        """Whether all of the job's ranks will be children of this process."""
        return self.count == 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_first_on_node(self) -> bool:
        return True

    def first_rank(self, devices: int) -> RankEnv:
        """Return the first of the ranks that this process starts, one for each device."""
        return self._rank(0, devices, self.port)

    def rank_envs(self, devices: int) -> list[RankEnv]:
        """Return all of the ranks that this process starts. Port 0 becomes a free one."""
        port = self.port or free_port()
        return [self._rank(local_rank, devices, port) for local_rank in range(devices)]

    def variables(self) -> dict[str, str]:
        """Return what vendors' software reads of this place, whichever launcher it came from."""
        if self.is_alone:
            return {}
        return {"NODE_RANK": str(self.index)}

    def _rank(self, local_rank: int, devices: int, port: int) -> RankEnv:
        rank = self.index * devices + local_rank
        return RankEnv(rank, self.count * devices, local_rank, devices, self.address, port)


@dataclass(frozen=True)
class _Task:
    """One of the processes that srun or mpirun has started."""

    launcher: str
    rank: int
    tasks: int
    local_rank: int
    local_tasks: int
    job_id: int
    is_on_one_node: bool


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        _host, port = probe.getsockname()
    return port


def detect_launcher() -> RankEnv | NodeEnv:
    """Read this process's place from its variables.

    The innermost launcher counts: torchrun may run under srun or mpirun, and mpirun in a Slurm job.
    """
    if _are_set("LOCAL_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR"):
        return _torchrun_rank()
    if _are_set("OMPI_COMM_WORLD_SIZE"):
        return _place_of(_mpirun_task())
    if slurm.started_by_srun():
        return _place_of(_srun_task())
    if _are_set("NODE_RANK", "NNODES", "MASTER_ADDR"):
        return _numbered_node()
    if _are_set("RANK", "WORLD_SIZE", "MASTER_ADDR"):
        return _kubeflow_pod()
    return _tpu_host() or NodeEnv()


def is_first() -> bool:
    """Whether this is the first of the processes that a launcher has started, or the only one."""
    try:
        return detect_launcher().is_first
    except UserError:  # that cannot be made out, so each must speak for itself
        return True


def _are_set(*names: str) -> bool:
    return all(name in os.environ for name in names)


def _master_port(default: int = _PORTS.start) -> int:
    return int(os.environ.get("MASTER_PORT", default))


def _torchrun_rank() -> RankEnv:
    ranks = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return RankEnv(
        rank=int(os.environ["RANK"]),
        ranks=ranks,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_ranks=local_ranks,
        address=LOOPBACK if ranks == local_ranks else os.environ["MASTER_ADDR"],
        port=_master_port(),
        launcher="torchrun",
    )


def _mpirun_task() -> _Task:
    tasks = int(os.environ["OMPI_COMM_WORLD_SIZE"])
    local_tasks = int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    job_name = os.environ.get("PMIX_NAMESPACE") or os.environ.get(_OLD_MPI_JOB_VARIABLE, "")
    return _Task(
        launcher="mpirun",
        rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
        tasks=tasks,
        local_rank=int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]),
        local_tasks=local_tasks,
        job_id=zlib.crc32(job_name.encode()),
        is_on_one_node=tasks == local_tasks,
    )


def _srun_task() -> _Task:
    tasks = slurm.task_count()
    local_tasks = slurm.tasks_on_each_node()
    return _Task(
        launcher="srun",
        rank=int(os.environ["SLURM_PROCID"]),
        tasks=tasks,
        local_rank=int(os.environ.get("SLURM_LOCALID", 0)),
        local_tasks=local_tasks,
        job_id=slurm.step_number(),
        is_on_one_node=tasks == local_tasks and not slurm.lists_several_hosts(),
    )


def _place_of(task: _Task) -> RankEnv | NodeEnv:
    """Make a task that has its node to itself start that node's ranks, and any other a rank."""
    address = LOOPBACK
    if not task.is_on_one_node:
        address = os.environ.get("MASTER_ADDR") or slurm.first_host()
    if not address:
        raise UserError(
            f"{task.launcher} spans several hosts, and names none. "
            "Pass the first: -x MASTER_ADDR=HOST."
        )
    if task.tasks % task.local_tasks != 0:
        raise UserError(
            f"{task.launcher} put {task.local_tasks} of its {task.tasks} tasks on this node. "
            "Give every node as many."
        )

    port = _master_port(default=_PORTS[task.job_id % len(_PORTS)])
    if task.local_tasks == 1:
        return NodeEnv(task.rank, task.tasks, address, port, task.launcher)
    return RankEnv(
        task.rank, task.tasks, task.local_rank, task.local_tasks, address, port, task.launcher
    )


def _numbered_node() -> NodeEnv:
    """Read a node that was started by hand, or by a scheduler that starts one pod on each host."""
    index = int(os.environ["NODE_RANK"])
    count = int(os.environ["NNODES"])
    return NodeEnv(index, count, os.environ["MASTER_ADDR"], _master_port(), "NNODES")


def _kubeflow_pod() -> NodeEnv:
    """Read a pod of a PyTorchJob. It has torchrun's variables, but they number the pods."""
    # Releases that set PET_NNODES multiply WORLD_SIZE by the job's nprocPerNode.
    pods = os.environ.get("PET_NNODES", os.environ["WORLD_SIZE"])
    if ":" in pods:
        raise UserError(
            f"PET_NNODES={pods} says that this job's pods come and go, which takes torchrun. "
            "Make the pods' command `torchrun -m loomtrain train CONFIG`."
        )
    index = int(os.environ["RANK"])
    return NodeEnv(index, int(pods), os.environ["MASTER_ADDR"], _master_port(), "Kubeflow")


def _tpu_host() -> NodeEnv | None:
    hosts = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    index = os.environ.get("TPU_WORKER_ID", os.environ.get("JOB_COMPLETION_INDEX"))
    # A pod has the hosts and the index whatever is run on it, so the topology must be set too.
    if len(hosts) == 1 or not index or not _are_set("TORCH_TPU_TOPOLOGY"):
        return None
    address = os.environ.get("MASTER_ADDR", hosts[0])
    return NodeEnv(int(index), len(hosts), address, _master_port(), "TPU_WORKER_HOSTNAMES")
