"""Find every graph that a run's ranks can meet, and compile each once, on one machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from loomtrain import torch_private
from loomtrain.compilation.blocks import Half, cache_for, wrap_halves
from loomtrain.compilation.cache import GraphCache
from loomtrain.config import Config
from loomtrain.config.derive import has_validation
from loomtrain.devices.base import Device
from loomtrain.errors import RunError
from loomtrain.layout import Layout
from loomtrain.rehearsal import rehearsed, stand_in_batch
from loomtrain.run import Run
from loomtrain.tasks import Task


@dataclass(frozen=True)
class Target:
    """The run to compile for."""

    config: Config
    task: Task
    layout: Layout
    device: type[Device]
    local_ranks: int  # the ranks on a node share its cores, and a CPU graph is made for a number of threads

    def take_device(self) -> Device:
        return self.device(0, self.local_ranks, self.config.trainer.deterministic)


@dataclass(frozen=True)
class Piece:
    """A half of a block in one mode. It makes several graphs: a backward one, and one for each class of lengths."""

    half: Half
    training: bool

    def __str__(self) -> str:
        side = "before" if self.half.name == "project" else "after"
        return f"{side} attention, {'training' if self.training else 'validation'}" + ", any length" * self.half.varies


@dataclass(frozen=True)
class Compiled:
    made: int  # graphs
    cached: int
    seconds: float


class _Done(Exception):
    """The graph is compiled; on fake tensors it must not run."""


def survey(target: Target) -> tuple[dict[Piece, list[int]], GraphCache]:
    """Each piece with the pipeline ranks that run it; the other ranks of a stage run the same."""
    users: dict[Piece, list[int]] = {}
    device = target.take_device()
    for place in range(target.layout.pp):
        with rehearsed(target.config, target.task, target.layout, target.layout.rank(place, 0, 0), device) as run:
            for piece in {piece: None for piece, *_ in _calls(run, [run.shape.most])}:
                users.setdefault(piece, []).append(place)
    return users, _cache(run)


def compile_piece(target: Target, piece: Piece, place: int) -> Compiled:
    """In a process of its own."""
    started, device = time.monotonic(), target.take_device()
    with rehearsed(target.config, target.task, target.layout, target.layout.rank(place, 0, 0), device) as run:
        # The compiler makes another graph where a length passes one of its thresholds.
        lengths = [run.shape.most]
        while piece.half.varies and lengths[-1] > run.shape.padded(0):
            lengths.append(lengths[-1] // 2)
        calls = {
            tuple(map(len, inputs)): (plain, inputs) for met, plain, inputs in _calls(run, lengths) if met == piece
        }
    cache = _cache(run)
    device.use_compile_cache(cache.unpack())

    def instead_of_running(*_: Any) -> None:
        raise _Done

    try:
        run.stepper.model.train(piece.training)
        for _, alike in groupby(calls.values(), lambda call: piece.half.typical(len(call[1][0]))):
            torch.compiler.reset()  # a run may meet any class of lengths first, and tunes its graph for that one
            compiled = device.compile(next(iter(calls.values()))[0], instead_of_running)
            for _, inputs in alike:
                with suppress(_Done), torch.set_grad_enabled(piece.training):
                    compiled(*piece.half.mark(tuple(map(_real, inputs)) if piece.half.varies else inputs))
    except torch_private.compiler_error() as error:
        raise RunError(
            f"{str(error).strip().splitlines()[0]}\nInstall a C++ compiler, or set compile.enabled=false."
        ) from error
    made, cached = torch_private.graph_counts()
    if made:
        cache.publish()
    return Compiled(made, cached, time.monotonic() - started)


def _real(fake: Tensor) -> Tensor:
    """Its memory is never touched. torch 2.14 would not take the length to tune for from a fake tensor."""
    real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return real.requires_grad_(fake.requires_grad)


def _cache(run: Run) -> GraphCache:
    return cache_for(run.config, run.stepper.model, run.shape, run.mesh, run.stepper.dtype)


def _calls(run: Run, lengths: list[int]) -> Iterator[tuple[Piece, Callable[..., Any], tuple[Tensor, ...]]]:
    """What this rank's blocks are called with, for micro-batches of those lengths."""
    model, seen = run.stepper.model, []

    def note(half: Half, plain: Callable[..., Any], *inputs: Tensor) -> Any:
        seen.append((Piece(half, model.training), plain, inputs))
        return plain(*inputs)

    wrap_halves(model, run.shape, note)
    layers = sorted(map(int, model.blocks))
    validates = has_validation(run.config) or run.config.model_alignment_strategy.dpo  # for its reference
    for training in (True, False) if validates else (True,):
        model.train(training)
        for length in lengths:
            batch = stand_in_batch(run, length, targets=length)
            attend = run.mesh.device.attention(batch.lengths, model.architecture.causal)
            for layer in {layers[0], layers[-1]}:  # all blocks are alike, but for the model's last
                with torch.set_grad_enabled(training):
                    model(range(layer, layer + 1), run.stepper.blank(batch).requires_grad_(training), batch, attend)
    yield from seen
