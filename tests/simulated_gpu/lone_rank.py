"""One rank of a job of any size, with no peers, data or weights, for a GPU without values."""

import torch.distributed as dist

from loomtrain import devices
from loomtrain.engine.build import build
from loomtrain.parallel.mesh import Mesh
from loomtrain.resolve.layout import layout_of
from loomtrain.run.spec_declared import declare_run_spec

_NCCL_NAME_BYTES = 128


class _MeshWithoutStore(Mesh):
    def _new_store_group(self):
        return self.alone


class _StoreOfAbsentPeers(dist.Store):
    """Whichever peer NCCL asks for a communicator's name, it gets one."""

    def set(self, key, value):
        return

    def get(self, key):
        return bytes(_NCCL_NAME_BYTES)

    def check(self, keys):
        return False


_store = _StoreOfAbsentPeers()  # which must outlive the process group


def lone_rank(config, ranks, rank=0):
    """Build that rank's run. A process may build several, if they are the same rank of as many."""
    device = devices.select(config).setup(local_rank=0, local_ranks=min(ranks, 8))
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=_store, rank=rank, world_size=ranks)
    spec = declare_run_spec(config)
    layout = layout_of(config, ranks)
    return build(spec, _MeshWithoutStore(layout, rank, device, spec.architecture.kv_heads, 600))
