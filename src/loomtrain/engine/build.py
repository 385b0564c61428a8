"""Building one rank's part of a run. Every command goes through `build`."""

import torch

from loomtrain import models
from loomtrain.compilation.compiler import compile_model
from loomtrain.config import Config
from loomtrain.engine.batch_shape import batch_shape
from loomtrain.engine.batches import Batcher
from loomtrain.engine.rank import RankRun
from loomtrain.engine.spec import RunSpec
from loomtrain.engine.step import TrainStep
from loomtrain.engine.validation_schedule import ValidationBatch, validation_batches
from loomtrain.models.base import Model
from loomtrain.optim.optimizers import create_optimizer
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.model_parallel import model_context
from loomtrain.parallel.zero import create_buckets
from loomtrain.resolve.layout import micro_batch_size_of, stages_of
from loomtrain.utils import torch_private


def build(spec: RunSpec, mesh: Mesh) -> RankRun:
    """Create the model, keep this rank's shards of it, and give those memory and an optimizer.

    The weights are still to be loaded, from a checkpoint or through `read_initial_weights`.
    """
    config = spec.config
    device = mesh.device
    dtype = device.dtype_for(config)

    model = _create_model(spec, mesh)
    parameters = sum(parameter.numel() for parameter in model.parameters())  # before it is sharded
    train_step = _create_train_step(spec, mesh, model, dtype)
    batcher = _create_batcher(spec, mesh, train_step.buckets.in_lockstep)

    device.expect_lengths(fixed=spec.full_length and not spec.packs)
    device.expect_attention_dropout(model.architecture.attention_dropout)
    torch_private.recompute_elementwise(device.kernels.recompute_elementwise)
    compiler = None
    if config.compile.enabled and device.compile_backend:
        compiler = compile_model(config, model, batcher.shape, mesh, dtype)

    return RankRun(
        spec=spec,
        mesh=mesh,
        train_step=train_step,
        batcher=batcher,
        sampler=spec.sampler,
        validation_batches=_validation_batches(spec),
        parameters=parameters,
        compiler=compiler,
    )


def _create_model(spec: RunSpec, mesh: Mesh) -> Model:
    """Create the whole model on the meta device, where it takes no memory."""
    reduce_in_fp32 = spec.config.precision.parallel_layers_reduce_dtype == "fp32"
    context = model_context(mesh, reduce_in_fp32, _recomputed_layers(spec.config))
    return models.create(spec.training_architecture, spec.head, spec.lora, context)


def _recomputed_layers(config: Config) -> tuple[str, ...]:
    """Return the names of the layers whose activations the backward pass computes again."""
    granularity = config.model.activations_checkpoint_granularity
    if granularity == "full":
        return ("block",)
    if granularity == "selective":
        return config.model.activations_checkpoint_recompute or ("CoreAttention",)
    return ()


def _create_train_step(spec: RunSpec, mesh: Mesh, model: Model, dtype: torch.dtype) -> TrainStep:
    config = spec.config
    strategy = config.distributed_strategy
    stages = stages_of(config, spec.architecture, mesh.layout)
    own_stages = stages[mesh.pp.rank :: mesh.layout.pp]  # several, if the pipeline is interleaved
    buckets = create_buckets(
        model,
        mesh,
        own_stages,
        dtype,
        zero_stage=strategy.zero_stage if strategy.zero1 else 0,
        decay_norms=config.model.do_layer_norm_weight_decay,
    )
    optimizer = create_optimizer(
        config.model.optim,
        buckets.trainable,
        capturable=mesh.device.capabilities.compiles_every_operation,
        native=mesh.device.kernels.own_adamw,
    )
    return TrainStep(
        model=model,
        objective=spec.objective,
        mesh=mesh,
        stages=stages,
        buckets=buckets,
        optimizer=optimizer,
        dtype=dtype,
        seed=config.seed,
        max_gradient_norm=config.trainer.gradient_clip_val,
    )


def _create_batcher(spec: RunSpec, mesh: Mesh, buckets_in_lockstep: bool) -> Batcher:
    layout = mesh.layout
    micro_batch_size = micro_batch_size_of(spec.config, spec.fitted_length, layout)
    return Batcher(
        objective=spec.objective,
        mesh=mesh,
        shape=batch_shape(spec, layout, micro_batch_size, mesh.device.capabilities.static_shapes),
        global_batch_size=spec.config.data.global_batch_size,
        micro_batch_size=micro_batch_size,
        # Expert-parallel ranks are data-parallel ones, and exchange tokens in every pass.
        in_lockstep=buckets_in_lockstep or layout.ep > 1,
    )


def _validation_batches(spec: RunSpec) -> list[ValidationBatch]:
    config = spec.config
    sets = spec.data.named_validation or {"": spec.data.validation or ()}
    sizes = {name: len(rows) for name, rows in sets.items()}
    return validation_batches(
        sizes, config.data.global_batch_size, config.trainer.limit_val_batches
    )
