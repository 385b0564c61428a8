"""The host waits for a GPU once in a step, so that it can run ahead of it."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist
from helpers.every_task import CASES, config_of_each_task
from helpers.gpu_training import BF16
from helpers.layouts import layout
from helpers.simulated import ON_GPU, on_gpus
from helpers.zoo import LENGTH
from simulated_gpu.lone_rank import lone_rank

from loomtrain.checkpoint.meta import TrainState
from loomtrain.engine.fake_rank import fake_batch
from loomtrain.engine.scalars import Scalars
from loomtrain.lightning import module

LOGGED = "exp_manager.log_parameter_norm=true", "trainer.log_every_n_steps=1"
RANKS = 8
IN_FIRST_AND_LAST_STAGE = (0, 7)


def do_nothing(*arguments, **keywords):
    return


def training_step_of(run, on_next_batch):
    """Return the LightningModule's step, with no Trainer around it."""
    module.set_validation = do_nothing
    control = Mock()
    control.stop.requested = lambda: False
    lightning_module = module.Module(run, TrainState(), control, None)
    lightning_module._training_batch = lambda _: on_next_batch()
    lightning_module.optimizers = lambda: SimpleNamespace(step=do_nothing)
    lightning_module._log = do_nothing
    lightning_module.trainer = SimpleNamespace(should_stop=False)
    return lambda batches: lightning_module.training_step(batches, 0)


def take_every_step_for_finite():
    """A GPU without values answers with zeros, which would say that each step was skipped."""
    read = Scalars.read
    Scalars.read = lambda scalars, name: read(scalars, name) or name == "is_finite"


def waits_in_a_step(run):
    """Count the waits before the host prepares the next batch, and those after."""
    from simulated_gpu.library import counts

    marks = []
    step = training_step_of(run, on_next_batch=lambda: marks.append(counts().host_waits))
    for _ in range(2):  # the first makes the optimizer's state
        marks[:] = [counts().host_waits]
        step([fake_batch(run, LENGTH + 5), fake_batch(run, LENGTH)])
    at_start, at_next_batch = marks
    return at_next_batch - at_start, counts().host_waits - at_next_batch


def waits_in_a_validation(run):
    from simulated_gpu.library import counts

    before = counts()
    run.train_step.evaluate([fake_batch(run, LENGTH + 5)])
    return (counts() - before).host_waits


def watch_tasks(configs):
    """Return the waits of each task's steps and validations, and the tasks that allow cuDNN."""
    take_every_step_for_finite()
    steps = {}
    validations = {}
    tasks_with_cudnn = []
    for task, config in configs.items():
        torch.backends.cuda.enable_cudnn_sdp(True)
        for rank in IN_FIRST_AND_LAST_STAGE:
            run = lone_rank(config, RANKS, rank)
            steps[task, rank] = waits_in_a_step(run)
            validations[task, rank] = waits_in_a_validation(run)
            dist.destroy_process_group()
        if torch.backends.cuda.cudnn_sdp_enabled():
            tasks_with_cudnn.append(task)
    return steps, validations, tasks_with_cudnn


def test_in_every_task_the_host_waits_only_at_the_end_of_a_step(zoo):
    split = *layout(tp=2, pp=2), "distributed_strategy.zero1=true"
    configs = config_of_each_task(zoo, ON_GPU, BF16, *LOGGED, *split)
    steps, validations, tasks_with_cudnn = on_gpus(RANKS, watch_tasks, configs, values=0)

    for task in CASES:
        for rank in IN_FIRST_AND_LAST_STAGE:
            assert steps[task, rank] == (0, 1), task
            assert validations[task, rank] == 1, task
    # cuDNN would make the host wait at every new shape. Only windows of text have a single one.
    assert tasks_with_cudnn == ["CausalLM", "MegatronLM", "MaskedLM"]
