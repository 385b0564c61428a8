"""Build one rank's part of a run from a config. Every command goes through here."""

from dataclasses import dataclass, replace

import torch

from loomtrain import models
from loomtrain.checkpoint.initial import draw
from loomtrain.compilation.blocks import Compiler, cache_for, wrap_halves
from loomtrain.config import Config
from loomtrain.config.derive import micro_batch_size_of, stages_of
from loomtrain.data.batch import MicroBatch, Shape, collate
from loomtrain.data.order import Order
from loomtrain.data.store import Rows
from loomtrain.inputs import Inputs
from loomtrain.layout import Grid, share
from loomtrain.models.layers import Dropout
from loomtrain.models.vocabulary import Output
from loomtrain.optim.optimizers import create_optimizer
from loomtrain.optim.schedules import learning_rate
from loomtrain.parallel.buckets import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sequence import PortableSeam, SequenceSeam
from loomtrain.parallel.shards import Piece, cut
from loomtrain.step import Stepper
from loomtrain.tasks import Task


@dataclass
class Run:
    config: Config
    inputs: Inputs
    mesh: Mesh
    stepper: Stepper
    shape: Shape
    micro_batch_size: int
    order: Order
    parameters: int  # of the whole model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.stepper.optimizer

    @property
    def precision(self) -> str:
        return "fp32" if self.stepper.dtype == torch.float32 else "mixed_precision"

    @property
    def total_steps(self) -> int:
        trainer = self.config.trainer
        epochs = trainer.max_epochs or (None if trainer.max_steps else 1)
        return min(
            limit for limit in (trainer.max_steps, epochs and self.order.epoch_end(epochs - 1)) if limit is not None
        )

    @property
    def validation_batches(self) -> int:
        available = -(-len(self.inputs.validation or ()) // self.config.data.global_batch_size)
        limit = self.config.trainer.limit_val_batches
        return min(available, limit if isinstance(limit, int) else max(int(limit * available), limit > 0))

    def validates_after(self, step: int) -> bool:
        trainer, order = self.config.trainer, self.order
        if not self.validation_batches or step == 0:
            return bool(self.validation_batches) and trainer.validate_first
        interval, epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch
        ended, place = divmod(order.consumed(step), order.size)
        if isinstance(interval, float):  # a share of an epoch, counted from the epoch's start
            into_epoch = place // order.batch_size or order.steps_per_epoch
            due = into_epoch % max(1, int(interval * order.steps_per_epoch)) == 0
        else:
            due = interval is not None and step % interval == 0
        return due or step == self.total_steps or (epochs is not None and place == 0 and ended % epochs == 0)

    def read_first_weights(self, piece: Piece) -> None:
        pretrained = self.inputs.pretrained
        if pretrained and piece.name in pretrained.found:
            pretrained.read(piece)
        else:
            draw(piece, self.config.seed, self.inputs.task.architecture)

    def set_learning_rate(self, step: int) -> float:
        rate = learning_rate(self.config.model.optim, step, self.total_steps, self.inputs.task.architecture.hidden_size)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        return rate

    def training_batch(self, step: int) -> list[MicroBatch]:
        return self.micro_batches(self.inputs.train, self.order.rows(step), (self.config.seed, self.order.epoch(step)))

    def validation_rows(self, index: int) -> range:
        size = self.config.data.global_batch_size
        return range(len(self.inputs.validation or ()))[index * size : (index + 1) * size]

    def validation_batch(self, index: int) -> list[MicroBatch]:
        return self.micro_batches(self.inputs.validation, list(self.validation_rows(index)), ("validation",))

    def micro_batches(self, rows: Rows | None, indices: list[int], key: tuple[int | str, ...]) -> list[MicroBatch]:
        """This rank's share of a global batch. A short batch may leave it none, or on a grid empty ones."""
        assert rows is not None
        mine = [indices[place] for place in share(len(indices), self.mesh.data.index, self.mesh.data.size)]
        examples = [self.inputs.task.sequences(rows[index], (*key, index)) for index in mine]
        count = self.config.data.global_batch_size // self.mesh.data.size if self.shape.grid else len(mine)
        groups = (examples[first : first + self.micro_batch_size] for first in range(0, count, self.micro_batch_size))
        return [
            collate([each for example in group for each in example], self.shape, self.mesh.device.place)
            for group in groups
        ]


def build(config: Config, inputs: Inputs, mesh: Mesh) -> Run:
    """The weights are still to be filled: from a checkpoint, or through `read_first_weights`."""
    task, layout, device = inputs.task, mesh.layout, mesh.device
    architecture, settings = task.architecture, config.model
    mixed = device.computes_bf16() if config.precision.type == "auto" else config.precision.type != "fp32"
    dtype = torch.bfloat16 if mixed else torch.float32

    kind = PortableSeam if device.portable else SequenceSeam
    seam = kind(mesh, config.precision.parallel_layers_reduce_dtype == "fp32") if layout.tp > 1 else None
    model = models.create(architecture, task.classifies, seam, task.lora)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if granularity := settings.activations_checkpoint_granularity:
        parts = None if granularity == "full" else settings.activations_checkpoint_recompute or ("CoreAttention",)
        model.recompute(parts, device.recompute)
    for module in model.modules():
        if isinstance(module, Dropout):
            module.drop = device.drop
        elif isinstance(module, Output):
            module.rows_at_once = max(16, device.logits_at_once * layout.tp // architecture.vocab_size)

    def decays(name: str) -> bool:
        return not name.endswith("bias") and (settings.do_layer_norm_weight_decay or not name.endswith("norm.weight"))

    stages = stages_of(config, architecture, layout)
    shards = cut(model, mesh, stages[mesh.pipeline.index :: layout.pp])
    buckets = Buckets(shards, decays, mesh, dtype, config.distributed_strategy.zero1)

    size = micro_batch_size_of(config, architecture, layout)
    shape = _shape_of(task, size * task.sequences_in_example, layout.tp, device.portable)
    if config.compile.enabled and device.compiles_blocks:
        wrap_halves(model, shape, Compiler(config, cache_for(config, model, shape, mesh, dtype), mesh))

    optimizer, clip = (
        create_optimizer(settings.optim, buckets.trainable, device.portable),
        config.trainer.gradient_clip_val,
    )
    stepper = Stepper(model, task, mesh, stages, buckets, optimizer, dtype, config.seed, clip)
    order = Order(len(inputs.train or [0]), config.data.global_batch_size, config.seed if config.data.shuffle else None)
    return Run(config, inputs, mesh, stepper, shape, size, order, parameters)


def _shape_of(task: Task, sequences: int, tp: int, on_grid: bool) -> Shape:
    shape = Shape(task.seq_length, sequences * task.seq_length, tp, task.full_length, task.narrow)
    if not on_grid:
        return shape
    length, targets = shape.padded(task.seq_length), shape.padded(task.most_targets(sequences))
    # Padding follows the real tokens of its row, so a causal model needs no mask for it.
    sees_padding = not task.architecture.causal and not (task.full_length and length == task.seq_length)
    grid = Grid(sequences, length, targets, task.packs, task.packs or sees_padding)
    narrow = task.classifies or (task.narrow and targets < shape.most)
    return replace(shape, most=sequences * length, fixed=True, narrow=narrow, grid=grid)
