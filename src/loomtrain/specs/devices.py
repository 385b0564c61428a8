"""The kinds of device as records: what a config can name, and how each is recognized.

Nothing here imports torch. The code that drives a device is in `loomtrain.devices`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from loomtrain.specs.chips import detect


@dataclass(frozen=True)
class Capabilities:
    """What a device needs and offers. Code that has two forms reads one of these to choose."""

    # Every new shape costs a compilation, so all micro-batches are padded to one shape.
    static_shapes: bool
    # Operations outside compiled regions become graphs too. So a new slice or Python number costs
    # a compilation, and only a real run can find all the graphs.
    compiles_every_operation: bool
    # Tensors are nodes of a graph that runs later, and have no address.
    lazy_tensors: bool
    # A rank can send a tensor to one other rank.
    point_to_point: bool
    # The ranks of any group can exchange parts, of any sizes.
    all_to_all: bool
    # The device's compiler accepts operators that loomtrain has registered with torch.
    custom_operators: bool
    # A collective or a kernel costs much to start, so buckets are few and large where they can be.
    large_buckets: bool = False


EAGER = Capabilities(
    static_shapes=False,
    compiles_every_operation=False,
    lazy_tensors=False,
    point_to_point=True,
    all_to_all=True,
    custom_operators=True,
)
# What Trainium, Gaudi and TPU all can do. A CPU keeps to it with `trainer.portable=true`.
PORTABLE = Capabilities(
    static_shapes=True,
    compiles_every_operation=True,
    lazy_tensors=False,
    point_to_point=False,
    all_to_all=False,
    custom_operators=False,
)


@dataclass(frozen=True)
class DeviceSpec:
    name: str  # the value of `trainer.accelerator`
    target: str  # the `Device` subclass, as "module:Class"
    capabilities: Capabilities
    ray_resource: str | None = None
    # Whether `trainer.accelerator=auto` chooses it. None where the machine's files cannot tell.
    is_present: Callable[[], bool] | None = None


def _has_native_trainium() -> bool:
    if detect.neuron_chips() == 0 or detect.is_trainium_1():
        return False
    release = detect.release_of("torch-neuronx")
    is_xla_release = detect.FIRST_NEURONX_RELEASE <= release < detect.NATIVE_NEURONX_RELEASE
    return not is_xla_release


def _has_native_tpu() -> bool:
    chips = detect.tpu_chips()
    if not chips or chips[0] == "v4":
        return False
    if detect.is_installed("torch-tpu"):
        return True
    # With neither package installed, it is the native device that says what to install.
    return not detect.is_installed("torch-xla")


def _has_trainium_or_tpu() -> bool:
    return detect.neuron_chips() > 0 or len(detect.tpu_chips()) > 0


# `auto` takes the first that is present, so XLA gets the chips that the native devices leave.
_BUILT_IN = (
    DeviceSpec("cpu", "loomtrain.devices.cpu:Cpu", EAGER),
    DeviceSpec(
        "cuda",
        "loomtrain.devices.cuda:Cuda",
        replace(EAGER, large_buckets=True),
        ray_resource="GPU",
    ),
    DeviceSpec(
        "neuron",
        "loomtrain.devices.neuron:Neuron",
        PORTABLE,
        ray_resource="neuron_cores",
        is_present=_has_native_trainium,
    ),
    DeviceSpec(
        "hpu",
        "loomtrain.devices.hpu:Hpu",
        PORTABLE,
        ray_resource="HPU",
        is_present=detect.has_gaudi,
    ),
    DeviceSpec(
        "tpu",
        "loomtrain.devices.tpu:Tpu",
        PORTABLE,
        ray_resource="TPU",
        is_present=_has_native_tpu,
    ),
    DeviceSpec(
        "xla",
        "loomtrain.devices.xla:Xla",
        replace(PORTABLE, lazy_tensors=True),
        is_present=_has_trainium_or_tpu,
    ),
)
DEVICES = {spec.name: spec for spec in _BUILT_IN}


def resolve_accelerator(asked: str) -> str:
    """Return the device that `trainer.accelerator` means on this machine.

    It stays `auto` where the choice is between CUDA and the CPU, in which torch has the last word.
    """
    if asked != "auto":
        return asked
    for spec in DEVICES.values():
        if spec.is_present is not None and spec.is_present():
            return spec.name
    return "auto"


def expected_device(asked: str) -> str:
    """Return the device that a run will most likely get, for advice that cannot wait for torch."""
    name = resolve_accelerator(asked)
    if name != "auto":
        return name
    if detect.gpus_are_hidden():
        return "cpu"
    if detect.has_nvidia_gpu() or detect.has_nvidia_gpu_through_wsl():
        return "cuda"
    return "cpu"
