"""What Inductor needs of a machine, in words that say what to install."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from loomtrain.specs.chips import detect

# Before it, Inductor cannot compile a backward graph ahead, and times kernels to choose among them
# even in a deterministic run.
_FIRST_TORCH = (2, 10)


def torch_is_too_old() -> str | None:
    """Return why this torch's Inductor is not used, or None if it is."""
    release = detect.release_of("torch")
    if release >= _FIRST_TORCH:
        return None
    return f"Compiling needs torch {_dotted(_FIRST_TORCH)} or later, and this is {_dotted(release)}"


def missing_tool(device_name: str) -> str | None:
    """Return what to install, if that explains why compiling has failed.

    It is not asked beforehand, since graphs that come from the cache need no tool.
    """
    if device_name == "cuda":
        if find_spec("triton") is None:
            return "Triton is missing (pip install triton)"
        if not _has_program("CC", "gcc", "clang"):
            return "Triton needs a C compiler, and finds none (apt install gcc python3-dev)"
    elif not _has_program("CXX", "g++"):
        return "it needs a C++ compiler, and finds none (apt install g++ python3-dev)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it needs Python's headers, and finds none (apt install python3-dev)"
    return None


def _has_program(variable: str, *usual_names: str) -> bool:
    names = [os.environ[variable]] if os.environ.get(variable) else usual_names
    return any(shutil.which(name) for name in names)


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
