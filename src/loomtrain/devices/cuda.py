"""A node's NVIDIA GPUs. Written from torch's documents; it has not been run on one."""

import os
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from loomtrain.config.schema import Optim
from loomtrain.devices.base import Device
from loomtrain.errors import UserError
from loomtrain.specs.chips import cuda_driver, detect
from loomtrain.specs.chips.datasheets import GB, GIB
from loomtrain.specs.devices import DEVICES
from loomtrain.utils.arithmetic import ceil_div

if TYPE_CHECKING:
    from loomtrain.devices.ranks.cuda import CudaRank

# torch reads either. The second is the only one that all of its supported releases obey.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_CUDA_12_BUILDS = "https://download.pytorch.org/whl/cu126"
_OWN_GPU_FIRST = "LOOMTRAIN_OWN_GPU_FIRST"  # set once CUDA_VISIBLE_DEVICES has been rotated
_INSTALL_APEX = (
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 "
    "pip install --no-build-isolation git+https://github.com/NVIDIA/apex"
)


class Cuda(Device):
    spec = DEVICES["cuda"]
    backend = "nccl"
    compile_note = "This needs one GPU of the kind that will train, however many ranks there are."

    def check_software(self) -> None:
        optim = self.config.model.optim
        if optim.name != "fused_adam" or find_spec("amp_C"):  # the module with apex's kernels
            return
        if find_spec("apex"):
            cause = (
                "here has no CUDA kernels; PyPI's package of that name is an unrelated web toolkit"
            )
        else:
            cause = "is not installed"
        raise UserError(
            f"model.optim.name=fused_adam needs NVIDIA's apex, and apex {cause}. Run:\n"
            f"  {_INSTALL_APEX}\n"
            f"Or set {adamw_in_place_of_fused_adam(optim)}, which is fused too."
        )

    def environment(self) -> dict[str, str]:
        """Let torch's allocator grow its segments.

        With fixed ones, each new length leaves gaps, until torch has reserved the whole GPU.
        """
        if any(name in os.environ for name in _ALLOCATOR_VARIABLES):
            return {}
        return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

    def count(self) -> int:
        import torch

        _refuse_old_driver()
        count = torch.cuda.device_count()  # asks NVML, so ranks can still be forked afterwards
        if count > 0:
            return count
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not torch.version.cuda:
            cause = "is built without it. Install a CUDA build"
        elif visible is None:
            cause = "finds no GPU. Check nvidia-smi"
        else:
            cause = (
                f"finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}. "
                "Unset that, or list GPUs that nvidia-smi shows, each once"
            )
        raise UserError(
            f"CUDA cannot be used: torch {torch.__version__} {cause}, "
            "or set trainer.accelerator=cpu."
        )

    def memory(self, local_ranks: int) -> int:
        """Return the size on the datasheet, which is what a plan for this GPU assumes.

        A GPU of "80 GB" has about 80 GiB. The difference is left to CUDA's context and to NCCL.
        """
        import torch

        total = torch.cuda.get_device_properties(0).total_memory
        return min(total, ceil_div(total, GIB) * GB)

    def claim(self, local_rank: int) -> None:
        if local_rank > 0 and _OWN_GPU_FIRST not in os.environ and not cuda_driver.has_started():
            self._put_own_gpu_first(local_rank)

    def init_method(self, default: str) -> str:
        self.claim(int(os.environ.get("LOCAL_RANK", 0)))
        return default

    def _put_own_gpu_first(self, local_rank: int) -> None:
        """Make this rank's GPU cuda:0, since a compiled graph is cached under its device's index.

        The others stay visible, so that NCCL can reach them directly.
        """
        count = self.count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            gpus = visible.split(",")[:count]
        else:
            gpus = [str(index) for index in range(count)]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[local_rank:] + gpus[:local_rank])
        os.environ[_OWN_GPU_FIRST] = "1"

    def setup(self, local_rank: int, local_ranks: int) -> "CudaRank":
        from loomtrain.devices.ranks.cuda import take_gpu

        gpu_index = 0 if _OWN_GPU_FIRST in os.environ else local_rank
        _refuse_old_gpu(gpu_index)
        return take_gpu(self.spec, local_rank, gpu_index, self.config.trainer.deterministic)


def cuda_is_present() -> bool:
    """Whether the machine has a GPU, usable or not. This imports torch."""
    if detect.gpus_are_hidden():
        return False
    import torch

    return torch.cuda.device_count() > 0 or detect.has_nvidia_gpu()


def _refuse_old_driver() -> None:
    """A driver runs any build of its own major version of CUDA, or of an earlier one."""
    import torch

    supported = cuda_driver.newest_cuda()
    if supported is None or torch.version.cuda is None:
        return
    major, minor = supported
    built_for_major, _, _ = torch.version.cuda.partition(".")
    if major >= int(built_for_major):
        return
    fix = "Update the driver."
    if major == 12:
        fix = f"Update the driver, or {_install_cuda_12_build()}"
    raise UserError(
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and this machine's "
        f"NVIDIA driver supports only CUDA {major}.{minor}. {fix}"
    )


def _refuse_old_gpu(index: int) -> None:
    import torch

    # They are named as in sm_90 and sm_100a.
    built_for = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    if not built_for:
        return
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(built_for):
        gpu_name = torch.cuda.get_device_name(index)
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {gpu_name}. "
            f"Use a later GPU, or {_install_cuda_12_build()}"
        )


def _install_cuda_12_build() -> str:
    import torch

    release, _, _build = torch.__version__.partition("+")
    return (
        "install torch's build for CUDA 12:\n"
        f"  pip install torch=={release}+cu126 --index-url {_CUDA_12_BUILDS}"
    )


def adamw_in_place_of_fused_adam(optim: Optim) -> str:
    """Return the overrides with which torch's AdamW makes the updates that apex's would."""
    if optim.weight_decay is None:  # adamw then decays by 0.01, and fused_adam does not decay
        return "model.optim.name=adamw model.optim.weight_decay=0"
    return "model.optim.name=adamw"
