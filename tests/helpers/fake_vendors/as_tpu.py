"""TorchTPU. Its torch.tpu has none of the device calls, which raise in the real one."""

import os
from types import SimpleNamespace

import torch
from plug_in import AT_IMPORT, noting, register


def load():
    def set_tpu_launch_env(*, nnodes, nproc_per_node):
        assert "LOCAL_RANK" not in os.environ, "only the parent may decide these"
        addresses = ",".join(["127.0.0.1:1"] * nnodes * nproc_per_node)
        os.environ.update(TORCH_TPU_TOPOLOGY="1,2,1", TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses)

    def before_group():
        assert len(AT_IMPORT["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) == int(AT_IMPORT["WORLD_SIZE"])

    register("tpu", "tpu_dist", "tpu", before_group)
    torch.tpu = SimpleNamespace(
        distributed=SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env),
        manual_seed=noting("seed"),
        get_device_properties=lambda: SimpleNamespace(bf16_flops_per_device=197e12),
    )
    torch.accelerator.current_accelerator = lambda check_available=False: (
        torch.device("tpu") if check_available and "LOCAL_RANK" not in os.environ else None
    )
    torch.accelerator.max_memory_allocated = noting("peak", 1234)
