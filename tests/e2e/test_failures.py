"""Signals, dead ranks, failed writes and non-finite steps, on real processes.

Who is blamed, and what is retried, are tables in tests/unit/launch/.
"""

import os
import random
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers.faults import callbacks, fault
from helpers.long_run import EVERY, KEEP, assert_as_unbroken, saved, tensors, words
from helpers.oracle import assert_identical
from helpers.processes import Process, command, gone, metrics, run_cli, start, summary

from loomtrain.errors import FAILED, INTERRUPTED, MISTAKE

ENDLESS = "trainer.max_steps=5000"


def start_training(*arguments):
    """Start a job, and return it once it has logged a step that is new."""
    steps_before = len(metrics("run"))
    job = start(*arguments)
    job.until(lambda: len(metrics("run")) > steps_before)
    return job


def assert_last_step_is_saved():
    assert f"step-{summary('run')['global_step']}" in saved()


@pytest.mark.parametrize(
    ("name", "where", "step", "stops_at"),
    [
        ("SIGTERM", "forward", 3, 3),  # at an epoch's end; and once more in each micro-batch
        ("SIGUSR1", "forward", 5, 5),
        ("SIGINT", "forward", 7, 7),
        ("SIGTERM", "validation", 4, 4),
        ("SIGTERM", "validation", 8, 8),
        ("SIGTERM", "save", 2, 3),
    ],
)
def test_a_run_that_a_signal_to_one_rank_has_stopped_resumes_exactly(
    zoo, name, where, step, stops_at
):
    output = command(*words(zoo, fault(name, where, step)), status=INTERRUPTED)
    assert f"Interrupted after step {stops_at}" in output
    assert summary("run")["status"] == "interrupted"
    assert summary("run")["global_step"] == stops_at
    assert saved()[-1] == f"step-{stops_at}"
    assert not Path("run/model").exists()

    assert f"Resuming after step {stops_at}" in command(*words(zoo))
    assert_as_unbroken(zoo)


@pytest.mark.parametrize(
    ("number", "to_ranks_too"),
    [(signal.SIGINT, False), (signal.SIGUSR1, False), (signal.SIGTERM, True)],
)
def test_a_signal_to_the_launcher_or_to_all_saves_without_a_restart(zoo, number, to_ranks_too):
    job = start_training(*words(zoo, ENDLESS, f"{EVERY}=1000", "trainer.max_restarts=2"))
    ranks = job.ranks()
    os.kill(job.pid, number)
    os.kill(job.pid, number)
    if to_ranks_too:
        for rank in ranks:
            rank.send_signal(number)

    assert job.wait(30).status == INTERRUPTED
    assert "Restarting" not in job.output
    assert_last_step_is_saved()
    assert gone(ranks)


def test_max_time_interrupts(zoo):
    command(*words(zoo, ENDLESS, "trainer.max_time=00:00:00:02"), status=INTERRUPTED)
    assert_last_step_is_saved()


@pytest.mark.slow
def test_a_save_of_45_seconds_is_waited_for(zoo):
    job = start(*words(zoo, fault("SIGTERM", "save", 2, seconds=45)))
    job.until(Path("struck").exists)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait().status == INTERRUPTED
    assert saved() == ["step-2", "step-3"]


def test_a_save_past_the_shutdown_timeout_is_not_waited_for(zoo):
    slow_save = fault("SIGTERM", "save", 4, seconds=45)
    output = command(*words(zoo, "trainer.shutdown_timeout=1", slow_save), status=FAILED)
    assert "trainer.shutdown_timeout=1 " in output
    assert saved() == ["step-2"]


@pytest.mark.parametrize(
    ("what", "where", "message"),
    [
        ("raise", "data", "ValueError: the planted fault"),
        ("raise", "forward", "ValueError: the planted fault"),
        ("SIGKILL", "forward", "was killed by SIGKILL"),
        ("SIGSTOP", "forward", "stopped responding"),
        ("memory", "forward", "model.activations_checkpoint_granularity=full"),
    ],
)
def test_a_job_ends_with_the_error_of_the_rank_that_failed(zoo, what, where, message):
    job = start_training(*words(zoo, fault(what, where, 3), "trainer.hang_timeout=5"))
    ranks = job.ranks()
    result = job.wait(30)

    assert result.status == FAILED
    assert result.output.count(message) == 1, result.output
    assert "Rank 1 " in result.output
    assert "Rank 0" not in result.output
    assert gone(ranks)
    assert summary("run")["status"] == "failed"
    assert message in summary("run")["error"]


@pytest.mark.parametrize("parallel", ["tp2", "pp2"])
def test_a_rank_that_waits_at_shared_memory_or_for_a_transfer_is_not_blamed(zoo, parallel):
    hang = fault("SIGSTOP", "forward", 3), "trainer.hang_timeout=5"
    output = command(*words(zoo, f"parallel={parallel}", *hang), status=FAILED)
    assert "Rank 1 stopped responding" in output
    assert "Rank 0" not in output


def test_a_callbacks_own_time_out_is_not_taken_for_a_lost_rank(zoo):
    times_out = callbacks("helpers.stalls.UploadTimesOut")
    output = command(*words(zoo, "parallel=single", times_out), status=FAILED)
    assert "in on_train_start" in output
    assert "RuntimeError: my metrics upload timed out" in output
    assert "another rank" not in output


@pytest.mark.parametrize(
    ("hang", "message"),
    [
        (fault("SIGSTOP", "forward", 3, rank=0), "No rank has finished a step"),
        (callbacks("helpers.stalls.StuckAtStart"), "Rank 0 has made no progress"),
    ],
    ids=["in a step", "before the first"],
)
def test_a_lone_rank_that_hangs_is_ended(zoo, hang, message):
    job = start(*words(zoo, hang, "parallel=single", "trainer.hang_timeout=2"))
    assert job.wait(60).status == FAILED
    assert message in job.output


def test_a_restarted_job_ends_as_an_unbroken_one(zoo):
    killed_once = fault("SIGKILL", "forward", 6, once=True)
    output = command(*words(zoo, "trainer.max_restarts=2", killed_once))
    assert output.count("Restarting") == 1
    assert_as_unbroken(zoo)


def test_validation_batches_do_not_make_a_first_step_out_of_memory_worth_a_restart(zoo):
    many_batches_first = "trainer.validate_first=true", "data.global_batch_size=1"
    one_rank = "parallel=single", "data.micro_batch_size=1", "trainer.max_restarts=1"
    cramped = callbacks("helpers.stalls.Cramped", times=9)
    output = command(*words(zoo, *many_batches_first, *one_rank, cramped), status=FAILED)
    assert metrics("run", "val_samples")[0]["val_samples"] >= 3
    assert "Rank 0 ran out of memory" in output
    assert "Restarting" not in output


@pytest.mark.parametrize(
    ("what", "in_background", "cause"),
    [
        ("SIGKILL", False, "SIGKILL"),
        ("ENOSPC", False, "No space left"),
        ("ENOSPC", True, "No space left"),
        ("EACCES", False, "Permission denied"),
    ],
)
def test_a_failed_save_leaves_the_last_checkpoint_usable(zoo, what, in_background, cause):
    saving = f"exp_manager.async_checkpointing={in_background}"
    assert cause in command(*words(zoo, saving, fault(what, "save", 4)), status=FAILED)
    assert saved() == ["step-2"]
    assert "Resuming after step 2" in command(*words(zoo, saving))
    assert_as_unbroken(zoo)


def with_small_files(arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return run_cli(arguments)


def test_a_write_that_the_kernel_cuts_short_leaves_nothing_behind(zoo):
    command(*words(zoo, fault("SIGTERM", "forward", 2)), status=INTERRUPTED)
    result = Process(with_small_files, words(zoo)).wait()
    assert result.status == FAILED
    assert "File too large" in result.output
    assert "Traceback" not in result.output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments_ends_in_the_unbroken_weights(zoo, kills):
    overrides = (f"trainer.max_steps={5 * kills + 10}", f"{EVERY}=1")
    chance = random.Random(kills)
    is_saving = Path("run/checkpoints/.unfinished").exists
    kills_during_saves = 0

    for turn in range(kills):
        saving = f"exp_manager.async_checkpointing={turn % 3 == 2}"
        job = start_training(*words(zoo, *overrides, saving))
        if turn % 2 == 0:
            job.until(is_saving)
        else:
            time.sleep(chance.uniform(0, 0.1))

        ranks = job.ranks()
        for victim in chance.choice([[job], ranks[:1], ranks[1:], [job, *ranks]]):
            with suppress(ProcessLookupError):  # it may have followed the launcher already
                os.kill(victim.pid, signal.SIGKILL)
        if is_saving():
            kills_during_saves += 1
        assert job.wait().status != 0
        assert gone(ranks)

    assert kills_during_saves >= kills // 4
    assert "corrupt" not in command(*words(zoo, *overrides))
    assert_as_unbroken(zoo, *overrides)


def test_a_running_job_keeps_to_itself_and_leaves_nothing_when_its_launcher_is_killed(zoo):
    """The claims share one job, since each launch is dear."""
    endless = words(zoo, ENDLESS)
    job = start_training(*endless)
    ranks = job.ranks()

    addresses = set()
    for process in (psutil.Process(job.pid), *ranks):
        addresses.update(connection.laddr.ip for connection in process.net_connections())
    assert addresses == {"127.0.0.1"}

    assert "Another job is running" in command(*endless, status=MISTAKE)
    assert not Path("run/summary.json").exists()

    os.kill(job.pid, signal.SIGKILL)
    assert gone(ranks)
    command(*endless, "trainer.max_time=00:00:00:01", status=INTERRUPTED)  # no lock is left


@pytest.mark.parametrize("clip", ["1.0", "null"])
def test_a_non_finite_step_is_skipped_on_every_rank(zoo, clip):
    three_steps = "trainer.max_steps=3", "model.optim.sched.warmup_steps=1"
    keep_all = *three_steps, f"{EVERY}=1", f"{KEEP}=-1"
    poison = callbacks("helpers.faults.Poison", steps=[2])
    output = command(*words(zoo, f"trainer.gradient_clip_val={clip}", *keep_all, poison))
    assert output.count("Step 2 is skipped") == 1
    assert "Step 2 is skipped" in Path("run/log.txt").read_text()
    assert [record["gradient_norm"] is None for record in metrics("run")] == [False, True, False]

    first, second, third = (tensors(f"run/checkpoints/step-{step}") for step in (1, 2, 3))
    assert_identical(second, first)
    assert all(tensor.isfinite().all() for tensor in third.values())
    poisoned = "weights/blocks.1.query.weight"
    assert not third[poisoned].equal(second[poisoned])


def test_several_non_finite_steps_in_a_row_end_the_run(zoo):
    poison = callbacks("helpers.faults.Poison", steps=[1, 3, 4, 5])
    output = command(*words(zoo, poison, "trainer.max_skipped_steps=3"), status=FAILED)
    assert "3 steps in a row, up to step 5" in output
    assert summary("run")["status"] == "failed"
