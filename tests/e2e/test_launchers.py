"""torchrun, Slurm, MPI and sweeps. Tests of the real programs skip where those are missing."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from helpers.faults import fault
from helpers.long_run import EVERY
from helpers.nodes import (
    FIRST_HOST,
    mpirun_variables,
    needs_hosts,
    new_meeting_place,
    signal_node,
    slurm_variables,
    switched_hosts,
)
from helpers.paced_run import losses_of
from helpers.processes import ROOT, command, metrics, start, summary

from loomtrain.errors import FAILED, INTERRUPTED, MISTAKE

RUN = "exp_manager.explicit_log_dir=run"
TRAIN = ["-m", "loomtrain", "train"]  # after python or torchrun


@cache
def local_losses(zoo):
    folder = zoo.root / "local"
    command("train", zoo.config("llama"), "parallel=dp2", f"exp_manager.explicit_log_dir={folder}")
    return losses_of(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.devices=3"], "2 tasks on this node, for trainer.devices=3"),
        (["-m", "seed=1,2"], "A sweep needs one process"),
    ],
)
def test_a_mismatch_is_refused_before_connecting(zoo, overrides, message):
    env = mpirun_variables(0, 2, 0, 2)
    assert message in command("train", zoo.config("llama"), *overrides, env=env, status=MISTAKE)
    assert not Path("runs").exists()


def test_a_batch_script_without_srun_says_that_only_its_node_trains(zoo):
    env = slurm_variables(PROCID=0, JOB_NUM_NODES=4) | {"SLURMD_NODENAME": "n01"}
    output = command("train", zoo.config("llama"), "trainer.max_steps=1", env=env)
    assert "only this one trains" in output


def start_task(zoo, task, nodes, meeting_place, *overrides):
    """Start one of the two tasks of an srun on so many nodes."""
    local_id = task if nodes == 1 else 0
    env = slurm_variables(NTASKS=2, NNODES=nodes, PROCID=task, LOCALID=local_id) | meeting_place
    return start("train", zoo.config("llama"), RUN, *overrides, env=env)


def run_two_tasks(zoo, nodes, *overrides):
    meeting_place = new_meeting_place()
    tasks = [start_task(zoo, task, nodes, meeting_place, *overrides) for task in range(2)]
    return [task.wait() for task in tasks]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_task_for_each_device_or_node_gives_the_local_losses(zoo, nodes):
    first, second = run_two_tasks(zoo, nodes, "trainer.num_nodes=5")
    assert (first.status, second.status) == (0, 0), first.output
    assert losses_of("run") == local_losses(zoo)
    assert f"count, {nodes}, replaces trainer.num_nodes=5" in first.output
    assert second.output == ""


def test_each_pod_of_a_kubeflow_job_starts_a_rank_for_each_device(zoo):
    shared = new_meeting_place() | {"WORLD_SIZE": "2"}
    words = "train", zoo.config("llama"), RUN, "trainer.devices=2", "data.micro_batch_size=1"
    pods = [start(*words, env=shared | {"RANK": rank}) for rank in "01"]
    assert [pod.wait().status for pod in pods] == [0, 0], pods[0].output
    assert summary("run")["layout"]["dp"] == 4
    assert losses_of("run") == pytest.approx(local_losses(zoo), rel=1e-5)


def test_a_task_for_each_device_warns_that_nothing_will_restart_it(zoo):
    first, _second = run_two_tasks(zoo, 1, "trainer.max_restarts=1", "trainer.max_steps=1")
    assert "since srun has started the ranks. Start one task on each node." in first.output


def test_two_nodes_of_two_ranks_stop_together_when_one_is_signalled(zoo):
    words = "parallel=tp2", fault("SIGTERM", "forward", 2, rank=3, once=True)
    assert [task.status for task in run_two_tasks(zoo, 2, *words)] == [INTERRUPTED] * 2
    assert [task.status for task in run_two_tasks(zoo, 2, *words)] == [0, 0]
    assert losses_of("run") == pytest.approx(local_losses(zoo), rel=1e-5)
    assert summary("run")["layout"]["dp"] == 2


@pytest.mark.parametrize("task", [0, 1])
def test_a_peer_that_never_arrives_is_named_by_address_and_port(zoo, task):
    meeting_place = new_meeting_place()
    result = start_task(zoo, task, 2, meeting_place, "trainer.hang_timeout=1").wait()
    assert result.status == FAILED
    assert f"127.0.0.1, port {meeting_place['MASTER_PORT']}" in result.output
    assert "Traceback" not in result.output


def test_a_sweep_goes_on_after_runs_that_fail(zoo):
    Path("broken.jsonl").write_text("not JSON\n")
    swept = "trainer.devices=2,0", f"data.val_dir={zoo.root}/llama.val.jsonl,broken.jsonl"
    output = command("train", "-m", zoo.config("llama"), *swept, status=FAILED)

    header, *rows = output.splitlines()[-5:]
    assert header.split()[:5] == ["run", "status", "step", "loss", "val_loss"]
    assert [row.split()[2] for row in rows] == ["finished", "failed", "failed", "failed"]
    [folder] = Path("runs/llama").iterdir()
    assert losses_of(folder) == local_losses(zoo)
    assert folder.name in rows[0]
    assert f"{losses_of(folder)[-1]:.4f}" in rows[0]


@pytest.mark.parametrize(
    ("swept", "message"),
    [("seed=range(0,10000000000)", "more than 1,000"), ("sed=1,2", "Did you mean seed")],
)
def test_a_wrong_sweep_is_refused_as_a_whole(zoo, swept, message):
    assert message in command("train", "-m", zoo.config("llama"), swept, status=MISTAKE)


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_with_each_run_in_its_own_folder(zoo):
    """Runs that differ only in their length would otherwise resume one another."""
    swept = "trainer.max_steps=3,4", "model.optim.lr=1e-3,1e-2"
    words = "train", "-m", zoo.config("llama"), RUN, *swept
    sweep = start(*words, fault("SIGWINCH", "forward", 2, rank=0, seconds=2, once=True))
    sweep.until(Path("struck").exists)
    os.kill(sweep.pid, signal.SIGTERM)
    assert sweep.wait().status == INTERRUPTED
    assert "Run 2" not in sweep.output

    assert "Resuming after step 2" in command(*words)
    runs = sorted(Path("run").glob("*/"))
    assert [summary(run)["global_step"] for run in runs] == [3, 3, 4, 4]
    second_losses = {losses_of(run)[1] for run in runs}
    assert len(second_losses) == 2  # one for each learning rate


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def running(*commands, env=None):
    processes = [subprocess.Popen([str(word) for word in words], env=env) for words in commands]
    try:
        yield processes
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()


@pytest.fixture
def hosts():
    with switched_hosts(2) as two_hosts:
        yield two_hosts


def torchrun_on(hosts, *words):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    commands = []
    for index, host in enumerate(hosts):
        place = [f"--master-addr={FIRST_HOST}", f"--node-rank={index}"]
        commands.append([*host.prefix, *torchrun, *place, *TRAIN, *words])
    env = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "PYTHONPATH": str(ROOT / "tests")}
    return running(*commands, env=env)


@needs_hosts()
def test_torchrun_on_two_hosts_resumes_after_one_has_died(zoo, hosts):
    words = zoo.config("llama"), RUN, f"{EVERY}=1"
    hang = fault("SIGSTOP", "forward", 3), "trainer.hang_timeout=60"
    with torchrun_on(hosts, *words, *hang) as (first, second):
        until(Path("struck").exists)
        hosts[1].unplug()  # so that no goodbye gets through
        signal_node(second.pid, signal.SIGKILL)
        assert first.wait(300) != 0
        assert summary("run")["status"] == "failed"

    hosts[1].plug_in()
    with torchrun_on(hosts, *words) as agents:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    assert losses_of("run") == local_losses(zoo)
    assert "Resuming after step 2" in Path("run/log.txt").read_text()


@needs_hosts()
def test_a_host_whose_cable_is_pulled_is_named_within_a_minute(zoo, hosts):
    overrides = RUN, "trainer.max_steps=50000", "trainer.devices=2", "data.micro_batch_size=1"
    train = [sys.executable, *TRAIN, zoo.config("llama"), *overrides]
    env = os.environ | {"NNODES": "2", "MASTER_ADDR": FIRST_HOST, "GLOO_SOCKET_IFNAME": "cable"}
    commands = [
        [*host.prefix, "env", f"NODE_RANK={index}", *train] for index, host in enumerate(hosts)
    ]
    with running(*commands, env=env) as (first, second):
        until(lambda: metrics("run"))
        hosts[1].unplug()
        assert first.wait(60) == FAILED
        assert second.wait(20) == FAILED
    assert "on node 1 (" in summary("run")["error"]
    assert "has been silent" in summary("run")["error"]


@needs_hosts("mpirun")
@pytest.mark.parametrize("tasks", [1, 2])
def test_mpirun_gives_the_local_losses(zoo, hosts, tasks):
    mpirun = f"mpirun --allow-run-as-root --oversubscribe --bind-to none -n {tasks}".split()
    train = [sys.executable, *TRAIN, zoo.config("llama"), "parallel=dp2", RUN]
    subprocess.run([*hosts[0].prefix, *mpirun, *train], check=True)
    assert losses_of("run") == local_losses(zoo)


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
KillWait=120
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def cluster(hosts, tmp_path_factory):
    """Run real Slurm on one host's loopback, and yield a function that runs a command there."""
    folder = tmp_path_factory.mktemp("slurm")
    short_name, _, _domain = socket.gethostname().partition(".")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=short_name, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    env = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PYTHONPATH": str(ROOT / "tests"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
    munged += [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    on_host = hosts[0].prefix

    def output_of(*words, **variables):
        line = [*on_host, *map(str, words)]
        return subprocess.run(line, env=env | variables, text=True, capture_output=True).stdout

    with running(munged):
        until((folder / "munge.socket").exists)
        with running([*on_host, "slurmctld", "-D"], [*on_host, "slurmd", "-D"], env=env):
            until(lambda: "idle" in output_of("sinfo"), 60)
            try:
                yield output_of
            finally:
                output_of("scancel", "--full", "--signal=KILL", "--user=root")


@needs_hosts("slurmctld", "slurmd", "munged")
@pytest.mark.parametrize("tasks", [1, 2])
def test_the_example_sbatch_file_resumes_after_requeueing_itself(zoo, cluster, tasks):
    sbatch = "sbatch", "--parsable", "--nodes=1", f"--ntasks-per-node={tasks}", "--output=slurm.log"
    pause = fault("SIGWINCH", "forward", 2, rank=0, seconds=5, once=True)
    script = ROOT / "examples/train.sbatch", "parallel=dp2", RUN, pause
    job = cluster(*sbatch, *script, CONF_FILE=str(zoo.config("llama")), LOOMTRAIN=str(ROOT)).strip()
    until(Path("struck").exists)

    cluster("scancel", "--signal=USR1", job)  # what Slurm sends before the time limit
    until(lambda: "PENDING" in cluster("squeue", "--format=%T"))
    assert summary("run")["status"] == "interrupted"

    time.sleep(3)  # Slurm refuses a start in the second in which it revoked the job's credential
    cluster("scontrol", "update", f"JobId={job}", "StartTime=now")
    until(lambda: not cluster("squeue", "--noheader"))
    assert losses_of("run") == local_losses(zoo)
    assert "Resuming after step 2" in Path("slurm.log").read_text()


@needs_hosts("slurmctld", "slurmd", "munged")
def test_the_last_task_of_an_array_requeues_none_of_the_others(cluster):
    """Its job's id is also that of the whole array."""
    train = Path("train.sh")
    train.write_text(f'#!/bin/sh\n[ "$SLURM_ARRAY_TASK_ID" = 0 ] || exit {INTERRUPTED}\n')
    train.chmod(0o755)
    cluster("sbatch", "--array=0-1", "--nodes=1", ROOT / "examples/train.sbatch")

    until(lambda: "BeginTime" in cluster("squeue", "--format=%r"))
    time.sleep(2)  # for the others, had they been requeued too
    assert cluster("squeue", "--noheader", "--array", "--format=%K").split() == ["1"]


@needs_hosts("slurmctld", "slurmd", "munged", "script")
def test_in_an_interactive_shell_only_what_srun_starts_is_a_task(zoo, cluster):
    train = " ".join([sys.executable, *TRAIN, str(zoo.config("llama")), "parallel=dp2"])
    steps = f"srun --overlap -n2 {train} {RUN}; {train} exp_manager.explicit_log_dir=shell; true"
    Path("session").write_text(f'[ "$SLURM_PROCID" != 0 ] || {{ {steps}; }}')
    output = cluster("script", "--quiet", "--command", "srun -n2 --pty sh session", "/dev/null")
    assert output.count("Finished at step") == 2, output
    assert losses_of("run") == losses_of("shell") == local_losses(zoo)
