"""What the user reads: our messages, once each, as plain text."""

import io
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_LIBRARIES = {
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # or `datasets` calls home, even for local files
    "DATASETS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}

_speaks = True
_transcript: io.TextIOBase = io.StringIO()


def quiet_libraries() -> None:
    """Call before the libraries are imported. LOOMTRAIN_DEBUG=1 shows their warnings."""
    bars = {} if sys.stderr.isatty() else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ.update(_QUIET_LIBRARIES | bars | dict(os.environ))
    if not os.environ.get("LOOMTRAIN_DEBUG"):
        warnings.showwarning = lambda *args, **kwargs: None
        logging.disable(logging.WARNING)


def speak_if(speaks: bool) -> None:
    """Only one rank prints."""
    global _speaks
    _speaks = speaks


def keep_transcript(path: Path) -> None:
    """Append what has been said, and all that will be, to a file."""
    global _transcript
    said = _transcript.getvalue() if isinstance(_transcript, io.StringIO) else ""
    _transcript = path.open("a", encoding="utf-8", buffering=1)
    _transcript.write(said)


def say(text: str, *, on_screen: bool = True) -> None:
    if _speaks:
        if on_screen:
            print(printable(text), flush=True)
        _transcript.write(printable(text) + "\n")


def printable(text: str) -> str:
    """Labels and paths come from users' files: their control characters must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def table(rows: list[list[str]]) -> str:
    """Columns under the first row; the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def has_terminal() -> bool:
    return _speaks and sys.stdout.isatty()


def progress_bar(ticking: bool = True) -> "Progress":
    """A bar with a description and a `note` field, on a terminal only. A ticking one has a thread: do not fork."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(markup=False, emoji=False, highlight=False, soft_wrap=True),
        disable=not has_terminal(),
        refresh_per_second=2,
        auto_refresh=ticking,
        transient=True,
    )
