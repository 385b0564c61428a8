"""Trainium 1 and older TPUs, through torch-xla's lazy tensors. It has been run on one rank of torch-xla's CPU device.

Only a rank may import torch_xla, which takes its place from the variables that it finds then.
"""

import inspect
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from loomtrain import vendors
from loomtrain.config import Config
from loomtrain.config.schema import TRACED_OPTIMIZERS
from loomtrain.devices import trainium
from loomtrain.devices.attention import fused_kernel, with_all_heads
from loomtrain.devices.portable import Vendor
from loomtrain.errors import UserError
from loomtrain.hardware import TPUS, host_memory, host_peak_bytes
from loomtrain.layout import Layout

_RANKS_ON_A_NODE = {"trn1": (1, 2, 8, 32), "trn2": (1, 4, 16, 64)}
_FLASH_LENGTH, _FLASH_HEAD_SIZE = 2048, 128  # the kernel takes multiples of the first, and up to the second


def _on_neuron() -> bool:
    return vendors.on_neuron("xla")


@cache
def _flash_attention() -> Callable[..., Tensor] | None:
    """neuronx-distributed's kernel, for tensors of (rows, heads, length, size). PyPI's placeholder is release 0.1."""
    if not (_on_neuron() and vendors.release_of("neuronx-distributed") > (0, 1)):
        return None
    kernel = import_module("neuronx_distributed.kernels.flash_attn").nki_flash_attn_func
    cores = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 1 if vendors.instance_type().startswith("trn1") else 2))
    layout = {"transpose_nki_inputs": False} if "transpose_nki_inputs" in inspect.signature(kernel).parameters else {}
    return lambda *inputs, rate: kernel(*inputs, lnc=cores, dropout_p=rate, causal=True, **layout)


def _recompute(function: Callable[..., Any], *inputs: Any) -> Any:
    """XLA would optimize torch's own recomputation away. torch-xla's aborts if it is handed an index tensor."""
    floats = {at: each for at, each in enumerate(inputs) if torch.is_tensor(each) and each.is_floating_point()}
    others = [None if at in floats else each for at, each in enumerate(inputs)]
    places = list(floats)

    def with_the_others(*given: Tensor) -> Any:
        return function(*(given[places.index(at)] if at in places else each for at, each in enumerate(others)))

    return import_module("torch_xla.utils.checkpoint").checkpoint(with_the_others, *floats.values())


class Xla(Vendor):
    name = backend = "xla"
    compiles_blocks = False

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        self.xla, self.model = import_module("torch_xla"), import_module("torch_xla.core.xla_model")
        self.recompute = _recompute
        self.place = self.xla.device()
        if vendors.tpu_chips():
            import_module("torch_xla.backends").set_mat_mul_precision("highest")  # or fp32 is multiplied as bf16

    @staticmethod
    def count() -> int:
        if _on_neuron():
            return trainium.count()
        if not vendors.tpu_chips() and os.environ.get("PJRT_DEVICE") != "CPU":
            raise UserError("XLA finds no Trainium or TPU. Set trainer.accelerator=cpu, or export PJRT_DEVICE=CPU.")
        return len(vendors.tpu_chips()) or 1

    @classmethod
    def require(cls, config: Config) -> None:
        if (name := config.model.optim.name) not in TRACED_OPTIMIZERS:
            raise UserError(
                f"model.optim.name={name} would be compiled anew at every step on XLA. "
                f"Use one of: {', '.join(TRACED_OPTIMIZERS)}."
            )

    @classmethod
    def prepare_node(cls, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        if layout.world > 1 and os.environ.get("PJRT_DEVICE") == "CPU":
            raise UserError("XLA's collectives give wrong sums on a CPU. Use one rank, or trainer.accelerator=cpu.")
        super().prepare_node(layout, local_ranks, is_rank)
        allowed = _RANKS_ON_A_NODE.get(vendors.instance_type()[:4], [local_ranks])
        if local_ranks not in allowed:
            raise UserError(
                f"Neuron cannot join {local_ranks} ranks on a node. Set trainer.devices to one of {allowed}."
            )
        os.environ.setdefault("TORCHELASTIC_RUN_ID", "loomtrain")  # only then does torch-xla read the ranks' variables

    @staticmethod
    def trial_command() -> list[str]:
        if not _on_neuron() or os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1":
            return []
        if not (program := shutil.which("neuron_parallel_compile")):
            raise UserError("neuron_parallel_compile is not on PATH. Activate the environment that has torch-neuronx.")
        return [program]

    @staticmethod
    def rendezvous(usual: str) -> str:
        if _on_neuron():
            import_module("torch_neuronx")
        import_module("torch_xla.distributed.xla_backend")
        return "xla://" if vendors.tpu_chips() else usual

    @staticmethod
    def group_options(partition: list[list[int]], ranks: int) -> Any:
        left_out = sorted(set(range(ranks)).difference(*partition))
        return {"xla_pg_options": {"mesh": partition + [[rank] for rank in left_out]}}

    @staticmethod
    def memory(local_ranks: int) -> int:
        if chips := vendors.tpu_chips():
            return TPUS[chips[0]][0]
        return trainium.memory() if _on_neuron() else host_memory()

    def computes_bf16(self) -> bool:
        return os.environ.get("PJRT_DEVICE") != "CPU"

    def cut(self) -> None:
        self.xla.sync()

    def seed(self, seed: int) -> None:
        self.model.set_rng_state(seed % 2**31)  # the flash kernel's seed has 32 bits

    def peak_bytes(self) -> int:
        if vendors.tpu_chips():
            return self.model.get_memory_info(self.place)["peak_bytes_used"]
        return host_peak_bytes()  # only a TPU tells its own

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        if dtype != torch.bfloat16 or not self.computes_bf16():
            return None
        return trainium.peak_flops() if _on_neuron() else TPUS[vendors.tpu_chips()[0]][1]

    def graph_counts(self) -> tuple[int, int]:
        count = import_module("torch_xla.debug.metrics").counter_value
        return count("UncachedCompile") or 0, count("PersistentCacheHit") or 0

    @staticmethod
    def kernel(query: Tensor, key: Tensor, value: Tensor, real: Tensor | None, causal: bool, rate: float) -> Tensor:
        key, value = with_all_heads(query, key, value)
        suits = causal and query.shape[2] % _FLASH_LENGTH == 0 and query.shape[3] <= _FLASH_HEAD_SIZE
        if suits and (flash := _flash_attention()):
            return flash(query, key, value, rate=rate)
        return fused_kernel(query, key, value, real, causal, rate)
