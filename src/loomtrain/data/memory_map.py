"""Files as arrays, mapped into memory without being kept open.

Python's `mmap`, and so numpy's, holds a descriptor for as long as the map lives. A run of some
hundred sources would use up the 1,024 that a process usually has. The system itself needs none.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,  # the address
    ctypes.c_size_t,  # the length
    ctypes.c_int,  # the protection
    ctypes.c_int,  # the flags
    ctypes.c_int,  # the descriptor
    ctypes.c_int64,  # the offset
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path, dtype: DTypeLike) -> np.ndarray:
    """Return a file's values without reading them into memory. They cannot be written to."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:  # such a file cannot be mapped
            return np.empty(0, dtype)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(path))
    return np.asarray(_Map(address, size)).view(dtype)


class _Map:
    """Mapped bytes. Every array that views them refers to this, so they outlive the last one."""

    def __init__(self, address: int, size: int) -> None:
        is_read_only = True
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, is_read_only),
        }
        release = weakref.finalize(self, _libc.munmap, address, size)
        release.atexit = False  # another thread may read on while the process ends
