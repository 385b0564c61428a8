"""Building our C++ kernels, and doing without them."""

import logging
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers.native import needs_native

from loomtrain import load_config
from loomtrain.devices.cpu import Cpu
from loomtrain.kernels import native
from loomtrain.planner import cpu_rates
from loomtrain.planner.machine import hardware_here
from loomtrain.run.spec_declared import declare_run_spec

pytestmark = needs_native


@pytest.fixture(autouse=True)
def _nothing_is_built(monkeypatch):
    """Start from an empty cache, with one small function in place of the kernels."""
    Path("answer.cpp").write_text(
        '#ifndef ANSWER\n#define ANSWER 1\n#endif\nextern "C" int answer() { return ANSWER; }\n'
    )
    monkeypatch.setattr(native, "_SOURCE_FOLDER", Path.cwd())
    monkeypatch.setattr(native, "library", cache(native.library.__wrapped__))
    monkeypatch.setenv("LOOMTRAIN_CACHE", "cache")


def answer_of_a_new_build():
    native.library.cache_clear()
    assert native.build()
    return native.library(native.instruction_set()).answer()


def test_the_compiler_may_have_flags_of_its_own(monkeypatch):
    answers = []
    for compiler in ("", "g++ -pipe -DANSWER=42"):
        monkeypatch.setenv("CXX", compiler)
        answers.append(answer_of_a_new_build())
    assert answers == [1, 42]


@pytest.mark.parametrize("compiler", ["/nonexistent", "g++ 'unclosed", "false"])
def test_a_compiler_that_does_not_work_is_reported(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CXX", compiler)
    with caplog.at_level(logging.INFO, native.logger.name):
        assert not native.build()
    assert "Install g++" in caplog.text


def test_a_library_that_was_filled_with_zeros_is_built_again(monkeypatch):
    answer_of_a_new_build()
    shutil.copytree("cache", "copy")  # the first library stays loaded, and must stay whole
    [library] = Path("copy").rglob("*.so")
    library.write_bytes(bytes(library.stat().st_size))
    monkeypatch.setenv("LOOMTRAIN_CACHE", "copy")
    assert answer_of_a_new_build() == 1


def test_a_cpus_rates_are_measured_without_a_compiler(monkeypatch, zoo):
    monkeypatch.setenv("CXX", "/nonexistent")
    config = load_config(zoo.config("llama"), ["compile.cpu_attention=true"])
    hardware = hardware_here(config, Cpu(config), 1)
    measured = cpu_rates.measured(hardware, declare_run_spec(config), torch.float32)
    assert 0 < measured.rates.attention != hardware.rates.attention
