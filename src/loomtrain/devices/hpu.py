"""Gaudi, in eager mode. Written from Intel's documents; it has not been run on one."""

import habana_frameworks.torch.distributed.hccl  # noqa: F401  (registers the process group)
import torch
from habana_frameworks.torch import hpu

from loomtrain.devices.portable import Vendor
from loomtrain.errors import UserError

# Bytes and dense bf16 FLOP/s.
_CARDS = {"GAUDI2": (96 * 10**9, 432e12), "GAUDI3": (128 * 10**9, 1835e12)}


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
        return _CARDS.get(hpu.get_device_name(), _CARDS["GAUDI2"])[0]

    def seed(self, seed: int) -> None:
        hpu.random.manual_seed(seed)

    def peak_bytes(self) -> int:
        return hpu.max_memory_allocated()

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        card = _CARDS.get(hpu.get_device_name())
        return card[1] if card and dtype == torch.bfloat16 else None
