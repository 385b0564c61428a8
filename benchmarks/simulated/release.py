"""The training step of loomtrain 0.1.0, whose modules had other names."""

from collections.abc import Callable

import torch.distributed as dist
from loomtrain.config.derive import layout_of
from loomtrain.engine.inputs import Inputs
from loomtrain.preflight.fake_run import fake_batch, task_of

from loomtrain import devices
from loomtrain.engine.build import build
from loomtrain.parallel.mesh import Mesh
from simulated.cases import Case
from simulated.config import config_of


class _MeshWithoutStore(Mesh):
    def _new_store_group(self):
        return self.alone


def make_step(case: Case) -> Callable[[int], None]:
    config = config_of(case)
    device = devices.select(config)
    device.setup(0, case.ranks)
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=case.ranks)
    task = task_of(config)
    layout = layout_of(config, case.ranks)
    mesh = _MeshWithoutStore(layout, 0, device, task.architecture.kv_heads, 600)
    run = build(config, Inputs(task, None, None, None), mesh)
    run.train_step.expect_no_readers()
    batch = fake_batch(run, case.length * case.sequences)

    def step(micro_batches: int) -> None:
        result = run.train_step.forward_backward([batch] * micro_batches, 0)
        run.train_step.optimizer_step(result)
        float(result.loss)

    return step
