"""Our C++ kernels for x86, which g++ builds on first use.

They include none of torch's headers, so building takes seconds. Each kernel is a C function that
takes a pointer to one struct, which the calling module mirrors as a `ctypes.Structure`.
"""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

from loomtrain.utils import torch_private
from loomtrain.utils.files import cached

logger = logging.getLogger(__name__)

_SOURCE_FOLDER = Path(__file__).parent
_LIBRARY_FILE = "kernels.so"
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-mfma", "-fopenmp", "-shared", "-fPIC"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# The compiler's flags for each, from the oldest to the newest.
INSTRUCTION_SETS = {
    "avx2": ["-mavx2"],
    "avx512": _AVX512,
    "avx512_bf16": [*_AVX512, "-mavx512bf16"],
}


def supported() -> bool:
    """Whether the kernels can run on this system and CPU."""
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def instruction_set() -> str:
    """Return the newest of INSTRUCTION_SETS that this CPU has."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "avx2"
    if torch_private.cpu_has_avx512_bf16():
        return "avx512_bf16"
    return "avx512"


def build() -> bool:
    """Build the kernels, and return whether they can be used. The user is told of a failure."""
    if not supported():
        return False
    try:
        library(instruction_set())
    except subprocess.CalledProcessError as error:
        _report_failure(error.stderr)
        return False
    except (OSError, ValueError) as error:
        _report_failure(str(error))
        return False
    return True


def _report_failure(output: str) -> None:
    first_line, _, _ = output.strip().partition("\n")
    logger.info(
        f"loomtrain's CPU kernels were not built, so torch's slower ones are used: {first_line}\n"
        "Install g++ 10 or later, or set compile.cpu_attention=false."
    )


@cache
def library(instructions: str) -> ctypes.CDLL:
    """Load the kernels for an instruction set, building them unless they are in the cache.

    Raises OSError, ValueError or CalledProcessError if they cannot be built.
    """
    sources = sorted(_SOURCE_FOLDER.glob("*.cpp"))
    headers = sorted(_SOURCE_FOLDER.glob("*.h"))
    # As for make, CXX may be several words: `g++ -pipe`, or `ccache g++`.
    compiler, *own_flags = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    flags = own_flags + _FLAGS + INSTRUCTION_SETS[instructions]

    def compile_into(folder: Path) -> None:
        command = [compiler, *flags, *map(str, sources), "-o", str(folder / _LIBRARY_FILE)]
        subprocess.run(command, check=True, capture_output=True, text=True)

    texts = [path.read_text() for path in sources + headers]
    folder = cached("kernels", [texts, flags, platform.libc_ver()], compile_into)
    return ctypes.CDLL(str(folder / _LIBRARY_FILE))


def call(function_name: str, arguments: ctypes.Structure) -> None:
    function = getattr(library(instruction_set()), function_name)
    function(ctypes.byref(arguments))
