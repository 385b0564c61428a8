"""One small file a device. Everything above this layer is the same on all of them."""

from loomtrain.devices.base import Device
from loomtrain.devices.cpu import Cpu
from loomtrain.devices.cuda import Cuda

__all__ = ["Cpu", "Device", "select"]

_DEVICES: list[type[Device]] = [Cuda, Cpu]  # `auto` takes the first that is present


def select(name: str) -> type[Device]:
    """The kind of device for `trainer.accelerator`. One that is present but unusable raises rather than yield."""
    kind = next(kind for kind in _DEVICES if kind.name == name or (name == "auto" and kind.present()))
    kind.count()
    return kind
