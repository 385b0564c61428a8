"""What a machine lacks for compiling is named, with what to install."""

import sysconfig
from pathlib import Path

import pytest
from helpers.processes import Process, run_cli, summary

from loomtrain.compilation import requirements
from loomtrain.errors import MISTAKE
from loomtrain.specs.chips import detect


@pytest.mark.parametrize(
    ("device", "package"), [("cpu", "apt install g++"), ("cuda", "apt install gcc")]
)
def test_a_missing_compiler_is_named(monkeypatch, device, package):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(requirements, "find_spec", lambda name: object())
    assert package in requirements.missing_tool(device)


def test_missing_headers_are_named(monkeypatch):
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: Path.cwd())
    assert "apt install python3-dev" in requirements.missing_tool("cpu")


def as_if_on_old_torch(words):
    """tests/e2e/test_oldest_dependencies.py has the real one."""
    real_release = detect.release_of
    detect.release_of = lambda package: (2, 9) if package == "torch" else real_release(package)
    return run_cli(words)


def test_an_old_torch_trains_uncompiled_and_says_so(zoo):
    overrides = "compile.enabled=true", "trainer.max_steps=1", "exp_manager.explicit_log_dir=run"
    result = Process(as_if_on_old_torch, ["train", zoo.config("llama"), *overrides]).wait()
    assert result.status == 0, result.output
    assert "Compiling needs torch 2.10 or later, and this is 2.9" in result.output
    assert summary("run")["graphs_compiled"] == 0


def test_an_old_torch_refuses_to_compile_ahead(zoo):
    words = ["compile", zoo.config("llama"), "compile.enabled=true"]
    result = Process(as_if_on_old_torch, words).wait()
    assert result.status == MISTAKE
    assert "Compiling needs torch 2.10 or later" in result.output
