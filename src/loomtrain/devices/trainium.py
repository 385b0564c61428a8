"""What the devices `neuron` and `xla` share on Trainium.

Everything is read from the machine's files and variables, since asking the runtime would start it.
"""

import os
from importlib.metadata import version

from loomtrain.config import Config
from loomtrain.config.nxdt import NEURON_VARIABLES
from loomtrain.devices.vendor import Vendor, unless_exported
from loomtrain.errors import UserError
from loomtrain.resolve.device import trains_in_bf16
from loomtrain.specs.chips import detect
from loomtrain.specs.chips.datasheets import TRAINIUMS, Chip

_CHIPS_IN_A_FULL_NODE = 16
_CORES_IN_TRAINIUM_1 = 2
_CORES_IN_LATER_CHIPS = 8
_VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
_PIP = "pip install --extra-index-url https://pip.repos.neuron.amazonaws.com"
_INSTALL_NATIVE = f"{_PIP} 'torch==2.14.0' 'torch-neuronx==2.14.*' 'neuronx-cc==2.*' 'nki>=0.6'"
_INSTALL_XLA = f"{_PIP} 'torch-neuronx==2.9.*' 'neuronx-cc==2.*'"
_EFA_VARIABLES = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}


def check_software(device: Vendor, native: bool) -> None:
    """Raise UserError unless torch-neuronx is the product that is needed: native, or for XLA."""
    release = detect.release_of("torch-neuronx")
    release_is_native = release >= detect.NATIVE_NEURONX_RELEASE
    if not release:
        cause = "is not installed"
    elif release < detect.FIRST_NEURONX_RELEASE:
        cause = f"{version('torch-neuronx')} is PyPI's empty placeholder, not AWS's package"
    elif release_is_native != native:
        its_device = "neuron" if release_is_native else "xla"
        cause = f"{version('torch-neuronx')} is for trainer.accelerator={its_device}"
    else:
        return
    install_command = _INSTALL_NATIVE if native else _INSTALL_XLA
    raise device.unusable(f"torch-neuronx {cause}", install_command)


def environment(config: Config, native: bool) -> dict[str, str]:
    """Return NxDT's keys for the runtime and the compiler, as the variables that those read."""
    defaults = {}
    for key, value in (config.neuron or {}).items():
        if key in NEURON_VARIABLES:
            defaults[NEURON_VARIABLES[key]] = _as_variable(value)
    if detect.has_efa():
        defaults |= _EFA_VARIABLES
    variables = unless_exported(**defaults) | {"NEURON_CC_FLAGS": _compiler_flags(config, native)}

    visible_cores = _visible_cores()
    if visible_cores:  # torch-neuronx would take "0-3,8-11" for two cores
        variables[_VISIBLE_CORES] = ",".join(map(str, visible_cores))
    return variables


def _as_variable(value: object) -> str:
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)


def _compiler_flags(config: Config, native: bool) -> str:
    """Return the exported flags, followed by those that the config needs and they still lack."""
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    configured = str((config.neuron or {}).get("compiler_flags", ""))
    needed = [configured]
    if not native:  # XLA's compiler would otherwise choose the types itself
        if "--auto-cast" not in flags + configured:
            needed.append("--auto-cast=none")
        if trains_in_bf16(config, supports_bf16=True):
            needed.append("--enable-mixed-precision-accumulation")

    for flag in needed:
        if flag not in flags:
            flags += f" {flag}"
    return flags.strip()


def count() -> int:
    """Return the number of ranks that this node can run."""
    _chip()  # refuses a machine of another kind
    visible_cores = _visible_cores()
    if visible_cores:
        return len(visible_cores)

    chips = detect.neuron_chips()
    if chips == 0 and "NEURON_RT_FAKE_INSTANCE_TYPE" in os.environ:
        chips = _CHIPS_IN_A_FULL_NODE
    if chips == 0:
        raise UserError(
            "There is no /dev/neuron0. Install aws-neuronx-dkms, or give the container its devices."
        )
    return chips * _ranks_per_chip()


def memory() -> int:
    """Return the bytes that one rank can have."""
    return _chip().memory // _ranks_per_chip()


def peak_flops() -> float:
    """Return one rank's share of a chip's bf16 FLOP/s."""
    return _chip().bf16_flops / _ranks_per_chip()


def _visible_cores() -> list[int]:
    """Return the cores of a list such as "0-3,8", or none if the user has not listed any."""
    listed = os.environ.get(_VISIBLE_CORES)
    if not listed:
        return []
    cores: list[int] = []
    for span in listed.split(","):
        first, _, last = span.partition("-")
        try:
            cores.extend(range(int(first), int(last or first) + 1))
        except ValueError as error:
            raise UserError(f"{_VISIBLE_CORES}={listed} is not a list such as 0-3,8.") from error
    return cores


def _chip() -> Chip:
    generation = detect.trainium_generation()
    if generation not in TRAINIUMS:
        instance = detect.instance_type() or "of no known type"
        raise UserError(
            f"This machine ({instance}) is not a Trainium instance. Set trainer.accelerator=cpu; "
            "or, to compile without the hardware, export "
            "NEURON_RT_FAKE_INSTANCE_TYPE=trn2.48xlarge."
        )
    return TRAINIUMS[generation]


def _ranks_per_chip() -> int:
    if detect.is_trainium_1():
        return _CORES_IN_TRAINIUM_1
    return _CORES_IN_LATER_CHIPS // detect.neuron_cores_per_rank()
