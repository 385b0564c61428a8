"""Building the one library that takes the place of all of NVIDIA's.

native/ has the functions that matter. Every other function that torch or Triton may look for gets
a generated stub.
"""

import hashlib
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

from simulated_gpu.install import SetupError, made_once, version_required_by_torch

NATIVE = Path(__file__).with_name("native")
LIBRARY = "libsimulated_gpu.so"

_NVIDIA_LIBRARY = r"lib(?:cu|nv|nccl)[\w-]*\.so[.\d]*"
_NVIDIA_FUNCTION = r"(?:_*cu[A-Za-z]|nv[A-Za-z]|nccl|_Z\w*nvshmem)\w*"
_OPENED_BY_NAME = {"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"}

# A stub counts as a launch, or does nothing, or else ends the process with its name.
_LAUNCHES = re.compile(r"cublas.*([Gg]emm|gemv|[Dd]ot).*|cublasLtMatmul|cudnnBackendExecute")
_HARMLESS = re.compile(
    r"""
    (cublas|cudnn|cupti|nvrtc|nvml).*
    | __cuda(Register|Unregister|Init).*
    | (cuda|cu)(FuncSetAttribute|FuncSetCacheConfig|KernelSetAttribute.*|ModuleUnload)
    | cuda(StreamDestroy|ThreadExchangeStreamCaptureMode|Profiler.*|DeviceGetPCIBusId)
    | cu(CtxSetCurrent|MemSetAccess|TensorMapEncode.*)
    | ncclCommFinalize
    """,
    re.VERBOSE,
)


def library_folder(wheels):
    """Return a folder that has the library under each of NVIDIA's names, built on first use."""
    digest = hashlib.sha256(wheels.name.encode())
    for path in [Path(__file__), *sorted(NATIVE.iterdir())]:
        digest.update(path.read_bytes())
    folder = wheels.with_name(f"library-{digest.hexdigest()[:12]}")
    return made_once(folder, partial(_build, wheels))


def check_tools():
    for program in ("g++", "nm", "readelf"):
        if not shutil.which(program):
            raise SetupError(f"The simulated GPU needs {program}. Install g++ and binutils.")


def _build(wheels, folder):
    headers = wheels / "triton/backends/nvidia/include"
    torch_libraries = sorted((wheels / "torch/lib").glob("*.so"))
    options = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-isystem", headers]
    sources = sorted(NATIVE.glob("*.cpp"))
    _run("g++", "-c", *options, *_version_macros(wheels), *sources, cwd=folder)
    objects = sorted(folder.glob("*.o"))

    imports = _run("nm", "--dynamic", "--undefined-only", *torch_libraries)
    wanted = set(re.findall(rf" [Uw] ({_NVIDIA_FUNCTION})", imports))
    wanted |= _functions_found_by_name(wheels, headers)
    written = set(re.findall(r" T (\w+)", _run("nm", *objects)))
    (folder / "stubs.c").write_text(_stubs(wanted - written))

    # The loader wants each version that torch names to exist, and then takes any symbol for it.
    versions = set(re.findall(rf" [Uw] {_NVIDIA_FUNCTION}@(\S+)", imports))
    (folder / "versions").write_text("".join(f"{version} {{}};\n" for version in sorted(versions)))
    linking = ["-shared", "-fPIC", "-pthread", "-Wl,--version-script=versions", "-Wl,-Bsymbolic"]
    _run("g++", *linking, *objects, "-x", "c", "stubs.c", "-ldl", "-o", LIBRARY, cwd=folder)

    dependencies = _run("readelf", "--dynamic", *torch_libraries)
    for name in _OPENED_BY_NAME.union(re.findall(rf"\[({_NVIDIA_LIBRARY})\]", dependencies)):
        (folder / name).symlink_to(LIBRARY)


def _version_macros(wheels):
    """Make the library claim the versions that the wheel was built with, as each encodes them."""
    cuda_major, cuda_minor, *_ = _version_parts(wheels, "cuda-toolkit")
    macros = [f"-DWHEEL_CUDA_VERSION={cuda_major * 1000 + cuda_minor * 10}"]
    for library in ("cudnn", "nccl"):
        major, minor, patch, *_ = _version_parts(wheels, rf"nvidia-{library}-cu\d+")
        macros.append(f"-DWHEEL_{library.upper()}_VERSION={major * 10000 + minor * 100 + patch}")
    return macros


def _version_parts(wheels, package):
    return [int(part) for part in version_required_by_torch(wheels, package).split(".")]


def _functions_found_by_name(wheels, headers):
    """Return the functions of the driver, NVML and NVRTC, which are looked up at run time."""
    driver = set(re.findall(r"CUDAAPI (cu\w+)\(", (headers / "cuda.h").read_text()))
    names_in_torch = (wheels / "torch/lib/libc10_cuda.so").read_bytes().decode("latin-1")
    nvml = {"nvmlInit", "nvmlShutdown", *re.findall(r"\0(nvml[A-Z]\w+)(?=\0)", names_in_torch)}
    return driver | {f"{name}_v2" for name in driver} | nvml


def _stubs(names):
    lines = ["void simulator_launch(void);", "void simulator_missing(const char*);"]
    for name in sorted(names):
        if _LAUNCHES.fullmatch(name):
            body = "simulator_launch();"
        elif _HARMLESS.fullmatch(name):
            body = ""
        else:
            body = f'simulator_missing("{name}");'
        lines.append(f"long {name}(void) {{ {body} return 0; }}")
    return "\n".join(lines) + "\n"


def _run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode != 0:
        raise SetupError(f"{command[0]} failed to build the simulated GPU:\n{result.stderr}")
    return result.stdout
