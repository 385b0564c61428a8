"""Build one rank's part of a run from a config. Every command goes through here."""

from dataclasses import dataclass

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
from loomtrain.layout import share
from loomtrain.models.vocabulary import Output
from loomtrain.optim.optimizers import create_optimizer
from loomtrain.optim.schedules import learning_rate
from loomtrain.parallel.buckets import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sequence import SequenceSeam
from loomtrain.parallel.shards import Piece, cut
from loomtrain.step import Stepper


@dataclass
class Run:
    config: Config
    inputs: Inputs
    mesh: Mesh
    stepper: Stepper
    optimizer: torch.optim.Optimizer
    shape: Shape
    micro_batch_size: int
    order: Order
    parameters: int  # of the whole model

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
        """This rank's share of a global batch. A short batch may leave it none."""
        assert rows is not None
        mine = [indices[place] for place in share(len(indices), self.mesh.data.index, self.mesh.data.size)]
        examples = [self.inputs.task.sequences(rows[index], (*key, index)) for index in mine]
        groups = (
            examples[first : first + self.micro_batch_size] for first in range(0, len(mine), self.micro_batch_size)
        )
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

    seam = SequenceSeam(mesh, config.precision.parallel_layers_reduce_dtype == "fp32") if layout.tp > 1 else None
    model = models.create(architecture, task.classifies, seam, task.lora)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if granularity := settings.activations_checkpoint_granularity:
        model.recompute(
            None if granularity == "full" else settings.activations_checkpoint_recompute or ("CoreAttention",)
        )
    for module in model.modules():
        if isinstance(module, Output):
            module.rows_at_once = max(16, device.logits_at_once * layout.tp // architecture.vocab_size)

    def decays(name: str) -> bool:
        return not name.endswith("bias") and (settings.do_layer_norm_weight_decay or not name.endswith("norm.weight"))

    stages = stages_of(config, architecture, layout)
    shards = cut(model, mesh, stages[mesh.pipeline.index :: layout.pp])
    buckets = Buckets(shards, decays, mesh, dtype, config.distributed_strategy.zero1)

    size = micro_batch_size_of(config, architecture, layout)
    shape = Shape(
        task.seq_length, size * task.sequences_in_example * task.seq_length, layout.tp, task.full_length, task.narrow
    )
    if config.compile.enabled:
        wrap_halves(model, shape, Compiler(config, cache_for(config, model, shape, mesh, dtype), mesh))

    stepper = Stepper(model, task, mesh, stages, buckets, dtype, config.seed, config.trainer.gradient_clip_val)
    optimizer = create_optimizer(settings.optim, buckets.trainable)
    order = Order(len(inputs.train or [0]), config.data.global_batch_size, config.seed if config.data.shuffle else None)
    return Run(config, inputs, mesh, stepper, optimizer, shape, size, order, parameters)
