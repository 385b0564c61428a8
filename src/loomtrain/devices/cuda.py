"""NVIDIA GPUs. Written from torch's documents; it has not been run on one."""

import os
from pathlib import Path

import torch

from loomtrain.devices.base import Device
from loomtrain.errors import UserError

# Dense bf16 FLOP/s, by the first entry that the device's name contains.
_PEAK_FLOPS = {"H100 NVL": 835e12, "H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class Cuda(Device):
    name = "cuda"
    backend = "nccl"
    compile_note = "It takes one GPU of the kind that will train, however many ranks there are."

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        if local_rank >= (visible := self.count()):
            raise UserError(f"trainer.devices={local_ranks} is more than the {visible} GPUs here. Use {visible}.")
        self.place = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.place)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    @staticmethod
    def present() -> bool:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return not hidden and (torch.cuda.device_count() > 0 or any(Path("/dev").glob("nvidia[0-9]*")))

    @staticmethod
    def count() -> int:
        if count := torch.cuda.device_count():  # asks NVML, so ranks can still be forked afterwards
            return count
        cause = (
            "finds no usable GPU; check nvidia-smi" if torch.version.cuda else "is built without CUDA; install one with"
        )
        raise UserError(f"CUDA cannot be used: torch {torch.__version__} {cause}. Or set trainer.accelerator=cpu.")

    @staticmethod
    def memory(local_ranks: int) -> int:
        return torch.cuda.get_device_properties(0).total_memory

    def target(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.place)})"

    def computes_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.place)

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        name = torch.cuda.get_device_name(self.place) if dtype == torch.bfloat16 else ""
        return next((flops for model, flops in _PEAK_FLOPS.items() if model in name), None)
