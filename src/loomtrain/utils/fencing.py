"""A rank on a node that was cut off or frozen may wake after the job has gone on without it. It must write nothing.

Each attempt at a run leaves a token in the run directory, and its ranks compare that with their own before a write.
"""

import os
from contextlib import suppress
from pathlib import Path

from loomtrain.errors import FAILED

_held: tuple[Path, str] | None = None


def hold(path: Path, token: str) -> None:
    global _held
    _held = path, token


def release() -> None:
    global _held
    _held = None


def exit_if_replaced() -> None:
    """It does not raise, since handlers of the error would clean up files that are now another attempt's."""
    if not _held:
        return
    path, token = _held
    with suppress(OSError):  # which the write will report
        if path.read_text() == token:
            return
        with suppress(OSError):
            os.write(2, b"The run has been restarted without this rank, which ends here.\n")
        os._exit(FAILED)
