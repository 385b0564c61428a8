"""AdamW on our own kernel for x86. It does in one pass over memory what torch does in four."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels import native
from loomtrain.optim.sharded import Hyperparameters, ShardedOptimizer, Skip, param_groups
from loomtrain.parallel.bucket import Bucket


class _KernelArguments(ctypes.Structure):
    """The struct that the kernel takes, field for field."""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("gradients", ctypes.c_void_p),
        ("means", ctypes.c_void_p),
        ("squares", ctypes.c_void_p),
        ("rounded", ctypes.c_void_p),  # the bf16 copy of the weights, or null
        ("size", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("scale", ctypes.c_double),
        ("step", ctypes.c_double),
        ("rate", ctypes.c_double),
        ("beta1", ctypes.c_double),
        ("beta2", ctypes.c_double),
        ("eps", ctypes.c_double),
        ("decay", ctypes.c_double),
        ("squared_norm", ctypes.c_double),  # of the new weights; the kernel writes it
    )


class CpuAdamW(ShardedOptimizer):
    """Scales the gradient, updates the master, rounds it to bf16 and takes its norm, at once."""

    scales_in_passing = True
    rounds_in_passing = True

    def __init__(self, buckets: list[Bucket], settings: Hyperparameters) -> None:
        groups = param_groups(buckets, settings.weight_decay)
        holder = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)
        super().__init__(buckets, holder)
        self._bucket_of = {bucket.master: bucket for bucket in buckets}
        self._squared_norms: dict[Tensor, float] = {}  # of the masters that the last step updated

    def updated_squared_norm(self, bucket: Bucket) -> float | None:
        return self._squared_norms.get(bucket.master)

    def _update(self, skip: Skip) -> None:
        self._squared_norms = {}
        if skip.read():
            return
        scale = 1.0 if self._pending_scale is None else float(self._pending_scale)
        for group in self.torch_optimizer.param_groups:
            for master in group["params"]:
                self._update_bucket(self._bucket_of[master], group, scale)

    def _update_bucket(self, bucket: Bucket, group: dict[str, Any], scale: float) -> None:
        master = bucket.master
        gradient = master.grad
        if gradient is None:  # as in torch, a callback may take it away
            return
        state = self.state[master]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(master)
            state["exp_avg_sq"] = torch.zeros_like(master)
        state["step"] += 1

        rounded = bucket.rounded
        beta1, beta2 = group["betas"]
        arguments = _KernelArguments(
            weights=_address(master, master.shape),
            gradients=_address(gradient, master.shape),
            means=_address(state["exp_avg"], master.shape),
            squares=_address(state["exp_avg_sq"], master.shape),
            rounded=None if rounded is None else rounded.data_ptr(),
            size=master.numel(),
            threads=torch.get_num_threads(),
            scale=scale,
            step=float(state["step"]),
            rate=float(group["lr"]),
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            decay=group["weight_decay"],
        )
        native.call("adamw", arguments)
        self._squared_norms[master] = arguments.squared_norm


def _address(tensor: Tensor, shape: torch.Size) -> int:
    """Return where a flat fp32 tensor begins. The kernel itself checks nothing."""
    assert tensor.is_contiguous()
    assert tensor.shape == shape
    assert tensor.dtype == torch.float32
    return tensor.data_ptr()
