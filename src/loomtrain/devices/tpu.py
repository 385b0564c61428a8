"""A host's TPUs of v5e to v7, through TorchTPU.

Written from Google's documents; it has not been run on one.
"""

import os
from typing import TYPE_CHECKING

from loomtrain.devices.vendor import Vendor, unless_exported
from loomtrain.errors import UserError
from loomtrain.specs.chips import detect
from loomtrain.specs.chips.datasheets import TPUS, Chip
from loomtrain.specs.devices import DEVICES
from loomtrain.specs.layout import Layout

if TYPE_CHECKING:
    from loomtrain.devices.ranks.tpu import TpuRank

_SLICE_VARIABLES = ("TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES")


class Tpu(Vendor):
    spec = DEVICES["tpu"]
    backend = "tpu_dist"

    def check_software(self) -> None:
        self.require_package("torch-tpu", "pip install torch-tpu")

    def environment(self) -> dict[str, str]:
        return unless_exported(
            TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT=self.cache_location("gs"),
            TORCH_TPU_TIER2_COMPILATION_CACHE="loomtrain",
        )

    def count(self) -> int:
        import torch

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        chips = detect.tpus_within_reach()
        if accelerator is None or accelerator.type != self.name or not chips:
            raise UserError(
                "No TPU of v5e to v7 can be used here, and loomtrain knows no later one. "
                "Set trainer.accelerator=xla for a v4, or else cpu."
            )
        return chips

    def memory(self, local_ranks: int) -> int:
        return _chip().memory

    def prepare_node(self, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        if layout.pp > 1 and layout.pp % 2 == 1:
            raise UserError(
                f"distributed_strategy.pipeline_model_parallel_size={layout.pp} cannot be used on "
                "TPUs, where all stages must pair up at once. Use an even number."
            )
        if not is_rank:
            _export_slice(layout.world_size // local_ranks, local_ranks)
        elif layout.world_size > 1:
            _require_exported_slice()

    def setup(self, local_rank: int, local_ranks: int) -> "TpuRank":
        from loomtrain.devices.ranks.tpu import take_chip

        return take_chip(self.spec, local_rank, _chip().bf16_flops)


def _chip() -> Chip:
    generation = detect.tpu_chips()[0]
    return TPUS[generation]


def _export_slice(nodes: int, local_ranks: int) -> None:
    """Have TorchTPU export the slice's topology and addresses, for the ranks to inherit."""
    import torch

    if nodes > 1 or "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        _require_whole_slice(nodes)
        # Some releases read the host's number from this variable only.
        os.environ.setdefault("JOB_COMPLETION_INDEX", os.environ["NODE_RANK"])

    tpu = torch.tpu  # type: ignore[attr-defined]
    try:
        tpu.distributed.set_tpu_launch_env(nnodes=nodes, nproc_per_node=local_ranks)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"TorchTPU cannot start {local_ranks} ranks on a host: {error}") from error


def _require_whole_slice(nodes: int) -> None:
    """Refuse a slice of several hosts that the user has not described.

    TorchTPU works out the topology of one host only, and would silently use that for the slice.
    """
    host_names = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    hosts = len([name for name in host_names if name])
    if hosts != nodes:
        cause = f"TPU_WORKER_HOSTNAMES names {hosts} hosts, and this job has {nodes}"
    elif "TORCH_TPU_TOPOLOGY" not in os.environ:
        cause = "TORCH_TPU_TOPOLOGY is not set"
    else:
        return
    raise UserError(
        f"{cause}. On each host of a slice, export TPU_WORKER_HOSTNAMES (all of them, with "
        "commas), TPU_WORKER_ID (this one's place there, from 0) and TORCH_TPU_TOPOLOGY (of the "
        "whole slice, such as 4,4,1), and start ./train.sh."
    )


def _require_exported_slice() -> None:
    if all(name in os.environ for name in _SLICE_VARIABLES):
        return
    raise UserError(
        f"TPU ranks must agree on {' and '.join(_SLICE_VARIABLES)} before they start. "
        "Export both, or start one ./train.sh on each host, which sets them."
    )
