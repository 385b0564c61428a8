"""A rank on a TPU of v5e to v7. Written from Google's documents; it has not been run on one.

`torch.tpu` serves only for what `torch.accelerator` lacks. The calls that both have raise in it.
"""

import time
from dataclasses import dataclass

import torch

from loomtrain.collectives.backends import PortableCollectives
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.kernels import Kernels
from loomtrain.specs.devices import DeviceSpec

_SECONDS_TO_WRITE_THE_CACHE = 10


@dataclass(frozen=True)
class TpuRank(RankDevice):
    compile_backend = "tpu"

    bf16_flops: float  # from the datasheet, since TorchTPU 0.2 does not tell

    def seed(self, seed: int) -> None:
        torch.tpu.manual_seed(seed)  # type: ignore[attr-defined]

    def after_warmup(self) -> None:
        torch.accelerator.synchronize()
        # The cache is written in the background, and there is nothing to wait on.
        time.sleep(_SECONDS_TO_WRITE_THE_CACHE)

    def peak_bytes(self) -> int:
        return torch.accelerator.max_memory_allocated()

    def peak_bf16_flops(self) -> float:
        return self.bf16_flops


def take_chip(spec: DeviceSpec, local_rank: int, bf16_flops: float) -> TpuRank:
    torch.set_float32_matmul_precision("highest")  # or fp32 would be multiplied as bf16
    return TpuRank(
        name=spec.name,
        capabilities=spec.capabilities,
        local_rank=local_rank,
        # No index: a process sees only the chip of its LOCAL_RANK.
        torch_device=torch.device("tpu"),
        supports_bf16=True,
        kernels=Kernels(),
        collectives=PortableCollectives,
        bf16_flops=bf16_flops,
    )
