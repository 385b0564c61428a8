import os

import pytest
from helpers.nodes import mpirun_variables as mpi
from helpers.nodes import slurm_variables as slurm

from loomtrain.errors import UserError
from loomtrain.launch.environment import NodeEnv, RankEnv, detect_launcher, is_first

TPU_HOST = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}
POD = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"}
NO_LAUNCHER = NodeEnv()

CASES = {
    "srun": (slurm(), NodeEnv(3, 4, "n01", 20077, "srun")),
    "a list of names": (
        slurm(JOB_ID=78, NODELIST="alpha,beta"),
        NodeEnv(3, 4, "alpha", 20078, "srun"),
    ),
    "a second step": (
        slurm(NODELIST="r[2-3]n[08,11],z", STEP_ID=1),
        NodeEnv(3, 4, "r2n08", 21086, "srun"),
    ),
    "a task for each device": (
        slurm(STEP_TASKS_PER_NODE="2(x2)", LOCALID=1),
        RankEnv(3, 4, 1, 2, "n01", 20077, "srun"),
    ),
    "a chosen address": (
        slurm() | {"MASTER_ADDR": "chosen", "MASTER_PORT": "41000"},
        NodeEnv(3, 4, "chosen", 41000, "srun"),
    ),
    "torchrun under srun": (
        slurm() | RankEnv(5, 8, 1, 2, "head", 9).variables(),
        RankEnv(5, 8, 1, 2, "head", 9, "torchrun"),
    ),
    "a batch script": (slurm(PROCID=0) | {"SLURMD_NODENAME": "n01"}, NO_LAUNCHER),
    "the shell of srun --pty": (slurm(PROCID=0, STEP_ID=0, PTY_PORT=4), NO_LAUNCHER),
    "salloc's shell": (slurm(PROCID=0, STEP_ID=0xFFFFFFFA, STEP_NUM_TASKS=4), NO_LAUNCHER),
    "the first task of srun in a shell": (
        slurm(PROCID=0, STEP_ID=0, PTY_PORT=4, STEP_NUM_TASKS=4),
        NodeEnv(0, 4, "n01", 20077, "srun"),
    ),
    "another task of srun in a shell": (
        slurm(STEP_ID=0, PTY_PORT=4),
        NodeEnv(3, 4, "n01", 20077, "srun"),
    ),
    "any program on a TPU pod": (TPU_HOST, NO_LAUNCHER),
    "a TPU slice": (
        TPU_HOST | {"TORCH_TPU_TOPOLOGY": "2,4,1"},
        NodeEnv(1, 2, "a", 20000, "TPU_WORKER_HOSTNAMES"),
    ),
    "mpirun in a Slurm job": (
        slurm() | mpi(5, 8, 1, 2),
        RankEnv(5, 8, 1, 2, "n01", 20000, "mpirun"),
    ),
    "mpirun": (
        mpi(1, 2, 0, 1) | {"MASTER_ADDR": "head"},
        NodeEnv(1, 2, "head", 20000, "mpirun"),
    ),
    "a pod of Kubeflow": (POD, NodeEnv(1, 2, "job-master-0", 23456, "Kubeflow")),
    "a pod whose WORLD_SIZE counts processes": (
        POD | {"WORLD_SIZE": "16", "PET_NPROC_PER_NODE": "8", "PET_NNODES": "2"},
        NodeEnv(1, 2, "job-master-0", 23456, "Kubeflow"),
    ),
    "torchrun in a pod": (
        {"PET_NNODES": "2"} | RankEnv(5, 8, 1, 4, "job-master-0", 9).variables(),
        RankEnv(5, 8, 1, 4, "job-master-0", 9, "torchrun"),
    ),
    "srun, whose script has exported RANK": (
        slurm(STEP_TASKS_PER_NODE="2(x2)", LOCALID=1)
        | {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "n01"},
        RankEnv(3, 4, 1, 2, "n01", 20077, "srun"),
    ),
    "by hand": (
        {"NODE_RANK": "1", "NNODES": "2", "MASTER_ADDR": "head"},
        NodeEnv(1, 2, "head", 20000, "NNODES"),
    ),
}


@pytest.mark.parametrize(("variables", "expected"), CASES.values(), ids=CASES)
def test_a_process_reads_its_place_from_the_launchers_variables(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert detect_launcher() == expected


def test_a_process_that_cannot_tell_its_place_speaks_for_itself(monkeypatch):
    monkeypatch.setattr(os, "environ", slurm(TASKS_PER_NODE="2,1(x2)"))
    assert is_first()


def test_a_node_numbers_its_ranks_after_those_of_the_nodes_before_it():
    node = NodeEnv(index=1, count=3, address="head", port=9)
    assert node.rank_envs(2) == [RankEnv(2, 6, 0, 2, "head", 9), RankEnv(3, 6, 1, 2, "head", 9)]
    assert node.first_rank(2) == RankEnv(2, 6, 0, 2, "head", 9)


def test_an_elastic_pod_is_told_to_use_torchrun(monkeypatch):
    monkeypatch.setattr(os, "environ", POD | {"PET_NNODES": "1:4"})
    with pytest.raises(UserError, match=r"PET_NNODES=1:4.*torchrun"):
        detect_launcher()
