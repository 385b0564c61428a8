import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from loomtrain import devices
from loomtrain.cli.arguments import add_config, config_from
from loomtrain.config import Config
from loomtrain.config.derive import layout_of, planned_ranks
from loomtrain.config.validate import problems_of
from loomtrain.errors import refuse
from loomtrain.hardware.specs import HARDWARE, Hardware
from loomtrain.utils import console

if TYPE_CHECKING:
    from loomtrain.preflight.plan.estimate import Estimate

HELP = "Estimate the run's memory, and list layouts that fit. Needs no accelerator, weights or data."

_LAYOUTS_SHOWN = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--hardware", type=_hardware_name, choices=HARDWARE, help="default: this machine")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _hardware_name(name: str) -> str:
    return name.lower().removeprefix("tpu").lstrip("-_ ")


def main(arguments: Namespace) -> int:
    config = config_from(arguments, lambda config: problems_of(config, None))
    console.speak_if(not arguments.json)
    if arguments.hardware:
        hardware, on_cpu = Hardware(arguments.hardware, *HARDWARE[arguments.hardware]), False
        ranks = planned_ranks(config, hardware.ranks_per_node)[0]
    else:
        device = devices.select(config)
        (ranks, local_ranks), on_cpu = planned_ranks(config, device.count()), device.name == "cpu"
        hardware = Hardware(f"this machine's {device.name}", device.memory(local_ranks), local_ranks)
    refuse(list(problems_of(config, ranks)))
    from loomtrain import models
    from loomtrain.engine.inputs import lora_of
    from loomtrain.preflight.fake_run import task_of
    from loomtrain.preflight.plan.estimate import estimate, fitting_layouts
    from loomtrain.preflight.plan.trace import Tracer, tracing_device

    task = task_of(config)
    tracer, examples = Tracer(config, task, tracing_device(config, on_cpu, 1)), config.data.global_batch_size
    own = estimate(config, task, layout_of(config, ranks), tracer)
    others = fitting_layouts(config, task, ranks, hardware, tracer)
    parameters = sum(each.numel() for each in models.create(task.architecture, task.head, lora_of(task)).parameters())
    flops = task.flops(examples * task.sequences_in_example * task.seq_length, examples)
    if arguments.json:
        report = {"parameters": parameters, "peak_bytes": own.peak, "fits": own.peak <= hardware.memory}
        report |= {"device_bytes": hardware.memory, "flops_per_step": round(flops)}
        layouts = [{"overrides": _overrides(config, each), "peak_bytes": each.peak} for each in others]
        stages = [asdict(rank) | {"peak": rank.peak} for rank in own.ranks]
        print(json.dumps({**report, "bubble": own.bubble, "stages": stages, "layouts": layouts}, indent=2))
        return 0
    for notice in config.notices:
        console.say(notice)
    console.say(f"{parameters:,} parameters; {flops:.3g} FLOPs per step, at {task.seq_length:,} tokens per example.")
    console.say(_memory(own, hardware))
    console.say("\nLayouts that fit, best first:" if others else f"\nNo layout fits on {ranks:,} ranks. Use more.")
    for each in others[:_LAYOUTS_SHOWN]:
        console.say(f"  {_title(each)}: {_gb(each.peak)} GB\n    {' '.join(_overrides(config, each))}")
    return 0


def _overrides(config: Config, choice: "Estimate") -> list[str]:
    """With whatever undoes the settings that are tied to the config's own layout."""
    interleaved = (config.distributed_strategy.virtual_pipeline_model_parallel_size or 1) > 1
    undone = {
        "distributed_strategy.virtual_pipeline_model_parallel_size=1": interleaved,
        "model.pipeline_cuts=null": config.model.pipeline_cuts,
        f"trainer.devices={choice.layout.world_size}": config.trainer.devices == "auto"
        and config.trainer.num_nodes in ("auto", 1),
    }
    return choice.overrides + [override for override, needed in undone.items() if needed]


def _title(each: "Estimate") -> str:
    recomputed = f", {each.recompute} activation checkpointing" if each.recompute else ""
    return f"{each.layout}, micro-batch {each.micro_batch_size}{recomputed}, pipeline bubble {each.bubble:.0%}"


def _memory(own: "Estimate", hardware: Hardware) -> str:
    rows = [["stage (GB per rank)", "layers", "weights", "gradients", "optimizer", "activations", "peak"]]
    for pp_rank, rank in enumerate(own.ranks):
        sizes = rank.weights, rank.gradients, rank.optimizer, rank.activations, rank.peak
        rows.append([str(pp_rank), str(rank.layers), *map(_gb, sizes)])
    verdict = "It fits" if own.peak <= hardware.memory else "It does NOT fit"
    verdict += f": {_gb(own.peak)} of {_gb(hardware.memory)} GB on {hardware.name}."
    return f"{_title(own)}\n\n{console.table(rows)}\n\n{verdict}"


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f}"
