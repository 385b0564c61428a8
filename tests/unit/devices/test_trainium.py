"""Trainium's ranks, and NxDT's keys as Neuron's variables."""

import os

import pytest
from helpers.machines import TRN2

from loomtrain import UserError, load_config
from loomtrain.devices import trainium
from loomtrain.devices.xla import Xla

NXDT_KEYS = (
    "compiler_flags=--model-type transformer",
    "bucket_size_collectives=1024",
    "model.fusions.softmax=true",
    "trainer.sequential_move_factor=4",
)


@pytest.fixture(autouse=True)
def two_chips_on_xla(machine):
    machine(TRN2 | {"dev/neuron1": ""}, {"torch-neuronx": "2.9.0"})


@pytest.fixture
def config(zoo):
    return load_config(zoo.config("llama"), [*NXDT_KEYS, "trainer.accelerator=auto"])


def test_four_ranks_share_a_chip():
    assert trainium.count() == 8
    assert trainium.memory() == 24 * 2**30
    assert trainium.peak_flops() == 166.75e12


def test_only_the_visible_cores_are_counted():
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0-1,5"
    assert trainium.count() == 3


def test_ranges_of_visible_cores_are_written_out(config):
    """torch-neuronx splits a list that has commas only at those, and gives each rank one part."""
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0-2,8-9"
    assert trainium.environment(config, native=True)["NEURON_RT_VISIBLE_CORES"] == "0,1,2,8,9"


def test_a_list_of_cores_that_cannot_be_read_is_refused():
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0..3"
    with pytest.raises(UserError, match=r"NEURON_RT_VISIBLE_CORES=0\.\.3"):
        trainium.count()


def test_compiler_flags_follow_those_that_are_exported(config):
    os.environ["NEURON_CC_FLAGS"] = "-O1"
    flags = Xla(config).environment()["NEURON_CC_FLAGS"]
    assert flags == "-O1 --model-type transformer --auto-cast=none"


def test_nxdts_keys_become_variables_unless_the_user_exported_them(config):
    os.environ["BUCKET_CAP_MB"] = "7"
    variables = Xla(config).environment()
    assert variables["NEURON_FUSE_SOFTMAX"] == "1"
    assert variables["BUCKET_CAP_MB"] == "7"


def test_a_machine_without_efa_gets_none_of_its_variables(config):
    assert "FI_PROVIDER" not in Xla(config).environment()


def test_keys_that_become_variables_are_not_reported_as_unused(config):
    assert tuple(map(str, config.notices)) == (
        "These keys have no effect here: trainer.sequential_move_factor, compile.enabled.",
    )


def test_exporting_twice_changes_nothing(config):
    exported = Xla(config).environment()
    os.environ.update(exported)
    assert Xla(config).environment() == exported


def test_training_under_neuron_parallel_compile_is_refused(config):
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"  # it would save numbers that mean nothing
    with pytest.raises(UserError, match="Use COMPILE=1"):
        Xla(config).environment()
