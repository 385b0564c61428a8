from signal import SIGABRT, SIGALRM, SIGKILL, SIGSEGV, SIGTERM

import pytest

from loomtrain.launch.blame import ChildState, blame
from loomtrain.launch.deadlines import Deadlines
from loomtrain.launch.outcome import Failure, Outcome
from loomtrain.launch.outcome import FailureKind as Kind

SILENT = {"report": None, "exit_code": None}
STOPPED_RESPONDING = "stopped responding (trainer.hang_timeout=100 seconds)."


def returned(value):
    return {"report": Outcome(value), "exit_code": 0}


def reported(kind, message="cause", when=1.0):
    return {"report": Outcome(failure=Failure(kind, message, when)), "exit_code": 1}


def killed(signal_number):
    return {"report": None, "exit_code": -signal_number}


def blame_ranks(ranks, seconds_without_step=1):
    children = [ChildState(f"Rank {rank}", rank, **state) for rank, state in enumerate(ranks)]
    deadlines = Deadlines(hang_timeout=100, shutdown_timeout=7, ranks=len(ranks))
    return blame(children, deadlines, seconds_without_step, "Use less.")


def test_without_a_failure_the_value_is_the_first_ranks():
    assert blame_ranks([returned("first"), returned("second")]) == Outcome("first")


@pytest.mark.parametrize(
    ("ranks", "kind", "message"),
    [
        # A rank's own error goes before what follows from it, even if that was reported sooner.
        (
            [reported(Kind.PEER_LOST, when=1), reported(Kind.ERROR, "own", when=2)],
            Kind.ERROR,
            "Rank 1 failed: own",
        ),
        (
            [reported(Kind.ERROR, "late", when=2), reported(Kind.ERROR, "early", when=1)],
            Kind.ERROR,
            "Rank 1 failed: early\nRank 0 failed too: late",
        ),
        ([reported(Kind.ERROR, "same")] * 3, Kind.ERROR, "Rank 0 failed: same"),
        ([SILENT, reported(Kind.ERROR, "own")], Kind.ERROR, "Rank 1 failed: own"),
        # These decide the job's fate, so they stay as they are.
        ([reported(Kind.PEER_LOST), reported(Kind.MISTAKE, "own")], Kind.MISTAKE, "own"),
        ([SILENT, reported(Kind.PERMANENT, "own")], Kind.PERMANENT, "own"),
        ([SILENT, reported(Kind.LAYOUT_TOO_LARGE, "own")], Kind.LAYOUT_TOO_LARGE, "own"),
        ([reported(Kind.INTERRUPTED, "")], Kind.INTERRUPTED, ""),
        # Of the consequences, the one that says most.
        ([killed(SIGABRT), reported(Kind.PEER_FAILED, "news")], Kind.PEER_FAILED, "news"),
        (
            [reported(Kind.PEER_LOST), killed(SIGABRT)],
            Kind.ABORTED,
            "Rank 1 was killed by SIGABRT.",
        ),
        ([reported(Kind.PEER_LOST)] * 2, Kind.PEER_LOST, "Rank 0 failed: cause"),
        # A rank that only waited names those that it waited for.
        (
            [SILENT, reported(Kind.PEER_LOST), SILENT],
            Kind.STALLED,
            f"Rank 0, 2 {STOPPED_RESPONDING}\nA rank that waited reports: cause",
        ),
        # A death goes before any report.
        (
            [reported(Kind.PEER_LOST), killed(SIGKILL)],
            Kind.KILLED,
            "Rank 1 was killed by SIGKILL. If the machine ran out of memory: Use less.",
        ),
        (
            [killed(SIGSEGV), reported(Kind.ERROR, "own")],
            Kind.KILLED,
            "Rank 0 was killed by SIGSEGV.\nRank 1 failed too: own",
        ),
        ([SILENT, killed(SIGSEGV)], Kind.KILLED, "Rank 1 was killed by SIGSEGV."),
        ([killed(SIGABRT)], Kind.KILLED, "Rank 0 was killed by SIGABRT."),
        ([{"report": None, "exit_code": 0}], Kind.KILLED, "Rank 0 exited with status 0."),
        ([reported(Kind.PEER_LOST), killed(SIGTERM)], Kind.INTERRUPTED, ""),
        (
            [reported(Kind.PEER_LOST), killed(SIGALRM)],
            Kind.STALLED,
            "Stopping took longer than trainer.shutdown_timeout=7 seconds.",
        ),
    ],
)
def test_the_likeliest_cause_is_reported(ranks, kind, message):
    assert blame_ranks(ranks).failure == Failure(kind, message)


def test_a_rank_that_nccl_aborts_for_waiting_is_not_blamed():
    outcome = blame_ranks([killed(SIGABRT), SILENT], seconds_without_step=100)
    assert outcome.failure.kind is Kind.STALLED
    assert outcome.failure.message.startswith(f"Rank 1 {STOPPED_RESPONDING}")
