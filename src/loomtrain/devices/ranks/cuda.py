"""A rank on an NVIDIA GPU. Written from torch's documents; it has not been run on one."""

import os

import torch

from loomtrain.collectives.backends import Collectives
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.kernels import flash_attention_3
from loomtrain.kernels.cuda import cuda_kernels
from loomtrain.kernels.grouped_mm import has_grouped_kernel
from loomtrain.specs.chips.datasheets import GPU_FLOPS
from loomtrain.specs.devices import DeviceSpec


class CudaRank(RankDevice):
    def expect_lengths(self, fixed: bool) -> None:
        # cuDNN, which torch prefers on an H100, plans most of a second for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(fixed)

    def expect_attention_dropout(self, rate: float) -> None:
        if not flash_attention_3.is_available(self.torch_device):
            return
        if rate > 0 or torch.are_deterministic_algorithms_enabled():
            flash_attention_3.deactivate()
        else:
            flash_attention_3.activate()

    def compile_target(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.torch_device)})"

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def peak_reserved_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.torch_device)

    def peak_bf16_flops(self) -> float | None:
        gpu_name = torch.cuda.get_device_name(self.torch_device)
        for model, flops in GPU_FLOPS.items():
            if model in gpu_name:
                return flops
        return None


def take_gpu(spec: DeviceSpec, local_rank: int, gpu_index: int, deterministic: bool) -> CudaRank:
    torch_device = torch.device("cuda", gpu_index)
    torch.cuda.set_device(torch_device)
    supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # until `expect_lengths` allows it
    kernels = cuda_kernels(
        varlen=supports_bf16 and not deterministic, grouped=has_grouped_kernel(torch_device)
    )
    return CudaRank(
        name=spec.name,
        capabilities=spec.capabilities,
        local_rank=local_rank,
        torch_device=torch_device,
        supports_bf16=supports_bf16,
        kernels=kernels,
        collectives=Collectives,
    )
