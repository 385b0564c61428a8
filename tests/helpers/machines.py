"""Machines with an accelerator, as the files in /dev and /sys and the installed packages."""

import os
from pathlib import Path

from loomtrain.specs.chips import detect


def _trainium(instance_type):
    return {"dev/neuron0": "", "sys/class/dmi/id/product_name": instance_type}


def _two_pci_cards(vendor, device):
    files = {}
    for slot in range(2):
        files[f"sys/bus/pci/devices/{slot}/vendor"] = f"{vendor}\n"
        files[f"sys/bus/pci/devices/{slot}/device"] = f"{device}\n"
    return files


def _two_tpus(device):
    """Each has a node in /dev/vfio, which is named after its IOMMU group."""
    files = _two_pci_cards("0x1ae0", device)
    for slot in range(2):
        files[f"sys/bus/pci/devices/{slot}/iommu_group"] = Path(f"../../iommu_groups/{slot}")
        files[f"dev/vfio/{slot}"] = ""
    return files


TRN1 = _trainium("trn1.2xlarge")
TRN2 = _trainium("trn2.3xlarge")
GAUDI2 = _two_pci_cards("0x1da3", "0x1020") | {"proc/mounts": "/dev/sda / ext4 rw 0 0\n"}
TPU_V4 = _two_pci_cards("0x1ae0", "0x005e")
TPU_V5P = _two_tpus("0x0062")
TPU_V5E = _two_tpus("0x0063")
TPU_V6E = _two_tpus("0x006f")
GOOGLE_NETWORK_CARDS = _two_pci_cards("0x1ae0", "0x0042")


def make_machine(monkeypatch, files, packages, plug_in=None):
    """Make ./machine the root of /dev and /sys, and install empty packages in ./site.

    `packages` gives their versions. With `plug_in`, the last one makes torch load that stand-in
    from fake_vendors/. The environment is restored after the test.
    """
    for name, text in files.items():
        _write(f"machine/{name}", text)
    for name, version in packages.items():
        dist_info = f"site/{name.replace('-', '_')}-{version}.dist-info"
        _write(f"{dist_info}/METADATA", f"Name: {name}\nVersion: {version}\n")
    if plug_in is not None:
        _write(f"{dist_info}/entry_points.txt", f"[torch.backends]\nplug_in = as_{plug_in}:load\n")
    if plug_in == "hpu":  # the one package that is imported before torch
        _write("site/habana_frameworks/__init__.py", "import torch")

    monkeypatch.setattr(detect, "ROOT", Path("machine").absolute())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.syspath_prepend("site")


def _write(name, content):
    """Write a text, or make a link to a path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        path.symlink_to(content)
    else:
        path.write_text(content)
