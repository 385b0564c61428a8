"""Installing torch's CUDA wheel and Triton, once, in a folder outside the project's environment."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]


class SetupError(Exception):
    """The simulator cannot be set up on this machine. The message says why."""


def cache_folder():
    named = os.environ.get("SIMULATED_GPU_CACHE")
    if named:
        return Path(named).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "loomtrain-simulated-gpu")


def made_once(folder, fill):
    """Return the folder, which `fill` makes under another name. So it is whole if it exists."""
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.exists():  # another process has made it meanwhile
            return folder
        for abandoned in folder.parent.glob(f"{folder.name}.draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # The name is new, since the pip of a killed process may still be writing to the old one.
        draft = Path(f"{folder}.draft-{os.urandom(4).hex()}")
        draft.mkdir()
        fill(draft)
        draft.rename(folder)
    return folder


def wheels_folder():
    """Return the folder with torch and Triton, which are installed on first use."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SetupError("The simulated GPU needs Linux on x86-64.")
    name = f"torch-{_pinned_torch()}-{sys.implementation.cache_tag}"
    return made_once(cache_folder() / name, _install)


def version_required_by_torch(wheels, package):
    """Return the version of a package that the wheel was built with. `package` is a pattern."""
    [torch] = distributions(name="torch", path=[str(wheels)])
    for requirement in torch.requires:
        match = re.match(rf"{package}(\[.*\])?\s*==\s*([\d.]+)", requirement)
        if match:
            return match.group(2)
    raise SetupError(f"The torch in {wheels} is not PyPI's CUDA build: it needs no {package}.")


def _pinned_torch():
    pins = (ROOT / "constraints.txt").read_text()
    return re.search(r"(?m)^torch==(\S+)", pins).group(1)


def _install(folder):
    print(f"Installing torch's CUDA build in {folder.parent}: 2 GB, once.", file=sys.stderr)
    # With three signs, a build such as 2.13.0+cpu does not match.
    _pip_install(f"torch==={_pinned_torch()}", folder)
    _pip_install(f"triton=={version_required_by_torch(folder, 'triton')}", folder)


def _pip_install(requirement, folder):
    """Install the one wheel. NVIDIA's own packages, which are gigabytes more, are not needed."""
    options = ["-qq", "--no-deps", "--no-cache-dir", f"--target={folder}"]
    command = [sys.executable, "-m", "pip", "install", *options, requirement]
    # pip unpacks in the temporary folder. There it is cleared with an abandoned draft.
    variables = {**os.environ, "TMPDIR": str(folder)}
    if subprocess.run(command, env=variables, stdout=sys.stderr).returncode != 0:
        raise SetupError(f"pip could not install {requirement}, which the simulated GPU needs.")
