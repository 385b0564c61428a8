"""NVIDIA GPUs. Written from torch's documents; it has not been run on one."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor

from loomtrain import vendors
from loomtrain.config import Config
from loomtrain.devices.attention import Attention, fused_kernel, with_all_heads
from loomtrain.devices.base import Device
from loomtrain.errors import UserError
from loomtrain.layout import Grid
from loomtrain.operations import Attend

# Dense bf16 FLOP/s, by the first entry that the device's name contains.
_PEAK_FLOPS = {"H100 NVL": 835e12, "H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


def present() -> bool:
    """Whether the machine has a GPU, usable or not."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (torch.cuda.device_count() > 0 or any(vendors.ROOT.glob("dev/nvidia[0-9]*")))


@cache
def _varlen_kernel() -> Callable[..., Tensor] | None:
    """torch has had it in this form since 2.11."""
    kernel = find_spec("torch.nn.attention.varlen") and import_module("torch.nn.attention.varlen").varlen_attn
    return kernel if kernel and "window_size" in inspect.signature(kernel).parameters else None


class VariableLength:
    """Flash attention on the sequences as they lie. What that kernel cannot do goes to padded rows."""

    def __init__(
        self, kernel: Callable[..., Tensor], lengths: Sequence[int], causal: bool, place: torch.device
    ) -> None:
        self.kernel, self.longest, self.window = kernel, max(lengths), (-1, 0 if causal else -1)
        self.edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=place)
        self.padded = cache(lambda: Attention(lengths, causal, fused_kernel, place))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        if dropout or query.dtype != torch.bfloat16 or query.shape[2] % 8 or query.shape[2] > 256:
            return self.padded()(query, key, value, dropout)
        inputs = query, *with_all_heads(query, key, value), self.edges, self.edges, self.longest, self.longest
        return self.kernel(*inputs, window_size=self.window).flatten(1)


class Cuda(Device):
    name = "cuda"
    backend = "nccl"
    compile_note = "It takes one GPU of the kind that will train, however many ranks there are."

    def __init__(self, local_rank: int, local_ranks: int, deterministic: bool) -> None:
        super().__init__(local_rank, local_ranks, deterministic)
        self.place = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.place)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    @classmethod
    def require(cls, config: Config) -> None:
        if config.model.optim.name == "fused_adam" and not find_spec("amp_C"):  # apex's kernels
            cause = "is not installed"
            if find_spec("apex"):
                cause = "here has no CUDA kernels; PyPI's package of that name is an unrelated web toolkit"
            raise UserError(
                f"model.optim.name=fused_adam needs NVIDIA's apex, and apex {cause}. Run:\n  APEX_CPP_EXT=1 "
                "APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex\n"
                "Or use adamw, which is fused too."
            )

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

    def attention(self, lengths: Sequence[int], causal: bool, grid: Grid | None = None) -> Attend:
        suits = len(set(lengths)) > 1 and self.computes_bf16() and not torch.are_deterministic_algorithms_enabled()
        if suits and (kernel := _varlen_kernel()):
            return VariableLength(kernel, lengths, causal, self.place)
        return super().attention(lengths, causal, grid)
