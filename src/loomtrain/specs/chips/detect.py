"""Which chips a machine has, and which packages are installed."""

import os
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path("/")

# Releases of torch-neuronx. Those before the first are PyPI's empty placeholder, and those before
# the native one are AWS's XLA product, under the same name.
FIRST_NEURONX_RELEASE = (2,)
NATIVE_NEURONX_RELEASE = (2, 14)

_HABANA_PCI_VENDOR = "0x1da3"
_GOOGLE_PCI_VENDOR = "0x1ae0"
# Google's vendor id is also on every cloud machine's network card, so its chips are listed.
_TPU_OF_PCI_DEVICE = {
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7",
}
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


def release_of(package: str) -> tuple[int, ...]:
    """Return a package's major and minor version, or () if it is not installed."""
    try:
        numbers = re.findall(r"\d+", version(package))
    except PackageNotFoundError:
        return ()
    return tuple(int(number) for number in numbers[:2])


def is_installed(package: str) -> bool:
    return release_of(package) != ()


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def has_nvidia_gpu() -> bool:
    return any(ROOT.glob("dev/nvidia[0-9]*"))


def has_nvidia_gpu_through_wsl() -> bool:
    """Whether Windows lends its driver to this Linux, which then has no /dev/nvidia0."""
    return (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()


def has_gaudi() -> bool:
    return len(_pci_devices(_HABANA_PCI_VENDOR)) > 0


def tpu_chips() -> list[str]:
    """Return the generation of every TPU chip, such as "v5e"."""
    return list(_tpus().values())


def tpus_within_reach() -> int:
    """Count the TPUs as TorchTPU does. /sys also lists those that a container was not given."""
    groups = [(card / "iommu_group").resolve().name for card in _tpus()]
    return len([group for group in groups if (ROOT / "dev/vfio" / group).exists()])


def neuron_chips() -> int:
    return len(list(ROOT.glob("dev/neuron[0-9]*")))


def instance_type() -> str:
    """Return the machine's type, such as "trn2.48xlarge" on AWS, or "" if it has none.

    Neuron's own variable takes precedence. It serves to compile for Trainium on another machine.
    """
    pretended = os.environ.get("NEURON_RT_FAKE_INSTANCE_TYPE")
    if pretended:
        return pretended
    product_name = ROOT / "sys/class/dmi/id/product_name"
    if not product_name.exists():
        return ""
    return product_name.read_text().strip()


def trainium_generation() -> str:
    """Return the start of the instance type, which on Trainium is "trn1", "trn2" and so on."""
    return instance_type()[: len("trn1")]


def is_trainium_1() -> bool:
    return trainium_generation() == "trn1"


def neuron_cores_per_rank() -> int:
    """Return how many of a chip's physical cores Neuron joins into one logical core."""
    default = 1 if is_trainium_1() else 2
    return int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", default))


def has_efa() -> bool:
    """Whether the machine has AWS's Elastic Fabric Adapter."""
    drivers = ROOT.glob("sys/class/infiniband/*/device/driver")
    return any(driver.resolve().name == "efa" for driver in drivers)


def on_neuron(device: str) -> bool:
    """Whether the device of that name runs on Neuron's runtime here."""
    if device == "xla":
        return neuron_chips() > 0 or is_installed("torch-neuronx")
    return device == "neuron"


def is_on_local_disk(path: Path) -> bool:
    """Whether the innermost mount around a path is of a kind that belongs to one machine."""
    mounts = ROOT / "proc/mounts"
    if not mounts.exists():
        return False
    kinds = {}
    for line in os.fsdecode(mounts.read_bytes()).splitlines():
        _source, folder, kind, *_options = line.split(" ")
        kinds[Path(folder.replace(r"\040", " "))] = kind
    path = path.resolve()
    for folder_around in (path, *path.parents):
        if folder_around in kinds:
            return kinds[folder_around] in _LOCAL_FILE_SYSTEMS
    return False


def _tpus() -> dict[Path, str]:
    """Return the generation of each TPU, by its folder in /sys."""
    generations = {}
    for card, device in _pci_devices(_GOOGLE_PCI_VENDOR).items():
        if device in _TPU_OF_PCI_DEVICE:
            generations[card] = _TPU_OF_PCI_DEVICE[device]
    return generations


def _pci_devices(vendor: str) -> dict[Path, str]:
    """Return the device id of each of a vendor's PCI cards, by its folder in /sys."""
    devices = {}
    for vendor_file in ROOT.glob("sys/bus/pci/devices/*/vendor"):
        if vendor_file.read_text().strip() == vendor:
            devices[vendor_file.parent] = vendor_file.with_name("device").read_text().strip()
    return devices
