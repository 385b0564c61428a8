"""Each library on a device has its own words for running out of memory."""

import pytest
import torch
import torch.distributed as dist

from loomtrain.utils.out_of_memory import is_out_of_memory


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        dist.DistBackendError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"),
        dist.DistBackendError("NCCL error\nLast error:\nFailed to CUDA calloc 10485760 bytes"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        ValueError("XLA:TPU compile permanent error. Ran out of memory in memory space hbm."),
        RuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer"),
    ],
    ids=str,
)
def test_a_librarys_words_are_recognized(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize(
    "error", [RuntimeError("my server is out of memory"), KeyError("CUDA error: other")], ids=str
)
def test_other_errors_are_not_taken_for_it(error):
    assert not is_out_of_memory(error)
