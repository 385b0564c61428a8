"""A CUDA tensor's memory, as the host sees it."""

import ctypes

import torch

from simulated_gpu import library

_UNSET_BYTE = 0xFF  # NaN in every floating type


class NotSimulatedError(Exception):
    """The simulator cannot compute something. It is no RuntimeError, which callers may expect."""


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def leaves_of(value):
    """Flatten lists and tuples. torch's pytrees would take longer than a small operator does."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in leaves_of(item)]


def gpu_tensors_in(value):
    return [leaf for leaf in leaves_of(value) if is_on_gpu(leaf)]


def span_in_bytes(tensor):
    """Return the bytes from the tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in steps)
    return (last_offset + 1) * tensor.element_size()


def flat_on_host(tensor):
    """Return a flat CPU tensor over the same memory, from the first element to the last."""
    span = span_in_bytes(tensor)
    if span == 0:
        return torch.empty(0, dtype=tensor.dtype)
    end = tensor.storage_offset() * tensor.element_size() + span
    if end > tensor.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access: a tensor's storage was freed")
    memory = (ctypes.c_byte * span).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


def on_host(tensor):
    """Return a CPU tensor of the same shape, over the same memory."""
    if not tensor.is_cuda:
        return tensor
    return flat_on_host(tensor).as_strided(tensor.shape, tensor.stride())


def as_unwritten(tensor):
    """Fill a new tensor with NaN, since the allocator's reused blocks hold plausible values."""
    storage = tensor.untyped_storage()
    ctypes.memset(storage.data_ptr(), _UNSET_BYTE, storage.nbytes())
    return tensor


def note_accesses(work, read, written):
    """Tell the check of stream order that work on the current stream uses those tensors."""
    for writes, tensors in ((False, read), (True, written)):
        for tensor in tensors:
            stream = torch._C._cuda_getCurrentRawStream(tensor.device.index)
            library.note_access(work, tensor.data_ptr(), span_in_bytes(tensor), writes, stream)
