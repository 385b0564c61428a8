"""Finding a device, checking its software, and the variables that it gets."""

import os
from pathlib import Path

import pytest
from helpers.machines import TRN1, TRN2, pci

from loomtrain import UserError, devices, load_config
from loomtrain.config.registry import resolve_accelerator
from loomtrain.devices import trainium
from loomtrain.devices.cuda import Cuda
from loomtrain.devices.xla import Xla


@pytest.mark.parametrize(
    ("asked", "files", "packages", "message"),
    [
        ("neuron", {}, {}, "torch-neuronx is not installed.*\n.*pip.repos.neuron.amazonaws.com.*torch-neuronx==2.14"),
        ("auto", TRN2, {"torch-neuronx": "1.0"}, "PyPI's empty placeholder.*\n.*torch-neuronx==2.14"),
        ("auto", TRN1, {"torch-neuronx": "1.0"}, "PyPI's empty placeholder.*\n.*torch-neuronx==2.9"),
        ("neuron", TRN2, {"torch-neuronx": "2.9.0"}, "is for trainer.accelerator=xla"),
        ("auto", TRN1, {"torch-neuronx": "2.14.0"}, "is for trainer.accelerator=neuron.*\n.*torch-neuronx==2.9"),
        ("auto", pci("0x1da3", "0x1020"), {}, "habanalabs-installer"),
        ("auto", pci("0x1ae0", "0x006f"), {}, "pip install torch-tpu"),
        ("auto", pci("0x1ae0", "0x005e"), {"torch-tpu": "0.2.0"}, r"torch_xla\[tpu\]"),
    ],
)
def test_missing_or_wrong_software_gets_the_install_command(zoo, machine, asked, files, packages, message):
    machine(files, packages)
    with pytest.raises(UserError, match=message):
        devices.select(load_config(zoo.config("llama"), [f"trainer.accelerator={asked}"]))


def test_a_cloud_machines_network_card_is_no_tpu(machine):
    machine(pci("0x1ae0", "0x0042"), {})
    assert resolve_accelerator("auto") == "auto"


def test_trainiums_ranks_and_nxdts_keys(zoo, machine):
    machine(TRN2 | {"dev/neuron1": ""}, {"torch-neuronx": "2.9.0"})
    assert (trainium.count(), trainium.memory(), trainium.peak_flops()) == (8, 24 * 2**30, 166.75e12)
    os.environ.update(NEURON_RT_VISIBLE_CORES="0-1,5", NEURON_CC_FLAGS="-O1", BUCKET_CAP_MB="7")
    keys = "compiler_flags=--model-type transformer", "bucket_size_collectives=1024", "model.fusions.softmax=true"
    config = load_config(zoo.config("llama"), [*keys, "trainer.accelerator=auto", "trainer.sequential_move_factor=4"])
    exported = Xla(config).environment()
    assert trainium.count() == 3 and exported["NEURON_CC_FLAGS"] == "-O1 --model-type transformer --auto-cast=none"
    assert (exported["BUCKET_CAP_MB"], exported["NEURON_FUSE_SOFTMAX"]) == ("7", "1") and "FI_PROVIDER" not in exported
    assert config.notices == ("These keys have no effect here: trainer.sequential_move_factor, compile.enabled.",)
    os.environ.update(exported)
    assert Xla(config).environment() == exported
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"  # training would save numbers that mean nothing
    with pytest.raises(UserError, match="Use COMPILE=1"):
        Xla(config).environment()


def test_fused_adam_needs_cuda_and_nvidias_apex(zoo, machine):
    machine({}, {})
    config = load_config(zoo.config("llama"), ["model.optim.name=fused_adam"])
    with pytest.raises(UserError, match="is for CUDA"):
        devices.select(config)
    Path("site/apex").mkdir(parents=True)
    Path("site/apex/__init__.py").touch()
    with pytest.raises(UserError, match=r"(?s)unrelated web toolkit.*github\.com/NVIDIA/apex"):
        Cuda(config).check_software()
