"""What a TPU slice cannot run."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers.machines import TPU_V5P

from loomtrain import UserError, load_config
from loomtrain.devices.tpu import Tpu
from loomtrain.specs.layout import Layout


@pytest.mark.parametrize(
    ("variables", "layout", "message"),
    [
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, Layout(dp=4), "names 2 hosts, and this job has 1"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, Layout(dp=8), "TORCH_TPU_TOPOLOGY is not set"),
        ({"TORCH_TPU_TOPOLOGY": "2,4,1"}, Layout(dp=8), "names 0 hosts, and this job has 2"),
        ({}, Layout(dp=4, pp=3), "Use an even number"),
    ],
)
def test_what_would_hang_a_tpu_slice_is_refused(zoo, machine, variables, layout, message):
    machine({}, {})
    os.environ.update(variables)
    device = Tpu(load_config(zoo.config("llama")))
    with pytest.raises(UserError, match=message):
        device.prepare_node(layout, local_ranks=4, is_rank=False)


@pytest.fixture
def torch_finds_a_tpu(monkeypatch):
    tpu = SimpleNamespace(type="tpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: tpu)


def test_a_container_counts_only_the_chips_that_it_was_given(zoo, machine, torch_finds_a_tpu):
    machine(TPU_V5P, {})
    Path("machine/dev/vfio/1").unlink()
    assert Tpu(load_config(zoo.config("llama"))).count() == 1


def test_a_later_generation_is_told_which_ones_are_known(zoo, machine, torch_finds_a_tpu):
    machine({}, {})
    with pytest.raises(UserError, match="v5e to v7"):
        Tpu(load_config(zoo.config("llama"))).count()
