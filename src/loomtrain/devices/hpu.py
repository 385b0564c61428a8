"""Gaudi, in eager mode. Written from Intel's documents; it has not been run on one."""

import habana_frameworks.torch.distributed.hccl  # noqa: F401  (registers the process group)
import torch
from habana_frameworks.torch import hpu

from loomtrain.devices.portable import Vendor
from loomtrain.errors import UserError
from loomtrain.hardware import GAUDIS


class Hpu(Vendor):
    name = "hpu"
    backend = "hccl"
    compiler = "hpu_backend"
    whole_graphs = False  # a collective breaks the graph

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        self.place = torch.device(self.name)  # the import has bound the process to the card of its LOCAL_RANK
        torch.use_deterministic_algorithms(deterministic)

    @staticmethod
    def count() -> int:
        if not hpu.is_available():
            raise UserError("No Gaudi card can be used; check hl-smi. Or set trainer.accelerator=cpu.")
        return hpu.device_count()

    @staticmethod
    def memory(local_ranks: int) -> int:
        return GAUDIS.get(hpu.get_device_name().lower(), GAUDIS["gaudi2"])[0]

    def seed(self, seed: int) -> None:
        hpu.random.manual_seed(seed)

    def peak_bytes(self) -> int:
        return hpu.max_memory_allocated()

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        card = GAUDIS.get(hpu.get_device_name().lower())
        return card[1] if card and dtype == torch.bfloat16 else None
