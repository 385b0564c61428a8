"""Taking a run directory for one attempt of one job.

A lock keeps other jobs out. A fencing token keeps out the earlier attempts of this job, whose ranks
may only be frozen. The token is a random word, followed by the names of the job's launchers.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from loomtrain.collectives.group import Group
from loomtrain.errors import UserError
from loomtrain.run.directory import RunDirectory
from loomtrain.utils.files import digest, writing

JOB_VARIABLE = "LOOMTRAIN_JOB"  # names a job on Ray, through all of its restarts


@contextmanager
def sole_writer(directory: RunDirectory, group: Group) -> Iterator[None]:
    """Hold the directory, and give its fence this attempt's token. All ranks call this."""
    token_file = directory.path / ".attempt"
    launchers = {name for name in group.gather_object(_launcher_name()) if name}
    with ExitStack() as held:

        def take_over() -> str:
            return held.enter_context(_attempt(directory, token_file, launchers))

        directory.fence.hold(token_file, group.on_first_rank(take_over))
        yield


@contextmanager
def _attempt(directory: RunDirectory, token_file: Path, launchers: set[str]) -> Iterator[str]:
    """Lock the directory, and yield the new token. Only the first rank calls this."""
    earlier_token: list[str] = []
    with suppress(OSError):
        earlier_token = token_file.read_text().split()
        if launchers.intersection(earlier_token):
            # This job has been restarted. A first rank that was cut off may hold the lock for good.
            directory.lock_file.unlink()

    with directory.lock():
        token = " ".join([uuid4().hex, *launchers])
        with writing(token_file):
            token_file.write_text(token)
        # Once an attempt has failed the token stays, since its ranks may wake at any time.
        an_attempt_failed = bool(earlier_token)
        try:
            yield token
        except UserError:  # all ranks have raised it, and are ending
            raise
        except BaseException:
            an_attempt_failed = True
            raise
        finally:
            directory.fence.exit_if_replaced()
            if not an_attempt_failed:
                token_file.unlink(missing_ok=True)


def _launcher_name() -> str | None:
    """Name what has started this rank, if it may restart the job with another first node."""
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return os.environ.get(JOB_VARIABLE)
    agent = [socket.gethostname(), os.getppid(), os.environ.get("TORCHELASTIC_RUN_ID")]
    return digest(agent)[:12]
