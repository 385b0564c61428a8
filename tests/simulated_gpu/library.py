"""The simulator's own functions in the library, for a process that has simulated GPUs."""

import ctypes
import os
from contextlib import contextmanager
from typing import NamedTuple

HAS_VALUES = os.environ.get("SIMULATED_GPU_VALUES") != "0"

_library = ctypes.PyDLL("libsimulated_gpu.so")  # its calls are too short to release the GIL for
_library.simulator_counter.restype = ctypes.c_long
_library.simulator_note_access.argtypes = (
    ctypes.c_char_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_void_p,
)


class Counts(NamedTuple):
    """What this process has asked of its GPU. Subtract an earlier one to count a piece of work."""

    launches: int  # kernels, copies and memsets, but not NCCL's
    compiled_launches: int  # those of the launches that Triton or NVRTC has compiled
    collectives: int  # sends and receives that are grouped count as one
    collective_bytes: int  # of each collective's larger buffer
    host_waits: int
    cudnn_plans: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    return Counts(*(_library.simulator_counter(index) for index in range(len(Counts._fields))))


@contextmanager
def inside_operator():
    """Let real kernels be launched, and keep them from writing to the device's memory."""
    _library.simulator_enter_operator()
    try:
        yield
    finally:
        _library.simulator_leave_operator()


def is_inside_operator():
    return bool(_library.simulator_is_inside_operator())


def note_access(work, start, size, writes, stream):
    """Note that work on the stream uses that memory. A race ends the process."""
    _library.simulator_note_access(work.encode(), start, size, writes, stream)
