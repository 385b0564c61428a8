"""Telling whether an error means that memory ran out."""

import re

import torch

# Only torch's allocator for devices has an error class of its own.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory"  # on the CPU
    r"|(CUDA error|Cuda failure|Triton Error).*out of memory"
    r"|Failed to CUDA [cm]alloc"  # NCCL
    r"|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|RESOURCE_EXHAUSTED: .*(allocat|memory)|Ran out of memory in memory space",  # XLA
    re.IGNORECASE,
)
# From here on, torch recommends the expandable segments that a run on CUDA has by default.
_TORCHS_ADVICE = " If reserved but unallocated memory is large"


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return _OUT_OF_MEMORY.search(str(error)) is not None


def line_about_memory(error: Exception) -> str:
    """Return the line of the error that says so. NCCL's comes last, and most others' first."""
    lines = str(error).splitlines() or [""]
    line = next(filter(_OUT_OF_MEMORY.search, lines), lines[0])
    cause, _, _advice = line.partition(_TORCHS_ADVICE)
    return cause
