"""Which of several failures caused the others. When one rank fails, all that wait for it do too."""

import signal
from dataclasses import dataclass, replace

from loomtrain.errors import short_list
from loomtrain.launch.deadlines import Deadlines, stopped_too_slowly
from loomtrain.launch.outcome import Failure, FailureKind, Outcome
from loomtrain.utils.signals import SIGNALS

# These only follow from another rank's trouble. The later in the list, the less they say of it.
_CONSEQUENCES = (FailureKind.PEER_FAILED, FailureKind.ABORTED, FailureKind.PEER_LOST)
# Their messages name a rank already, or need none.
_SELF_CONTAINED = (FailureKind.PEER_FAILED, FailureKind.ABORTED, FailureKind.INTERRUPTED)
_MOST_OTHER_ERRORS = 2  # that are shown beside the likeliest cause


@dataclass(frozen=True)
class ChildState:
    """What a supervisor knows of one of its children."""

    title: str  # such as "Rank 3"
    rank: int
    report: Outcome | None  # a killed process never reports
    exit_code: int | None  # None while it runs; minus the signal's number if one has killed it


@dataclass(frozen=True)
class _Suspect:
    title: str
    failure: Failure


def blame(
    children: list[ChildState],
    deadlines: Deadlines,
    seconds_without_step: float,
    memory_advice: str = "",
) -> Outcome:
    """Return the first child's outcome if none has failed, or else the likeliest cause."""
    suspects = []
    deaths = []
    silent_ranks = []
    for child in children:
        if child.report is not None:
            if child.report.failure is not None:
                suspects.append(_Suspect(child.title, child.report.failure))
        elif child.exit_code is None:
            silent_ranks.append(child.rank)
        elif child.exit_code == -signal.SIGABRT and deadlines.ranks > 1:
            failure = _explain_abort(child.title, deadlines, seconds_without_step)
            suspects.append(_Suspect(child.title, failure))
        else:
            deaths.append(_explain_death(child.title, child.exit_code, deadlines, memory_advice))

    suspects.sort(key=_order_of_suspicion)
    if deaths:  # no other rank can have caused one
        return Outcome(failure=_with_other_errors(deaths[0], suspects))
    if suspects:
        failure = _name_culprit(suspects[0], silent_ranks, deadlines)
        return Outcome(failure=_with_other_errors(failure, suspects))
    first_report = children[0].report
    assert first_report is not None
    return first_report


def _with_other_errors(cause: Failure, suspects: list[_Suspect]) -> Failure:
    """Add the ranks' own errors that the message lacks, since the likeliest cause is a guess."""
    if cause.kind is FailureKind.INTERRUPTED:
        return cause
    titles_by_error: dict[str, str] = {}
    for suspect in suspects:
        failure = suspect.failure
        if failure.kind is FailureKind.ERROR and failure.message not in cause.message:
            titles_by_error.setdefault(failure.message, suspect.title)
    others = [f"{title} failed too: {error}" for error, title in titles_by_error.items()]
    return replace(cause, message="\n".join([cause.message, *others[:_MOST_OTHER_ERRORS]]))


def _order_of_suspicion(suspect: _Suspect) -> tuple[int, float]:
    """Put a rank's own error before any consequence, and then the earliest first."""
    failure = suspect.failure
    if failure.kind in _CONSEQUENCES:
        return 1 + _CONSEQUENCES.index(failure.kind), failure.when
    return 0, failure.when


def _name_culprit(culprit: _Suspect, silent_ranks: list[int], deadlines: Deadlines) -> Failure:
    failure = culprit.failure
    if failure.kind is FailureKind.PEER_LOST and silent_ranks:  # for which it has waited
        limit = f"trainer.hang_timeout={deadlines.hang_timeout:g} seconds"
        message = (
            f"Rank {short_list(silent_ranks)} stopped responding ({limit}).\n"
            f"A rank that waited reports: {failure.message}"
        )
        return Failure(FailureKind.STALLED, message)
    if failure.kind.decides_for_job or failure.kind in _SELF_CONTAINED:
        return failure
    return replace(failure, message=f"{culprit.title} failed: {failure.message}")


def _explain_abort(title: str, deadlines: Deadlines, seconds_without_step: float) -> Failure:
    """Tell from the time of a SIGABRT whether the rank had been waiting for another.

    NCCL raises nothing in Python. It aborts a rank whose peer is gone or has not come in time.
    """
    if seconds_without_step < deadlines.hang_timeout / 2:
        return Failure(FailureKind.ABORTED, f"{title} was killed by SIGABRT.")
    message = "It was killed by SIGABRT, as are ranks that wait trainer.hang_timeout for another."
    return Failure(FailureKind.PEER_LOST, message)


def _explain_death(title: str, exit_code: int, deadlines: Deadlines, memory_advice: str) -> Failure:
    if exit_code >= 0:
        return Failure(FailureKind.KILLED, f"{title} exited with status {exit_code}.")

    cause = signal.Signals(-exit_code)
    if cause in SIGNALS:  # it had no handlers yet, so it had not begun anything that is lost
        return Failure(FailureKind.INTERRUPTED)
    if cause == signal.SIGALRM:  # see PreemptionSignal
        return stopped_too_slowly(deadlines.shutdown_timeout)
    message = f"{title} was killed by {cause.name}."
    if cause == signal.SIGKILL and memory_advice:
        message += f" If the machine ran out of memory: {memory_advice}"
    return Failure(FailureKind.KILLED, message)
