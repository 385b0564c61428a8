"""Compiling every rank's graphs on one machine, which needs neither those ranks nor the data."""

import math
import os

from loomtrain.commands.ranks.worker import MEMORY_ADVICE
from loomtrain.compilation import requirements
from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.diagnostics import precompile
from loomtrain.diagnostics.precompile import Compiled, CompileUnit, Target
from loomtrain.errors import RunError, UserError, refuse
from loomtrain.launch.environment import detect_launcher
from loomtrain.launch.supervisor import Supervisor
from loomtrain.planner.auto import choose_layout
from loomtrain.resolve.layout import layout_of, planned_ranks
from loomtrain.resolve.validate import problems_of
from loomtrain.run.spec_declared import declare_run_spec
from loomtrain.utils import console

_MOST_WORKERS = 8  # about as many as a run has compile units

Places = set[tuple[int, int]]  # the pipeline and tensor-parallel ranks that run a compile unit


def compile_ahead(config: Config, device: Device) -> None:
    too_old = requirements.torch_is_too_old()
    if too_old:
        raise UserError(f"{too_old}. Upgrade torch, or train without compiling.")
    ranks, local_ranks = _count_ranks(config, device)
    refuse(list(problems_of(config, ranks)))
    if device.name == "cpu" and ranks > local_ranks:
        console.say(
            "Warning: this config spans several nodes, and these graphs are for the CPU. "
            "If the nodes have accelerators, compile on a machine that has one of them."
        )

    # All work with torch is done in children, so that this process can still fork.
    with Supervisor(math.inf, config.trainer.shutdown_timeout, MEMORY_ADVICE) as supervisor:
        target = _choose_target(supervisor, config, device, ranks, local_ranks)
        console.say(
            f"Compiling for {device.name}: {target.layout}, {ranks:,} ranks. {device.compile_note}"
        )
        places, cache = supervisor.call(precompile.survey, target)
        results = _compile_units(supervisor, target, list(places))

    try:
        cache.mark_filled_ahead(config.name)
    except OSError as error:
        raise RunError(f"The compile cache {cache.root} cannot be written: {error}") from error

    console.say(_table(target, places, results))
    made = sum(result.made for result in results.values())
    cached = sum(result.cached for result in results.values())
    console.say(
        f"{made} graphs compiled, {cached} already cached: "
        f"{cache.size() / 1e6:.1f} MB in {cache.root}"
    )


def _count_ranks(config: Config, device: Device) -> tuple[int, int]:
    """Return how many ranks the run will have in all, and on each node."""
    ranks, local_ranks = planned_ranks(config, device.count())
    launched = detect_launcher()
    if launched.is_alone:
        return ranks, local_ranks
    first_rank = launched.first_rank(local_ranks)
    return first_rank.ranks, first_rank.local_ranks


def _choose_target(
    supervisor: Supervisor, config: Config, device: Device, ranks: int, local_ranks: int
) -> Target:
    """Settle the model and the layout as `train` would, and say what had to be assumed."""
    spec = supervisor.call(declare_run_spec, config)
    chosen = supervisor.call(choose_layout, config, spec, device, ranks, local_ranks)
    layout_notices = chosen.notices[len(config.notices) :]
    for notice in (*spec.notices, *layout_notices):
        console.say(str(notice))
    return Target(chosen, spec, layout_of(chosen, ranks), device, local_ranks)


def _compile_units(
    supervisor: Supervisor, target: Target, units: list[CompileUnit]
) -> dict[CompileUnit, Compiled]:
    calls = [(precompile.compile_unit, target, unit) for unit in units]
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    results = {}
    with console.progress_bar(ticking=False) as bar:
        row = bar.add_task("compiling", total=len(units), note="")
        for index, result in supervisor.pool(calls, workers, "Compiling"):
            unit = units[index]
            results[unit] = result
            progress = f"{len(results)}/{len(units)}"
            bar.update(row, advance=1, note=progress, refresh=True)
            console.say(f"{progress} {unit}", on_screen=not console.has_terminal())
    return results


def _table(
    target: Target, places: dict[CompileUnit, Places], results: dict[CompileUnit, Compiled]
) -> str:
    layout = target.layout
    rows = [["graphs", "ranks", "compiled", "cached", "seconds"]]
    for unit, unit_places in places.items():
        pp_ranks = {pp_rank for pp_rank, _ in unit_places}
        tp_ranks = {tp_rank for _, tp_rank in unit_places}
        ranks = _spans(pp_ranks, layout.world_size // layout.pp)
        if len(tp_ranks) < layout.tp:
            ranks += f" (TP rank {_spans(tp_ranks, 1)})"
        result = results[unit]
        rows.append(
            [str(unit), ranks, str(result.made), str(result.cached), f"{result.seconds:.1f}"]
        )
    return console.table(rows)


def _spans(blocks: set[int], block_size: int) -> str:
    """Write the ranks of these blocks as in "0-3, 8-11"."""
    span_starts = [block for block in sorted(blocks) if block - 1 not in blocks]
    span_ends = [block for block in sorted(blocks) if block + 1 not in blocks]
    spans = []
    for start, end in zip(span_starts, span_ends, strict=True):
        first = start * block_size
        last = (end + 1) * block_size - 1
        spans.append(f"{first}-{last}" if last > first else str(first))
    return ", ".join(spans)
