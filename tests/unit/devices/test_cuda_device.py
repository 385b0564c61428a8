"""Which GPU a rank takes, and the software that CUDA's optimizer needs."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from loomtrain import UserError, load_config
from loomtrain.devices import cuda
from loomtrain.specs.chips import cuda_driver
from loomtrain.specs.chips.rates import ACCELERATORS


@pytest.mark.parametrize(
    ("visible_before", "driver_has_started", "visible_after", "index"),
    [
        (None, False, "2,3,0,1", 0),
        ("GPU-a,4,7,5", False, "7,5,GPU-a,4", 0),
        ("3,2,1,0", True, "3,2,1,0", 2),
    ],
)
def test_every_rank_sees_its_own_gpu_as_the_first(
    zoo, monkeypatch, visible_before, driver_has_started, visible_after, index
):
    """A compiled graph's key holds its device's index, and graphs are compiled ahead on GPU 0."""
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "2"})
    if visible_before is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_before
    taken = []
    monkeypatch.setattr(cuda_driver, "has_started", lambda: driver_has_started)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr("loomtrain.devices.ranks.cuda.has_grouped_kernel", lambda gpu: True)

    for _ in range(2):  # a second run in one process must not rotate them again
        device = cuda.Cuda(load_config(zoo.config("llama")))
        device.init_method("env://")
        rank_device = device.setup(local_rank=2, local_ranks=4)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible_after
        assert taken[-1] == rank_device.torch_device == torch.device("cuda", index)


def test_fused_adam_refuses_the_unrelated_package_named_apex(zoo, machine):
    machine({}, {})
    Path("site/apex").mkdir(parents=True)
    Path("site/apex/__init__.py").touch()
    config = load_config(zoo.config("llama"), ["model.optim.name=fused_adam"])
    with pytest.raises(UserError, match=r"(?s)unrelated web toolkit.*github\.com/NVIDIA/apex"):
        cuda.Cuda(config).check_software()


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_own_settings_for_the_allocator_stay(zoo, machine, name):
    machine({}, {})
    os.environ[name] = "backend:cudaMallocAsync"
    assert cuda.Cuda(load_config(zoo.config("llama"))).environment() == {}


@pytest.mark.parametrize(
    ("name", "mebibytes"), [("h100", 81559), ("h100", 81008), ("a100", 81920), ("h200", 143771)]
)
def test_a_gpu_has_the_memory_that_a_plan_for_it_assumes(zoo, monkeypatch, name, mebibytes):
    properties = SimpleNamespace(total_memory=mebibytes * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    device = cuda.Cuda(load_config(zoo.config("llama")))
    assert device.memory(local_ranks=1) == ACCELERATORS[name].memory_per_rank


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(zoo, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")
    with pytest.raises(UserError, match=r"(?s)no kernels for the Tesla V100.*cu126"):
        cuda.Cuda(load_config(zoo.config("llama"))).setup(local_rank=0, local_ranks=1)
