"""Trainium 2 and later, through native torch-neuronx. Written from AWS's documents; it has not been run on one."""

import os

import torch
import torch_neuronx

from loomtrain import console
from loomtrain.config import Config
from loomtrain.devices import trainium
from loomtrain.devices.portable import Vendor
from loomtrain.errors import UserError, some
from loomtrain.layout import Layout


class Neuron(Vendor):
    name = backend = compiler = "neuron"

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        torch_neuronx.set_device(local_rank)
        self.place = torch.device(self.name, local_rank)

    count = staticmethod(trainium.count)

    @classmethod
    def require(cls, config: Config) -> None:
        super().require(config)
        if "NEURON_RT_FAKE_INSTANCE_TYPE" in os.environ and os.environ["TORCH_NEURONX_COMPILE_ONLY"] != "1":
            raise UserError("NEURON_RT_FAKE_INSTANCE_TYPE is set, so nothing would be computed. Unset it to train.")

    @classmethod
    def prepare_node(cls, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        super().prepare_node(layout, local_ranks, is_rank)
        if "NEURON_RT_VISIBLE_CORES" not in os.environ:
            os.environ.setdefault("NEURON_RT_NUM_CORES", str(local_ranks))
        if layout.tp in (8, 32):
            console.say(f"Warning: AWS validates TP4, which is one chip. TP{layout.tp} may not suit the chips' links.")

    @staticmethod
    def memory(local_ranks: int) -> int:
        return trainium.memory()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)  # the CPU's generator too, which draws for the operators that fall back to it

    def peak_bytes(self) -> int:
        return torch_neuronx.max_memory_allocated()

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        return trainium.peak_flops() if dtype == torch.bfloat16 else None

    def after_first_step(self) -> None:
        if operators := torch_neuronx.get_fallback_ops():
            console.say(f"These operators ran on the CPU, which is slow: {some(sorted(set(operators)), 12)}.")
