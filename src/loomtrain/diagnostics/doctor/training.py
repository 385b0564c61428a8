"""Whole training steps of a tiny Llama: against one plain CPU, and across a save and a resume."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from loomtrain.checkpoint.meta import TrainState
from loomtrain.checkpoint.snapshot import tensors_to_save
from loomtrain.compilation import requirements
from loomtrain.config import Config
from loomtrain.config.schema import Model, Optim
from loomtrain.diagnostics.comparison import (
    GRADIENT_NORM,
    LOSS,
    Difference,
    compare_layouts,
    gradient_chunks,
    whole_values,
)
from loomtrain.diagnostics.doctor.bench import Bench, tiny_run
from loomtrain.diagnostics.doctor.check import (
    DTYPE_NAMES,
    IN_FP32,
    ONE_DEVICE,
    TOLERANCES,
    Check,
    Finding,
    compare,
    failure,
    finding_of,
)
from loomtrain.engine.rank import RankRun
from loomtrain.engine.stats import StepStats
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.run.directory import RunDirectory
from loomtrain.run.saving import Lineage, checkpoint_manager, snapshot
from loomtrain.specs.layout import Layout

# Adam would turn the rounding in a gradient near zero into a whole step.
_SGD = Optim(name="sgd", lr=0.3)
_STEPS = 2  # the second shows whether the update has reached every rank
# Each token goes to every expert, since bf16 could otherwise choose other ones than fp32.
_MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": 509,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 4,
}


class _Case(NamedTuple):
    """A way to train on the job's ranks."""

    name: str
    config: Config
    layout: Layout


def checks(bench: Bench) -> Iterator[Check]:
    for dtype in bench.dtypes:
        for case in _cases(bench):
            yield Check(
                f"training on {case.name}, {DTYPE_NAMES[dtype]}",
                partial(_train, bench, case.config, case.layout, dtype),
                _simpler_training(bench, dtype),
                uses_the_rest=True,
            )

    yield Check(
        "save and resume", partial(_resume, bench), "exp_manager.checkpoint_dir=ANOTHER_FOLDER"
    )

    if _compiles(bench):
        for dtype in bench.dtypes:
            yield Check(
                f"compiled training on {bench.tensor_parallel}, {DTYPE_NAMES[dtype]}",
                partial(_train, bench, bench.config, bench.tensor_parallel, dtype, compiled=True),
                "compile.enabled=false",
            )


def _cases(bench: Bench) -> list[_Case]:
    """List the layout that the user has set, and each kind of parallelism that the ranks allow."""
    config = bench.config
    data_parallel = Layout(dp=bench.ranks)
    layouts = [data_parallel, bench.tensor_parallel, bench.pipeline, bench.launched.layout]
    if bench.ranks % 2 == 0:
        layouts.append(Layout(dp=bench.ranks // 2, cp=2))
    cases = [_Case(str(layout), config, layout) for layout in dict.fromkeys(layouts)]
    if bench.ranks == 1:
        return cases

    # Lazy tensors cannot be freed, as ZeRO-3 needs.
    for stage in (2,) if bench.device.capabilities.lazy_tensors else (2, 3):
        strategy = replace(config.distributed_strategy, zero1=True, zero_stage=stage)
        sharded = replace(config, distributed_strategy=strategy)
        cases.append(_Case(f"{data_parallel} with ZeRO-{stage}", sharded, data_parallel))

    expert_parallel = Layout(dp=bench.ranks, ep=2)
    if bench.ranks % 2 == 0 and expert_parallel not in layouts:
        cases.append(_Case(str(expert_parallel), _with_experts(config), expert_parallel))
    return cases


def _with_experts(config: Config) -> Config:
    """Return the config with a tiny Mixtral in place of its model."""
    return replace(config, model=Model(model_config=_MIXTRAL))


def _compiles(bench: Bench) -> bool:
    backend = bench.device.compile_backend
    if backend == "inductor" and requirements.torch_is_too_old():
        return False
    return bench.config.compile.enabled and backend is not None


def _simpler_training(bench: Bench, dtype: torch.dtype) -> str | None:
    if dtype != torch.float32:
        return IN_FP32
    return ONE_DEVICE if bench.ranks > 1 else None


class _TrainedStep(NamedTuple):
    stats: StepStats
    gradients: list[TensorChunk]  # this rank's parts, copied to the host


def _train_step(run: RankRun, step: int) -> _TrainedStep:
    gradients = []

    def copy_gradients() -> None:
        for chunk in gradient_chunks(run):
            gradients.append(replace(chunk, tensor=chunk.tensor.to("cpu", copy=True)))

    batches = run.training_batch(step)
    stats = run.train_step.run(batches, step, run.learning_rate(step), on_gradients=copy_gradients)
    return _TrainedStep(stats, gradients)


def _train(
    bench: Bench, config: Config, layout: Layout, dtype: torch.dtype, compiled: bool = False
) -> Iterator[Finding]:
    config = replace(config, model=replace(config.model, optim=_SGD))
    reference = tiny_run(config, bench.plain_cpu(), torch.float32, layout)
    run = tiny_run(config, bench.mesh(layout), dtype, layout, compiled)
    graphs_before = bench.device.graph_counts()

    for step in range(_STEPS):
        found = _train_step(run, step)
        on_cpu = _train_step(reference, step)
        expected = whole_values(on_cpu.stats, on_cpu.gradients)
        differences = compare_layouts(
            found.stats, found.gradients, expected, TOLERANCES[dtype], step + 1
        )
        for difference in differences:
            yield finding_of(replace(difference, what=_describe(difference)))

    if run.compiler is not None:
        has_new_graphs = bench.device.graph_counts() != graphs_before
        if not (run.compiler.works and has_new_graphs):
            yield failure("the blocks ran uncompiled")


def _describe(difference: Difference) -> str:
    figures = {LOSS: "the loss", GRADIENT_NORM: "the gradient's norm"}
    value = figures.get(difference.what, f"the gradient of {difference.what}")
    return f"{value} at step {difference.step}"


def _resume(bench: Bench) -> Iterator[Finding]:
    mesh = bench.launched
    exp_manager = bench.config.exp_manager
    # Under a launcher, each node has named a scratch folder of its own.
    folder = mesh.object_group.on_first_rank(lambda: exp_manager.checkpoint_dir)
    config = replace(bench.config, exp_manager=replace(exp_manager, checkpoint_dir=folder))
    original = tiny_run(config, mesh, bench.dtype, mesh.layout)
    resumed = tiny_run(config, mesh, bench.dtype, mesh.layout)

    _train_step(original, 0)
    manager = checkpoint_manager(original, RunDirectory(config))
    state = snapshot(original, TrainState(step=1), Lineage())
    manager.save(1, state, exp_manager.async_checkpointing)
    manager.wait()

    checkpoint = manager.with_latest(lambda latest: latest)
    if checkpoint is None:
        yield failure(f"{manager.root} holds no checkpoint after the save")
        return
    resumed.buckets.load_params(checkpoint.read_weights)
    checkpoint.restore_optimizer(resumed.buckets, resumed.optimizer)
    if not _is_restored(_saved_state(original), _saved_state(resumed)):
        yield failure("the weights or the optimizer's state came back changed")

    resumed_loss = torch.tensor(_train_step(resumed, 1).stats.loss)
    original_loss = torch.tensor(_train_step(original, 1).stats.loss)
    yield compare("the next step's loss", resumed_loss, original_loss, TOLERANCES[torch.float32])


def _saved_state(run: RankRun) -> dict[str, Tensor]:
    """Return what this rank would put into a checkpoint, on the host."""
    saved = tensors_to_save(run.buckets, run.optimizer, ())
    state = {f"{chunk.name}{chunk.slices}": chunk.tensor.cpu() for chunk in saved.chunks}
    for name, count in saved.counters.items():
        state[name] = torch.tensor(count)
    return state


def _is_restored(saved: dict[str, Tensor], loaded: dict[str, Tensor]) -> bool:
    if saved.keys() != loaded.keys():
        return False
    return all(torch.equal(saved[name], loaded[name]) for name in saved)
