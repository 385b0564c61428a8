"""Finding every graph that a run's ranks can meet, and compiling each once, on one machine.

`survey` lists the compile units. `compile_unit` compiles one, in a process of its own. Both run the
real model on fake tensors, so they need neither the ranks nor the memory nor the data.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loomtrain.compilation import requirements
from loomtrain.compilation.cache import GraphCache
from loomtrain.compilation.cache_key import cache_for
from loomtrain.compilation.compiler import use_cache
from loomtrain.compilation.regions import (
    LOSS,
    Region,
    RegionFunction,
    compile_region,
    compiles_loss,
    wrap_regions,
)
from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.engine.fake_rank import fake_batch, fake_run, fake_shards, layer_kinds
from loomtrain.engine.rank import RankRun
from loomtrain.engine.spec import RunSpec
from loomtrain.errors import RunError
from loomtrain.models.lm_head import Logits
from loomtrain.parallel.sharding import Shard, shape_of_slices
from loomtrain.resolve.sources import has_validation
from loomtrain.specs.layout import Layout
from loomtrain.utils import torch_private
from loomtrain.utils.files import digest

_REGION_TITLES = {
    "pre_attention": "before attention",
    "post_attention": "after attention",
    "on_chosen_tokens": "the experts",
}


@dataclass(frozen=True)
class Target:
    """The run to compile for."""

    config: Config
    spec: RunSpec
    layout: Layout
    device: Device
    # The ranks of a node share its cores, and a CPU's graph is made for a number of threads.
    local_ranks: int

    def take_device(self) -> RankDevice:
        return self.device.setup(0, self.local_ranks)

    def fake_rank(self, rank: int, device: RankDevice) -> AbstractContextManager[RankRun]:
        return fake_run(self.config, self.spec, self.layout, rank, device)


@dataclass(frozen=True)
class CompileUnit:
    """A region in one mode. It may make several graphs: a backward one, or one for short inputs."""

    region: Region
    training: bool
    # A digest. Regions that run the same operations on the same shapes share their graphs.
    operations: str
    layer: int = field(compare=False)  # one of those that run it
    rank: int = field(compare=False)  # one that has that layer

    def __str__(self) -> str:
        if self.region == LOSS:
            return "the loss"
        parts = [_REGION_TITLES[self.region.name], "training" if self.training else "validation"]
        if self.region.varies:
            parts.append("any length")
        if self.layer:
            parts.append(f"as in layer {self.layer}")
        return ", ".join(parts)


class Survey(NamedTuple):
    # For each unit, the pipeline and tensor-parallel ranks that run it. So do their replicas.
    places: dict[CompileUnit, set[tuple[int, int]]]
    cache: GraphCache


@dataclass(frozen=True)
class Compiled:
    made: int  # graphs
    cached: int
    seconds: float


class _Call(NamedTuple):
    """One call of a region, on fake tensors."""

    unit: CompileUnit
    eager: RegionFunction
    inputs: tuple[Tensor, ...]


def survey(target: Target) -> Survey:
    """Find the compile units, by running one layer of each kind on one rank of each kind."""
    spec = target.spec
    layout = target.layout
    device = target.take_device()
    shards_by_rank = [fake_shards(spec, layout.tp, rank, device) for rank in range(layout.tp)]
    kind_of_layer = layer_kinds(spec.architecture, shards_by_rank[-1], last_differs=True)
    alike_tp_ranks = _alike_tp_ranks(spec, device, shards_by_rank)

    places: dict[CompileUnit, set[tuple[int, int]]] = {}
    for pp_rank, tp_ranks in product(range(layout.pp), alike_tp_ranks):
        with target.fake_rank(layout.rank(pp_rank, 0, tp_ranks[0]), device) as run:
            layers = _first_layer_of_each_kind(run, kind_of_layer)
            calls = _region_calls(run, layers, [run.shape.max_tokens])
        for call in calls:
            unit_places = places.setdefault(call.unit, set())
            unit_places.update((pp_rank, tp_rank) for tp_rank in tp_ranks)
    return Survey(places, _cache_of(run))


def _alike_tp_ranks(
    spec: RunSpec, device: RankDevice, shards_by_rank: list[list[Shard]]
) -> list[list[int]]:
    """Group the tensor-parallel ranks whose compiled parts have shards of the same shapes."""
    compiled_parts: tuple[str, ...] = ("blocks.",)
    if compiles_loss(spec.architecture, spec.head, device.capabilities.static_shapes):
        compiled_parts += ("embed.", "head.")
    ranks_by_shapes: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for rank, shards in enumerate(shards_by_rank):
        compiled = [shard for shard in shards if shard.name.startswith(compiled_parts)]
        shapes = tuple(shape_of_slices(shard.slices) for shard in compiled)
        ranks_by_shapes.setdefault(shapes, []).append(rank)
    return list(ranks_by_shapes.values())


def _first_layer_of_each_kind(run: RankRun, kind_of_layer: list[int]) -> list[int]:
    first_layers: dict[int, int] = {}
    for layer in sorted(map(int, run.model.blocks)):
        first_layers.setdefault(kind_of_layer[layer], layer)
    return list(first_layers.values())


def compile_unit(target: Target, unit: CompileUnit) -> Compiled:
    """Compile the unit's graphs into the cache. Call it in a process that has compiled nothing."""
    started = time.monotonic()
    device = target.take_device()
    with target.fake_rank(unit.rank, device) as run:
        calls = _calls_of_unit(run, unit)
    cache = _cache_of(run)
    use_cache(cache)
    run.model.train(unit.training)
    try:
        _compile_without_running(device, unit, calls)
    except torch_private.compiler_error() as error:
        reason = requirements.missing_tool(device.name) or str(error).strip().splitlines()[0]
        raise RunError(
            f"Compiling failed: {reason}\nTo train uncompiled, set compile.enabled=false."
        ) from error

    counts = torch_private.graph_counts()
    if counts.compiled:
        cache.publish()
    return Compiled(counts.compiled, counts.cached, time.monotonic() - started)


def _calls_of_unit(run: RankRun, unit: CompileUnit) -> list[_Call]:
    """Return one call of the unit for each distinct set of input lengths."""
    lengths = [run.shape.max_tokens]
    if unit.region.varies:
        # One graph should also serve the shortest input. If not, that shows now, not in training.
        lengths.append(run.shape.padded(0))
    calls = {}
    for call in _region_calls(run, [unit.layer], lengths):
        if call.unit.region == unit.region and call.unit.training == unit.training:
            input_lengths = tuple(len(tensor) for tensor in call.inputs)
            calls[input_lengths] = call
    return list(calls.values())


class _GraphIsCompiled(Exception):
    """Raised in place of running a graph, which would compute on fake tensors."""


def _compile_without_running(device: RankDevice, unit: CompileUnit, calls: list[_Call]) -> None:
    def instead_of_running(*_: Any) -> None:
        raise _GraphIsCompiled

    torch.compiler.reset()
    backend = torch_private.inductor_then(instead_of_running)
    compiled = compile_region(device, calls[0].eager, backend)
    for call in calls:
        inputs = call.inputs
        if unit.region.varies:
            inputs = tuple(_real_like(tensor) for tensor in inputs)
        unit.region.mark_lengths(inputs)
        with suppress(_GraphIsCompiled), torch.set_grad_enabled(unit.training):
            compiled(*inputs)


def _real_like(fake: Tensor) -> Tensor:
    """Return a real tensor, since torch 2.14 takes no length to tune for from a fake one.

    Its memory is never touched.
    """
    real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return real.requires_grad_(fake.requires_grad)


def _cache_of(run: RankRun) -> GraphCache:
    return cache_for(run.config, run.model, run.shape, run.mesh, run.dtype)


def _region_calls(run: RankRun, layers: list[int], lengths: list[int]) -> list[_Call]:
    """Run those layers on micro-batches of those lengths, and return their regions' calls."""
    recorder = _CallRecorder(run.mesh.rank)
    wrap_regions(run.model, run.shape, recorder)
    modes = [True]
    if has_validation(run.config) or run.spec.objective.evaluates_in_setup:
        modes.append(False)
    for training, length, layer in product(modes, lengths, layers):
        recorder.layer = layer
        _run_layer(run, layer, length, training)
    return recorder.calls


def _run_layer(run: RankRun, layer: int, length: int, training: bool) -> None:
    run.model.train(training)
    batch = fake_batch(run, length, targets=length)
    with torch.set_grad_enabled(training):
        hidden = run.train_step.empty_activations(batch).requires_grad_(training)
        output = run.model(range(layer, layer + 1), hidden, batch)
    if isinstance(output, Logits):
        # The last layer leads to the loss, whose region always runs without gradients.
        head = output.output
        with torch.no_grad():
            head.softmax(head.logits(output.hidden[:2]), batch.labels[:2])


class _CallRecorder:
    """Runs in place of a model's regions, and notes what each is called with and computes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.layer = 0  # the one that is running
        self.calls: list[_Call] = []

    def __call__(self, region: Region, eager: RegionFunction, *inputs: Tensor) -> Any:
        with _OperationLog() as log:
            result = eager(*inputs)
        operations = digest(log.operations)
        unit = CompileUnit(region, torch.is_grad_enabled(), operations, self.layer, self.rank)
        self.calls.append(_Call(unit, eager, inputs))
        return result


class _OperationLog(TorchFunctionMode):
    """Lists the operations that run inside it, with their shapes but not their values."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")  # not every callable has one
        self.operations.append([name, _describe([*args, *kwargs.values()])])
        return func(*args, **kwargs)


def _describe(argument: object) -> Any:
    """Return, as plain values, what of an operation's argument a graph depends on."""
    if isinstance(argument, Tensor):
        return [*argument.shape, *argument.stride(), argument.requires_grad]
    if isinstance(argument, list | tuple):
        return [_describe(item) for item in argument]
    if isinstance(argument, int | float | str):
        return argument
    return None
