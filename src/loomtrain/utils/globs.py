"""Expanding the patterns that a config gives as paths."""

import glob
import os
from pathlib import Path


def expand(pattern: str) -> list[Path]:
    """Return what a pattern matches, in order.

    Leading folders that exist as they are spelled are no pattern. A config's paths are absolute, so
    they begin with the working directory, which may be called `run[1]`.
    """
    path = Path(pattern)
    # Unlike Path's method, this function does not raise on a folder that may not be entered.
    folder = next(filter(os.path.isdir, path.parents), Path())
    escaped = Path(glob.escape(str(folder)), path.relative_to(folder))
    return [Path(name) for name in sorted(glob.glob(str(escaped), recursive=True))]  # noqa: PTH207
