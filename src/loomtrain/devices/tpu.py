"""TPU v5e and later, through TorchTPU. Written from Google's documents; it has not been run on one."""

import os
import time
from typing import Any

import torch

from loomtrain import vendors
from loomtrain.devices.portable import Vendor
from loomtrain.errors import UserError
from loomtrain.hardware import TPUS
from loomtrain.layout import Layout

_SLICE = ("TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES")
_SECONDS_TO_WRITE_THE_CACHE = 10


def _tpu() -> Any:
    """Only for what torch.accelerator lacks: the calls that it has raise here."""
    return torch.tpu  # type: ignore[attr-defined]


class Tpu(Vendor):
    name = compiler = "tpu"
    backend = "tpu_dist"

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        self.place = torch.device(self.name)  # a process sees the device of its LOCAL_RANK alone
        torch.set_float32_matmul_precision("highest")  # or fp32 would be multiplied as bf16

    @staticmethod
    def count() -> int:
        found = torch.accelerator.current_accelerator(check_available=True)
        if not (found and found.type == Tpu.name and vendors.tpu_chips()):
            raise UserError("TorchTPU finds no TPU of v5e or later. Set trainer.accelerator=xla for a v4, or else cpu.")
        return len(vendors.tpu_chips())

    @classmethod
    def prepare_node(cls, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        super().prepare_node(layout, local_ranks, is_rank)
        if not is_rank:
            try:
                _tpu().distributed.set_tpu_launch_env(nnodes=layout.world // local_ranks, nproc_per_node=local_ranks)
            except (ValueError, RuntimeError) as error:
                raise UserError(f"TorchTPU cannot start {local_ranks} ranks on a host: {error}") from error
        elif layout.world > 1 and not all(name in os.environ for name in _SLICE):
            raise UserError(
                f"TPU ranks must agree on {' and '.join(_SLICE)} before they start. Export both, or start one "
                "./train.sh on each host, which works them out."
            )

    @staticmethod
    def memory(local_ranks: int) -> int:
        return TPUS[vendors.tpu_chips()[0]][0]

    def seed(self, seed: int) -> None:
        _tpu().manual_seed(seed)

    def peak_bytes(self) -> int:
        return torch.accelerator.max_memory_allocated()

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        return _tpu().get_device_properties().bf16_flops_per_device if dtype == torch.bfloat16 else None

    def after_trial(self) -> None:
        torch.accelerator.synchronize()
        time.sleep(_SECONDS_TO_WRITE_THE_CACHE)  # which happens in the background, with nothing to wait on
