"""The errors that reach a user as a message, and the exit status of each outcome."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

FAILED = 1
MISTAKE = 2
INTERRUPTED = 75  # EX_TEMPFAIL: running the same command again resumes


class UserError(Exception):
    """A mistake in a config or a data file. The message names the cause and the fix."""


class RunError(Exception):
    """A run that failed for a reason outside its config: a full disk, a dead rank, a diverged loss."""


class Interrupted(Exception):
    """A signal came before training began."""


def refuse(problems: Sequence[str]) -> None:
    """Raise one error for all of a config's problems, if it has any."""
    if problems:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UserError("\n  ".join([f"This config has {count}:", *problems]))


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The fix for a name that is not known: the nearest one, or else all of them."""
    names = sorted(known)
    near = get_close_matches(word, names, n=1)
    return f"Did you mean {prefix}{near[0]}?" if near else f"Use one of: {', '.join(names)}."


def short_list(names: Iterable[object], most: int = 6) -> str:
    """A list short enough for one line."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
