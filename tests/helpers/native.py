"""For the tests of our C++ kernels."""

import os
import shutil

import pytest

from loomtrain.kernels import native

BUILDS = native.supported() and shutil.which(os.environ.get("CXX", "g++"))
needs_native = pytest.mark.skipif(not BUILDS, reason="needs AVX2 and a compiler")


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instructions(request, monkeypatch):
    """Each instruction set that this CPU can run."""
    rising = list(native.INSTRUCTION_SETS)
    if not BUILDS or rising.index(request.param) > rising.index(native.instruction_set()):
        pytest.skip(f"needs {request.param} and a compiler")
    monkeypatch.setattr(native, "instruction_set", lambda: request.param)
