"""From the parts' measured costs to each pipeline rank's memory, and to the layouts that fit."""

import math
from dataclasses import dataclass, replace

from loomtrain.config import Config
from loomtrain.config.derive import micro_batch_size_of, stages_of
from loomtrain.config.layout import Layout
from loomtrain.config.validate_layout import PP, TP, workable_layouts
from loomtrain.families.family import Head
from loomtrain.hardware.specs import Hardware
from loomtrain.optim.optimizers import state_per_weight
from loomtrain.parallel.pipeline_schedule import passes
from loomtrain.preflight.plan.trace import Tracer
from loomtrain.tasks.base import Task

HEADROOM = 0.9  # of a device's memory, for a layout that we recommend
_ENOUGH_TOKENS = 8192  # a larger micro-batch is no quicker


@dataclass(frozen=True)
class Memory:
    """Of one pipeline rank, in bytes."""

    layers: int
    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    micro_batch_size: int
    micro_batches: int
    recompute: str | None
    zero1: bool
    ranks: list[Memory]

    @property
    def peak(self) -> int:
        return max(rank.peak for rank in self.ranks)

    @property
    def bubble(self) -> float:
        """The share of a step that a pipeline rank waits."""
        idle = (self.layout.pp - 1) / self.layout.virtual_pp
        return idle / (self.micro_batches + idle)

    @property
    def cost(self) -> float:
        """For ranking only: docs/compile-and-plan.md explains it."""
        return (4 / 3 if self.recompute == "full" else 1) * (1 + 0.05 * math.log2(self.layout.tp)) / (1 - self.bubble)

    @property
    def overrides(self) -> list[str]:
        return [
            f"{TP}={self.layout.tp}",
            f"{PP}={self.layout.pp}",
            f"data.micro_batch_size={self.micro_batch_size}",
            f"model.activations_checkpoint_granularity={self.recompute or 'null'}",
        ]


def estimate(config: Config, task: Task, layout: Layout, tracer: Tracer) -> Estimate:
    model, optim, lora = task.architecture, config.model.optim, config.model_alignment_strategy.peft
    size = micro_batch_size_of(config, model, layout)
    count, zero1 = config.data.global_batch_size // (size * layout.dp), config.distributed_strategy.zero1
    recompute = config.model.activations_checkpoint_granularity
    block, (embed, head) = tracer.block(layout.tp, recompute), tracer.ends(layout.tp, size)
    width = tracer.dtype.itemsize
    tied = model.embedding_parameters // layout.tp if model.tied and task.head is Head.LM else 0
    # A block's passing gradients are as large for any micro-batch; the rest grows with it.
    block_extra = max(block.peak - block.kept, 0) + max(block.peak - block.kept - width * block.trained, 0) * (size - 1)

    stages, ranks = stages_of(config, model, layout), []
    for pp_rank in range(layout.pp):
        first, last = pp_rank == 0, pp_rank == layout.pp - 1
        layers = sum(map(len, stages[pp_rank :: layout.pp]))
        ends = first * embed.parameters + last * head.parameters - (first and last) * tied
        parameters = layers * block.parameters + ends
        trained = layers * block.trained + last * head.trained if lora else parameters
        alive = most = 0
        for each in passes(pp_rank, layout.pp, layout.virtual_pp, min(count, 4 * layout.pp), training=True):
            kept = len(stages[each.stage]) * block.kept * size + (each.stage == 0) * embed.kept
            alive += -kept if each.backward else kept
            most = max(most, alive)
        passing = max(block_extra + (first and last and not lora) * width * tied, last * head.peak, first * embed.peak)
        state = 4 * (state_per_weight(optim) + (width < 4)) * trained // (layout.dp if zero1 else 1)
        ranks.append(Memory(layers, width * parameters, 4 * trained, state, most + passing))
    return Estimate(layout, size, count, recompute, zero1, ranks)


def fitting_layouts(config: Config, task: Task, ranks: int, hardware: Hardware, tracer: Tracer) -> list[Estimate]:
    """The best setting of each layout that fits, best first."""
    found = []
    for layout in workable_layouts(config, task.architecture, ranks):
        if layout.tp > hardware.ranks_per_node:
            continue
        examples = config.data.global_batch_size // layout.dp
        powers = (1 << n for n in reversed(range(max(1, _ENOUGH_TOKENS // task.seq_length).bit_length())))
        sizes = [size for size in powers if examples % size == 0]
        for recompute in (None, "full"):
            model = replace(config.model, activations_checkpoint_granularity=recompute, pipeline_cuts=None)
            variants = (replace(config, model=model, data=replace(config.data, micro_batch_size=n)) for n in sizes)
            estimates = (estimate(variant, task, layout, tracer) for variant in variants)
            if fitting := [each for each in estimates if each.peak <= HEADROOM * hardware.memory]:
                found.append(min(fitting, key=lambda each: each.cost))
                break
    return sorted(found, key=lambda each: each.cost)
