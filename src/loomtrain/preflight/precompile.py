"""Find every graph that a run's ranks can meet, and compile each once, on one machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from loomtrain.compilation.blocks import BlockHalf, cache_for, compile_half, use_cache, wrap_block_halves
from loomtrain.compilation.cache import GraphCache
from loomtrain.config import Config
from loomtrain.config.derive import has_validation
from loomtrain.config.layout import Layout
from loomtrain.devices.base import Device
from loomtrain.engine.run import Run
from loomtrain.errors import RunError
from loomtrain.preflight.fake_run import fake_batch, fake_run
from loomtrain.tasks.base import Task
from loomtrain.utils import torch_private


@dataclass(frozen=True)
class Target:
    """The run to compile for."""

    config: Config
    task: Task
    layout: Layout
    device: Device
    local_ranks: int  # the ranks on a node share its cores, and a CPU graph is made for a number of threads

    def take_device(self) -> Device:
        self.device.setup(0, self.local_ranks)
        return self.device


@dataclass(frozen=True)
class CompileUnit:
    """A half of a block in one mode. It makes several graphs: a backward one, and one for each class of lengths."""

    half: BlockHalf
    training: bool

    def __str__(self) -> str:
        side = "before" if self.half.name == "pre_attention" else "after"
        return f"{side} attention, {'training' if self.training else 'validation'}" + ", any length" * self.half.varies


@dataclass(frozen=True)
class Compiled:
    made: int  # graphs
    cached: int
    seconds: float


class _Done(Exception):
    """The graph is compiled; on fake tensors it must not run."""


def survey(target: Target) -> tuple[dict[CompileUnit, list[int]], GraphCache]:
    """Each unit with the pipeline ranks that run it; the other ranks of a stage run the same."""
    ranks_of: dict[CompileUnit, list[int]] = {}
    device = target.take_device()
    for pp_rank in range(target.layout.pp):
        with fake_run(target.config, target.task, target.layout, target.layout.rank(pp_rank, 0, 0), device) as run:
            for unit in {unit: None for unit, *_ in _calls(run, [run.shape.max_tokens])}:
                ranks_of.setdefault(unit, []).append(pp_rank)
    return ranks_of, _cache(run)


def compile_unit(target: Target, unit: CompileUnit, pp_rank: int) -> Compiled:
    """In a process of its own."""
    started, device = time.monotonic(), target.take_device()
    with fake_run(target.config, target.task, target.layout, target.layout.rank(pp_rank, 0, 0), device) as run:
        # The compiler makes another graph where a length passes one of its thresholds.
        lengths = [run.shape.max_tokens]
        while unit.half.varies and lengths[-1] > run.shape.padded(0):
            lengths.append(lengths[-1] // 2)
        calls = {tuple(map(len, inputs)): (eager, inputs) for met, eager, inputs in _calls(run, lengths) if met == unit}
    cache, eager = _cache(run), next(iter(calls.values()))[0]
    use_cache(cache)

    def instead_of_running(*_: Any) -> None:
        raise _Done

    try:
        run.model.train(unit.training)
        for _, alike in groupby(calls.values(), lambda call: unit.half.typical(len(call[1][0]))):
            torch.compiler.reset()  # a run may meet any class of lengths first, and tunes its graph for that one
            compiled = compile_half(device, eager, torch_private.inductor_then(instead_of_running))
            for _, inputs in alike:
                with suppress(_Done), torch.set_grad_enabled(unit.training):
                    compiled(*unit.half.mark(tuple(map(_real, inputs)) if unit.half.varies else inputs))
    except torch_private.compiler_error() as error:
        reason = str(error).strip().splitlines()[0]
        raise RunError(f"{reason}\nInstall a C++ compiler, or set compile.enabled=false.") from error
    made, cached = torch_private.graph_counts()
    if made:
        cache.publish()
    return Compiled(made, cached, time.monotonic() - started)


def _real(fake: Tensor) -> Tensor:
    """Its memory is never touched. torch 2.14 would not take the length to tune for from a fake tensor."""
    real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return real.requires_grad_(fake.requires_grad)


def _cache(run: Run) -> GraphCache:
    return cache_for(run.config, run.model, run.shape, run.mesh, run.dtype)


def _calls(run: Run, lengths: list[int]) -> Iterator[tuple[CompileUnit, Callable[..., Any], tuple[Tensor, ...]]]:
    """What this rank's blocks are called with, for micro-batches of those lengths."""
    model, seen = run.model, []

    def note(half: BlockHalf, eager: Callable[..., Any], *inputs: Tensor) -> Any:
        seen.append((CompileUnit(half, model.training), eager, inputs))
        return eager(*inputs)

    wrap_block_halves(model, run.shape, note)
    layers = sorted(map(int, model.blocks))
    validates = has_validation(run.config) or run.config.model_alignment_strategy.dpo  # for its reference
    for training in (True, False) if validates else (True,):
        model.train(training)
        for length in lengths:
            batch = fake_batch(run, length, targets=length)
            for layer in {layers[0], layers[-1]}:  # all blocks are alike, but for the model's last
                with torch.set_grad_enabled(training):
                    x = run.train_step.empty_activations(batch).requires_grad_(training)
                    model(range(layer, layer + 1), x, batch)
    yield from seen
