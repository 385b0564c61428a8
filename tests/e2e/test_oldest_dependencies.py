"""The oldest release of each dependency that pyproject.toml allows.

They take about 7 GB, since that torch comes only with CUDA's libraries. So they are installed once,
in $OLDEST_VENV, or else in ~/.cache/loomtrain-oldest.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers.processes import ROOT, metrics, summary

pytestmark = [pytest.mark.slow, pytest.mark.network]

TEST_TOOLS = ["accelerate", "peft", "psutil", "pytest", "zstandard"]
# The default tests of what leans most on the libraries.
SUITES = {
    "families": ["tests/distributed/test_families.py", "-k", "one and device"],
    "exports": ["tests/unit/interop", "tests/unit/data/test_tokenizers.py"],
    "hub": [
        "tests/unit/utils/test_hub_models.py",
        "tests/unit/data/sources/test_hub_splits.py",
        "tests/e2e/test_hub_runs.py",
    ],
}


def oldest_requirements():
    """Turn each `name>=version` into `name==version`.

    The extras `ray` and `s3` are left out, since constraints.txt pins their oldest releases.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in project["dependencies"]:
        name, floor = re.match(r"([^><=]+)>=([\d.]+)", requirement).groups()
        pins.append(f"{name}=={floor}")
    return pins


@pytest.fixture(scope="module")
def oldest_python():
    venv = Path(os.environ.get("OLDEST_VENV") or Path.home() / ".cache/loomtrain-oldest")
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [python, "-m", "pip", "install", "--quiet", *oldest_requirements()]
    subprocess.run([*install, *TEST_TOOLS, "--editable", ROOT], check=True)
    return python


def test_the_quickstart_trains(oldest_python):
    overrides = "trainer.max_steps=30", "exp_manager.explicit_log_dir=run"
    subprocess.run([oldest_python, "-m", "loomtrain", "train", *overrides], check=True)

    first, *_, last = (record["reduced_train_loss"] for record in metrics("run"))
    assert summary("run")["status"] == "finished"
    assert last < first - 0.5
    assert Path("run/model/model.safetensors").exists()


@pytest.mark.parametrize("selection", SUITES.values(), ids=SUITES)
def test_the_default_tests_pass(oldest_python, tmp_path, selection):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"
    result = subprocess.run([oldest_python, "-m", "pytest", *options, *selection], cwd=ROOT)
    assert result.returncode == 0
