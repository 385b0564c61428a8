"""The word that `train` says before it starts a run that cannot fit."""

from loomtrain import console
from loomtrain.config import Config
from loomtrain.config.derive import micro_batch_size_of
from loomtrain.devices.base import Device
from loomtrain.layout import Layout
from loomtrain.planning.estimate import estimate
from loomtrain.planning.trace import Tracer, stand_in
from loomtrain.tasks import Task


def warn_unless_it_fits(config: Config, task: Task, layout: Layout, device: type[Device], local_ranks: int) -> None:
    model, memory = task.architecture, device.memory(local_ranks)
    weights = model.layers * model.block_size + 2 * model.vocab_size * model.hidden_size
    tokens = micro_batch_size_of(config, model, layout) * task.seq_length
    scores = model.heads * task.seq_length if model.attention_dropout else 0
    activations = tokens * layout.pp * model.layers * (model.hidden_size + model.ffn_size + scores)
    if 32 * (weights + activations + min(tokens * model.vocab_size, device.logits_at_once)) < memory:
        return  # by a bound far above the truth, which spares small runs the seconds that tracing takes
    peak = estimate(config, task, layout, Tracer(config, task, stand_in(device, local_ranks))).peak
    if peak > memory:
        console.say(
            f"Warning: a rank of this run needs about {peak / 1e9:,.1f} GB, and has {memory / 1e9:,.1f} GB. "
            "`loomtrain plan` with the same arguments lists the layouts that fit."
        )
