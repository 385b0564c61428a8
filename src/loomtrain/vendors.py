"""Which accelerator a machine has, and whether its software is there. Nothing here imports torch or starts a device."""

import os
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from loomtrain.errors import UserError

ROOT = Path("/")

_NEURON_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
_NATIVE_NEURON = (2, 14)  # earlier releases of torch-neuronx are the XLA product, under the same name
_INSTALL = {
    "neuron": f"pip install {_NEURON_INDEX} 'torch==2.14.0' 'torch-neuronx==2.14.*' 'neuronx-cc==2.*' 'nki>=0.6'",
    "neuron through xla": f"pip install {_NEURON_INDEX} 'torch-neuronx==2.9.*' 'neuronx-cc==2.*'",
    "hpu": "Intel's habanalabs-installer.sh install --type pytorch, or use an image of vault.habana.ai/gaudi-docker",
    "tpu": "pip install torch-tpu",
    "xla": "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'",
}
_PACKAGE = {"neuron": "torch-neuronx", "hpu": "habana-torch-plugin", "tpu": "torch-tpu", "xla": "torch-xla"}
# PCI ids. Google's own id is also on every cloud machine's network card, so its chips are named one by one.
_HABANA, _GOOGLE = "0x1da3", "0x1ae0"
_TPUS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "v7"}


def release_of(package: str) -> tuple[int, ...]:
    """Major and minor; empty if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", version(package))[:2]))
    except PackageNotFoundError:
        return ()


def neuron_chips() -> int:
    return len(list(ROOT.glob("dev/neuron[0-9]*")))


def gaudi_cards() -> int:
    return len(_pci_devices(_HABANA))


def tpu_chips() -> list[str]:
    """The generation of each."""
    return [_TPUS[device] for device in _pci_devices(_GOOGLE) if device in _TPUS]


def instance_type() -> str:
    """Such as trn2.48xlarge, on AWS. Compiling for Trainium without one takes it from Neuron's own variable."""
    name = ROOT / "sys/class/dmi/id/product_name"
    return os.environ.get("NEURON_RT_FAKE_INSTANCE_TYPE") or (name.read_text().strip() if name.exists() else "")


def has_efa() -> bool:
    return any(path.resolve().name == "efa" for path in ROOT.glob("sys/class/infiniband/*/device/driver"))


def resolve(asked: str) -> str:
    """What `trainer.accelerator` comes to. It stays `auto` where only torch can tell: between CUDA and the CPU."""
    if asked != "auto":
        return asked
    if neuron_chips():
        is_old = instance_type().startswith("trn1") or (2,) <= release_of("torch-neuronx") < _NATIVE_NEURON
        return "xla" if is_old else "neuron"
    if chips := tpu_chips():
        return "xla" if chips[0] == "v4" or (release_of("torch-xla") and not release_of("torch-tpu")) else "tpu"
    return "hpu" if gaudi_cards() else asked


def on_neuron(asked: str) -> bool:
    name = resolve(asked)
    return name == "neuron" or (name == "xla" and bool(neuron_chips() or release_of("torch-neuronx")))


def require_software(name: str) -> None:
    if name not in _PACKAGE:
        return
    package = "torch-neuronx" if on_neuron(name) else _PACKAGE[name]
    release, install = (
        release_of(package),
        _INSTALL["neuron through xla" if name == "xla" and on_neuron(name) else name],
    )
    if not release:
        cause = f"{package} is not installed"
    elif package == "torch-neuronx" and release < (2,):
        cause = f"torch-neuronx {version(package)} is PyPI's empty placeholder, not AWS's package"
    elif package == "torch-neuronx" and (release >= _NATIVE_NEURON) != (name == "neuron"):
        cause = f"torch-neuronx {version(package)} is for trainer.accelerator={'xla' if name == 'neuron' else 'neuron'}"
    else:
        return
    raise UserError(f"The device {name} cannot be used: {cause}. Run:\n  {install}\nOr set trainer.accelerator=cpu.")


def _pci_devices(vendor: str) -> list[str]:
    found = (path for path in ROOT.glob("sys/bus/pci/devices/*/vendor") if path.read_text().strip() == vendor)
    return [path.with_name("device").read_text().strip() for path in found]
