import os
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from loomtrain import console, devices
from loomtrain.commands.arguments import add_config, config_from
from loomtrain.config import Config
from loomtrain.config.check import data_problems, problems_of
from loomtrain.config.derive import layout_of, planned_ranks
from loomtrain.errors import RunError, UserError, refuse
from loomtrain.launch import launch, problems_here
from loomtrain.launch.place import Place, is_first, origin

if TYPE_CHECKING:
    from loomtrain.ahead import Compiled, Piece, Target
    from loomtrain.devices.base import Device

HELP = "Compile every graph of every rank, and train nothing. COMPILE=1 ./train.sh runs this."

_MOST_WORKERS = 8  # about as many as a run has pieces

add_arguments = add_config


def main(arguments: Namespace) -> int:
    config = config_from(arguments, _problems)
    if isinstance(here := origin(), Place):
        os.environ.update(here.variables())
    device = devices.select(config, compile_only=True)
    if device.portable:
        return _by_trial(config, device, arguments.words)
    if not is_first():
        return 0  # one process does it for all
    from loomtrain import ahead
    from loomtrain.launch.local import Supervisor
    from loomtrain.rehearsal import task_of

    ranks, local_ranks = planned_ranks(config, device.count())
    if isinstance(here, Place):
        ranks, local_ranks = here.ranks, here.local_ranks
    elif here.count > 1:
        ranks = here.count * local_ranks
    refuse(list(problems_of(config, ranks)))
    layout = layout_of(config, ranks)
    console.say(f"Compiling for {device.name}: {layout}, {ranks:,} ranks. {device.compile_note}")
    if device.name == "cpu" and ranks > local_ranks:
        console.say(
            "Warning: this config spans several nodes, and these graphs are for the CPU. "
            "If the nodes have accelerators, compile on a machine that has one of them."
        )

    with (
        Supervisor(float("inf"), config.trainer.shutdown_timeout) as supervisor,
        console.progress_bar(ticking=False) as bar,
    ):
        target = ahead.Target(config, supervisor.alone(task_of, config), layout, device, local_ranks)
        users, cache = supervisor.alone(ahead.survey, target)
        task, pieces, results = bar.add_task("compiling", total=len(users), note=""), list(users), {}
        calls = [(ahead.compile_piece, target, piece, places[0]) for piece, places in users.items()]
        for index, result in supervisor.pool(calls, min(os.cpu_count() or 1, _MOST_WORKERS), "Compiling"):
            results[pieces[index]] = result
            bar.update(task, advance=1, note=f"{len(results)}/{len(users)}", refresh=True)
            console.say(f"{len(results)}/{len(users)} {pieces[index]}", on_screen=not console.has_terminal())
    try:
        cache.mark_filled_ahead(config.name)
    except OSError as error:
        raise RunError(f"The compile cache {cache.root} cannot be written: {error}") from error
    console.say(_table(target, users, results))
    made, cached = (sum(getattr(result, name) for result in results.values()) for name in ("made", "cached"))
    console.say(
        f"{made} graphs compiled, {cached} already there. They take {cache.size() / 1e6:.1f} MB in {cache.root}"
    )
    return 0


def _by_trial(config: Config, device: "type[Device]", words: list[str]) -> int:
    refuse([*problems_here(config), *data_problems(config)])
    if command := device.trial_command():
        if isinstance(origin(), Place):
            raise UserError(f"Each rank cannot run {command[0]}. Put it before the launcher, or start one task a node.")
        os.execv(command[0], [*command, sys.executable, "-m", "loomtrain", "compile", *words])
    from loomtrain.trial import trial

    console.speak_if(is_first())
    console.say(f"Compiling for {device.name}. {device.compile_note}")
    console.say(f"The ranks met {launch(config, trial, compile_only=True)} graphs. Nothing was trained or saved.")
    return 0


def _problems(config: Config) -> list[str]:
    disabled = ["compile.enabled=false leaves nothing to compile. Set it true."] * (not config.compile.enabled)
    return [*disabled, *problems_of(config, None)]


def _table(target: "Target", users: "dict[Piece, list[int]]", results: "dict[Piece, Compiled]") -> str:
    rows, stage = (
        [["graphs of a block", "ranks", "compiled", "cached", "seconds"]],
        target.layout.world // target.layout.pp,
    )
    for piece, places in users.items():
        starts = [place for place in places if place - 1 not in places]
        ends = [place for place in places if place + 1 not in places]
        ranks = ", ".join(f"{start * stage}-{(end + 1) * stage - 1}" for start, end in zip(starts, ends, strict=True))
        rows.append(
            [str(piece), ranks, str(results[piece].made), str(results[piece].cached), f"{results[piece].seconds:.1f}"]
        )
    return console.table(rows)
