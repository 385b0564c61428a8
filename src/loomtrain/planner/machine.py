"""The hardware that a plan is for: one from the table, or this machine's."""

from dataclasses import replace
from pathlib import Path

import torch

from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.errors import UserError
from loomtrain.resolve.device import trains_in_bf16
from loomtrain.specs.chips import detect
from loomtrain.specs.chips.datasheets import GAUDIS, TPUS, TRAINIUMS
from loomtrain.specs.chips.rates import ACCELERATORS, Hardware, typical_cpu
from loomtrain.utils.hub import read_json
from loomtrain.utils.torch_private import cpu_computes_bf16

_UNLISTED_GPU = "a100"
_IMPOSSIBLE_FIGURE = 1e30
_SHORTEST_BLOCK = 1e-6  # seconds


def named_hardware(config: Config, name: str, ranks_on_node: int) -> Hardware:
    """Return the table's figures for an accelerator, in the config's precision."""
    accelerator = ACCELERATORS[name]
    bf16 = trains_in_bf16(config, supports_bf16=True)
    return Hardware(
        name=name,
        memory=accelerator.memory_per_rank,
        ranks_per_node=ranks_on_node,
        rates=accelerator.rates(bf16),
        peak_flops=accelerator.bf16_flops_per_rank if bf16 else None,
        portable=accelerator.portable or config.trainer.portable,
        on_xla=name == "trn1" or config.trainer.accelerator == "xla",
    )


def hardware_here(config: Config, device: Device, ranks_on_node: int) -> Hardware:
    """Return this device's memory, with the table's rates for the most similar chip.

    Nothing is measured, so every rank gets the same result.
    """
    memory = device.memory(ranks_on_node)
    similar = [named_hardware(config, name, ranks_on_node) for name in _similar_chips(device)]
    if similar:
        nearest = min(similar, key=lambda hardware: abs(hardware.memory - memory))
    else:
        nearest = typical_cpu(memory, ranks_on_node, trains_in_bf16(config, cpu_computes_bf16()))
    return replace(
        nearest,
        memory=memory,
        portable=device.capabilities.static_shapes,
        on_xla=device.capabilities.lazy_tensors,
    )


def _similar_chips(device: Device) -> list[str]:
    """List the table's accelerators of the device's kind. There are none for a CPU."""
    if device.name == "cpu":
        return []
    if device.name == "cuda":
        return [_gpu_in_table()]

    if device.name == "hpu":
        generations = GAUDIS
    elif detect.on_neuron(device.name):
        generations = TRAINIUMS
    elif detect.tpu_chips():
        generations = TPUS
    else:
        return []
    return [name for name in ACCELERATORS if name in generations]


def _gpu_in_table() -> str:
    gpu_name = torch.cuda.get_device_name(0).lower()
    for name in ACCELERATORS:
        if name in gpu_name:
            return name
    return _UNLISTED_GPU


def with_doctors_rates(hardware: Hardware, path: Path) -> Hardware:
    """Return the hardware with the rates in doctor's report. Those that it lacks stay."""
    advice = "Write it with `loomtrain doctor --json > FILE`."
    if not path.is_file():
        raise UserError(f"--rates {path} is not a file. {advice}")

    report = read_json(path)
    reported = {
        "matmul": report.get("matmul_flops"),
        "attention": report.get("attention_flops"),
        "memory": report.get("memory_bytes_per_second"),
    }
    links = report.get("link_bytes_per_second")
    if isinstance(links, dict):
        reported["within_node"] = links.get("within_node")
        reported["between_nodes"] = links.get("between_nodes")

    measured = {name: rate for name, rate in reported.items() if rate is not None}
    host_seconds = report.get("host_seconds_per_block")
    has_rates = measured and all(_is_at_least(1, rate) for rate in measured.values())
    has_sound_host = host_seconds is None or _is_at_least(_SHORTEST_BLOCK, host_seconds)
    if not (has_rates and has_sound_host):
        raise UserError(f"--rates {path} does not hold the rates that doctor measures. {advice}")
    rates = replace(hardware.rates, **measured)
    return replace(hardware, rates=rates, host_seconds_per_block=host_seconds)


def _is_at_least(least: float, value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return least <= value < _IMPOSSIBLE_FIGURE
