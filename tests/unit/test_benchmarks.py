"""No other test runs the benchmarks, so this one finds the imports that a change has broken."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# These import a vendor's package. tests/e2e/test_vendors.py runs them on stand-ins.
NEED_A_VENDOR = {f"loomtrain.devices.ranks.{device}" for device in ("hpu", "neuron", "xla")}


def modules_under(folder):
    names = []
    for path in sorted(folder.rglob("*.py")):
        name = ".".join(path.relative_to(folder).with_suffix("").parts)
        names.append(name.removesuffix(".__init__"))
    return names


def test_every_benchmark_and_every_module_of_loomtrain_can_be_imported():
    # Those in simulated/ need a simulated GPU. tests/gpu/test_full_size.py runs them.
    benchmarks = [name for name in modules_under(ROOT / "benchmarks") if "simulated." not in name]
    package = [name for name in modules_under(ROOT / "src") if name not in NEED_A_VENDOR]
    assert "versus_trainer" in benchmarks
    assert "loomtrain.engine.step" in package

    # In a process of its own, since benchmarks have names as plain as `common` and `report`.
    program = "\n".join(f"import {name}" for name in benchmarks + package)
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "benchmarks", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
