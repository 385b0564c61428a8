"""The warning that `train` gives before it starts a run that cannot fit."""

from loomtrain.config import Config
from loomtrain.config.derive import micro_batch_size_of
from loomtrain.config.layout import Layout
from loomtrain.devices.base import Device
from loomtrain.kernels import Kernels
from loomtrain.preflight.plan.estimate import estimate
from loomtrain.preflight.plan.trace import Tracer, tracing_device
from loomtrain.tasks.base import Task
from loomtrain.utils import console


def warn_unless_it_fits(config: Config, task: Task, layout: Layout, device: Device, local_ranks: int) -> None:
    model, memory = task.architecture, device.memory(local_ranks)
    weights = model.layers * model.block_parameters + 2 * model.embedding_parameters
    tokens = micro_batch_size_of(config, model, layout) * task.seq_length
    scores = model.heads * task.seq_length if model.attention_dropout else 0
    activations = tokens * layout.pp * model.layers * (model.hidden_size + model.ffn_size + scores)
    if 32 * (weights + activations + min(tokens * model.vocab_size, Kernels.logits_per_chunk)) < memory:
        return  # by a bound far above the truth, which spares small runs the seconds that tracing takes
    tracer = Tracer(config, task, tracing_device(config, device.name == "cpu", local_ranks))
    peak = estimate(config, task, layout, tracer).peak
    if peak > memory:
        console.say(
            f"Warning: a rank of this run needs about {peak / 1e9:,.1f} GB, and has {memory / 1e9:,.1f} GB. "
            "`loomtrain plan` with the same arguments lists the layouts that fit."
        )
