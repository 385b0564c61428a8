"""What torch-xla cannot run."""

import os
import sys
from types import SimpleNamespace

import pytest
from helpers.machines import TPU_V4

from loomtrain import UserError, load_config
from loomtrain.devices.xla import Xla
from loomtrain.specs.layout import Layout


def test_xla_can_shard_the_gradients_but_not_the_weights(zoo, machine):
    machine({}, {"torch-xla": "2.9.0"})
    zero2 = load_config(zoo.config("llama"), ["distributed_strategy.zero_stage=2"])
    zero3 = load_config(zoo.config("llama"), ["distributed_strategy.zero_stage=3"])
    Xla(zero2).check_software()
    with pytest.raises(UserError, match="Use 2"):
        Xla(zero3).check_software()


@pytest.fixture
def on_two_chips(zoo, machine):
    machine(TPU_V4, {"torch-xla": "2.9.0"})
    return Xla(load_config(zoo.config("llama")))


def test_one_rank_on_each_of_several_hosts_is_refused(on_two_chips):
    """torch-xla would give each a slice of one chip, and they would train apart."""
    with pytest.raises(UserError, match=r"trainer\.devices=2"):
        on_two_chips.prepare_node(Layout(dp=2), local_ranks=1, is_rank=False)


def test_one_rank_alone_may_take_one_of_the_chips(on_two_chips):
    on_two_chips.prepare_node(Layout(), local_ranks=1, is_rank=False)
    assert os.environ["TORCHELASTIC_RUN_ID"]


def test_a_job_on_one_host_of_a_larger_slice_is_refused(on_two_chips, monkeypatch):
    slice_of_four = SimpleNamespace(num_tpu_workers=lambda: 4)
    monkeypatch.setitem(sys.modules, "torch_xla._internal.tpu", slice_of_four)
    monkeypatch.setitem(sys.modules, "torch_xla.distributed.xla_backend", SimpleNamespace())
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    with pytest.raises(UserError, match="has 4 hosts, and this job has 1"):
        on_two_chips.init_method("env://")
