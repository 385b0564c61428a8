"""What NVIDIA's driver says of itself. Asking does not start it."""

import ctypes
import os

_LIBRARY = "libcuda.so.1"
_SUCCESS = 0


def has_started() -> bool:
    """Whether code in this process has used CUDA, as a user's own may have.

    The driver has then read CUDA_VISIBLE_DEVICES for good, and a forked child cannot use it.
    """
    try:
        driver = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuDeviceGetCount(ctypes.byref(count)) == _SUCCESS


def newest_cuda() -> tuple[int, int] | None:
    """Return the latest version of CUDA that the driver supports, if there is a driver."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()  # 12080 is 12.8
    if driver.cuDriverGetVersion(ctypes.byref(version)) != _SUCCESS:
        return None
    return version.value // 1000, version.value % 1000 // 10
