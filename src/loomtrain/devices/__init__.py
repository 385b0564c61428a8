"""One small file a device. Everything above this layer is the same on all of them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from loomtrain import vendors
from loomtrain.config import Config
from loomtrain.devices.environment import variables

if TYPE_CHECKING:
    from loomtrain.devices.base import Device

__all__ = ["select"]


def select(config: Config, compile_only: bool = False) -> "type[Device]":
    """The kind of device for a config. One that is present but unusable raises rather than yield to the CPU.

    Call it before torch is imported: vendors' plug-ins load with torch, and read their variables once.
    """
    name = vendors.resolve(config.trainer.accelerator)
    vendors.require_software(name)
    os.environ.update(variables(name, config, compile_only))
    if name == "auto":
        name = "cuda" if import_module("loomtrain.devices.cuda").present() else "cpu"
    kind = _cpu(config) if name == "cpu" else getattr(import_module(f"loomtrain.devices.{name}"), name.capitalize())
    kind.count()
    kind.require(config)
    return kind


def _cpu(config: Config) -> "type[Device]":
    from loomtrain.devices import avx2, cpu

    if config.trainer.portable:
        return cpu.PortableCpu
    return avx2.Avx2Cpu if config.compile.cpu_attention and avx2.usable() else cpu.Cpu
