"""Modules that are imported on first use.

Tasks and devices are consulted while a config is checked, and a vendor's variables must be set before torch loads.
So their files take `torch` from here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["LazyModule", "torch"]


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")
