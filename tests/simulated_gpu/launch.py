"""Starting a process that has simulated GPUs. So have all the processes that it starts."""

import os
from pathlib import Path

from simulated_gpu.build import check_tools, library_folder
from simulated_gpu.install import cache_folder, wheels_folder

PACKAGE = Path(__file__).resolve().parent


def environment(gpus):
    """Return this process's variables, with those added that give a new one simulated GPUs."""
    check_tools()
    wheels = wheels_folder()
    library = library_folder(wheels)

    variables = dict(os.environ)
    variables["SIMULATED_GPUS"] = str(gpus)
    variables["TRITON_LIBCUDA_PATH"] = str(library)
    _put_first(variables, "LD_LIBRARY_PATH", [library])
    _put_first(variables, "PYTHONPATH", [PACKAGE / "startup", wheels, PACKAGE.parent])
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # which is about the machine's real GPUs

    # Kernels are tuned here by timings that are made up, so no real GPU may find them in a cache.
    variables.setdefault("LOOMTRAIN_CACHE", str(cache_folder() / "loomtrain"))
    variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    variables["USE_PYTORCH_KERNEL_CACHE"] = "0"
    return variables


def _put_first(variables, name, folders):
    entries = [str(folder) for folder in folders]
    if variables.get(name):
        entries.append(variables[name])
    variables[name] = os.pathsep.join(entries)
