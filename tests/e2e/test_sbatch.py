"""examples/train.sbatch, with stand-ins for srun, scontrol and train.sh.

test_launchers.py runs it under the real Slurm, which cannot be made to lose a node on one machine.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers.processes import ROOT

from loomtrain.errors import FAILED, INTERRUPTED

# It starts two tasks. Its own status is given, since a lost node replaces that of the tasks.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for task in 1 0; do
  SLURM_PROCID=$task "$@" &
  echo $! > "pid-$task"
done
wait
exit "$SRUN_STATUS"
"""
SCONTROL = 'echo "$@" > asked-of-slurm'
TRAIN = 'printf "%s\\n" "$@" > "words-$SLURM_PROCID"; exit $(( SLURM_PROCID ? 137 : FIRST_STATUS ))'
TRAIN_UNTIL_SIGNALLED = f"""
[ "$SLURM_PROCID" = 0 ] || exit 0
trap 'sleep 0.2; exit {INTERRUPTED}' USR1 TERM
touch ready
for _ in $(seq 600); do sleep 0.05; done
"""


def submit(train, *words, **variables):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL, "train.sh": train}.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        Path(name).chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "77", "SRUN_STATUS": "1"}
    env |= {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(["bash", ROOT / "examples/train.sbatch", *words], env=env)


def asked_of_slurm():
    path = Path("asked-of-slurm")
    return path.read_text().strip() if path.exists() else None


def test_a_job_that_lost_a_node_is_requeued_once_it_has_saved():
    submit(TRAIN, FIRST_STATUS=INTERRUPTED).wait()
    assert asked_of_slurm() == "requeue 77"


@pytest.mark.parametrize("status", [0, FAILED, 2])
def test_a_job_that_has_ended_has_the_status_of_its_first_node(status):
    assert submit(TRAIN, FIRST_STATUS=status, SRUN_STATUS=137).wait() == status
    assert asked_of_slurm() is None


def test_a_task_of_an_array_requeues_only_itself():
    array = {"SLURM_ARRAY_JOB_ID": 77, "SLURM_ARRAY_TASK_ID": 3}
    submit(TRAIN, FIRST_STATUS=INTERRUPTED, SRUN_STATUS=INTERRUPTED, **array).wait()
    assert asked_of_slurm() == "requeue 77_3"


def test_a_first_node_that_never_reports_leaves_the_status_to_srun():
    assert submit('[ "$SLURM_PROCID" != 0 ] || kill -KILL $PPID', SRUN_STATUS=9).wait() == 9


def test_the_overrides_reach_every_task_as_they_were_typed():
    words = ["name=a b", "data.x=[$HOME,'c']", ""]
    submit(TRAIN, *words, FIRST_STATUS=0).wait()
    for task in (0, 1):
        assert Path(f"words-{task}").read_text().splitlines() == words


def test_it_leaves_no_file_behind():
    submit(TRAIN, FIRST_STATUS=INTERRUPTED).wait()
    assert not list(Path().glob(".loomtrain*"))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_the_first_task_alone_reaches_the_run(number):
    """Slurm may signal a task and none of its children."""
    job = submit(TRAIN_UNTIL_SIGNALLED)
    while not (Path("ready").exists() and Path("pid-0").exists() and Path("pid-0").read_text()):
        assert job.poll() is None
        time.sleep(0.01)
    os.kill(int(Path("pid-0").read_text()), number)
    job.wait()
    assert asked_of_slurm() == "requeue 77"
