"""The hardware that a plan is for."""

import json
from dataclasses import replace

import pytest
from helpers.machines import TPU_V6E, TRN1, TRN2

from loomtrain.config import Config
from loomtrain.devices.neuron import Neuron
from loomtrain.devices.tpu import Tpu
from loomtrain.devices.xla import Xla
from loomtrain.errors import UserError
from loomtrain.planner.machine import hardware_here, named_hardware, with_doctors_rates

H100 = named_hardware(Config(), "h100", 8)


@pytest.mark.parametrize(
    ("files", "device_class", "name", "on_xla"),
    [(TRN1, Xla, "trn1", True), (TRN2, Neuron, "trn2", False), (TPU_V6E, Tpu, "v6e", False)],
)
def test_this_machine_gets_the_rates_of_its_own_chip(machine, files, device_class, name, on_xla):
    machine(files, {})
    hardware = hardware_here(Config(), device_class(Config()), 2)
    assert hardware.name == name
    assert hardware.on_xla == on_xla
    assert hardware.portable


def test_doctors_rates_replace_those_of_the_table_that_it_measured(tmp_path):
    links = {"within_node": 5e9, "between_nodes": None}
    report = {"matmul_flops": 1e12, "link_bytes_per_second": links}
    path = tmp_path / "rates.json"
    path.write_text(json.dumps(report), encoding="utf-16")  # as PowerShell redirects
    expected = replace(H100.rates, matmul=1e12, within_node=5e9)
    assert with_doctors_rates(H100, path).rates == expected


def test_doctors_time_for_a_block_is_read_too(tmp_path):
    path = tmp_path / "rates.json"
    path.write_text('{"matmul_flops": 1e12, "host_seconds_per_block": 0.004}')
    assert with_doctors_rates(H100, path).host_seconds_per_block == 0.004


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        '{"matmul_flops": 0}',
        '{"matmul_flops": "fast"}',
        '{"matmul_flops": NaN}',
        '{"matmul_flops": 1e12, "host_seconds_per_block": 0}',
    ],
)
def test_a_file_without_usable_rates_is_refused(tmp_path, text):
    path = tmp_path / "rates.json"
    path.write_text(text)
    with pytest.raises(UserError, match="rates"):
        with_doctors_rates(H100, path)
