"""The variables that each vendor's software must find when torch is imported."""

import os
from pathlib import Path

from loomtrain import vendors
from loomtrain.config import Config
from loomtrain.config.nxdt import NEURON_VARIABLES
from loomtrain.errors import UserError
from loomtrain.files import cache_root

_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_GAUDI_CACHE_MB = 65536


def variables(name: str, config: Config, compile_only: bool) -> dict[str, str]:
    """What the user has exported stands, except where it would change what is trained."""
    usual: dict[str, str] = {}
    needed: dict[str, str] = {}
    if name == "neuron":
        cache = _cache(name, config)
        usual = {"TORCH_NEURONX_NEFF_CACHE_DIR": f"{cache}/neff", "TORCH_NEURONX_HLO_CACHE_DIR": f"{cache}/hlo"}
        needed = {"TORCH_NEURONX_COMPILE_ONLY": str(int(compile_only))}
        if compile_only and not vendors.neuron_chips():
            usual["NEURON_PLATFORM_TARGET_OVERRIDE"] = vendors.instance_type().partition(".")[0]
    elif name == "hpu":
        usual = {"PT_HPU_RECIPE_CACHE_CONFIG": f"{_cache(name, config)},false,{_GAUDI_CACHE_MB}"}
        needed = {
            "PT_HPU_LAZY_MODE": "0",
            "PT_ENABLE_INT64_SUPPORT": "1",
            "PT_COMPILE_ONLY_MODE": str(int(compile_only)),
        }
    elif name == "tpu":
        usual = {"TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": _cache(name, config, "gs")}
        usual["TORCH_TPU_TIER2_COMPILATION_CACHE"] = "loomtrain"
    elif name == "xla":
        if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1" and not compile_only:
            raise UserError("Under neuron_parallel_compile nothing is computed. Use COMPILE=1, which starts it itself.")
        # NxDT's scripts export the two casts, and either would turn the fp32 master weights into bf16.
        needed = {"XLA_USE_BF16": "0", "XLA_DOWNCAST_BF16": "0", "XLA_DISABLE_FUNCTIONALIZATION": "0"}
        if vendors.on_neuron(name):
            usual = {"PJRT_DEVICE": "NEURON", "NEURON_COMPILE_CACHE_URL": _cache(name, config, "s3")}
        elif vendors.tpu_chips():
            usual = {"PJRT_DEVICE": "TPU", "XLA_PERSISTENT_CACHE_PATH": _cache(name, config)}
    if name != "auto" and vendors.on_neuron(name):
        usual |= _from_nxdt_keys(config) | (_EFA if vendors.has_efa() else {})
        needed["NEURON_CC_FLAGS"] = _compiler_flags(name, config)
    return {key: os.environ.get(key, value) for key, value in usual.items()} | needed


def _cache(name: str, config: Config, scheme: str = "") -> str:
    url = config.compiler_cache_url or str(cache_root() / "graphs" / name)
    if "://" not in url:
        Path(url).mkdir(parents=True, exist_ok=True)
    elif url.partition("://")[0] != scheme:
        also = f" or a {scheme}:// URL" if scheme else ""
        raise UserError(f"compiler_cache_url={url} is not a place that {name} can use. Give a shared folder{also}.")
    return url


def _from_nxdt_keys(config: Config) -> dict[str, str]:
    given = ((NEURON_VARIABLES.get(key), value) for key, value in (config.neuron or {}).items())
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in given if name}


def _compiler_flags(name: str, config: Config) -> str:
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    wanted = [str((config.neuron or {}).get("compiler_flags", ""))]
    if name == "xla":  # whose compiler would otherwise choose the types itself
        wanted += ["--auto-cast=none"] * ("--auto-cast" not in flags + wanted[0])
        wanted += ["--enable-mixed-precision-accumulation"] * (config.precision.type != "fp32")
    for flag in wanted:
        flags += f" {flag}" * (flag not in flags)
    return flags.strip()
