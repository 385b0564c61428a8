"""FlashAttention-3, in place of torch's own flash kernel. It has not been run on a GPU.

It is a separate package, for Hopper GPUs alone, and has no dropout. Since version 2.11, torch can
put it behind the operators that kernels/cuda.py calls, for the whole process.
"""

import logging
from functools import cache
from importlib.util import find_spec

import torch
from torch.nn import attention

logger = logging.getLogger(__name__)

_NAME = "FA3"  # in torch's registry
_MODULE = "flash_attn_interface"  # which torch imports
_HOPPER = 9  # the major compute capability


@cache
def is_available(gpu: torch.device) -> bool:
    major, _ = torch.cuda.get_device_capability(gpu)
    if major != _HOPPER or find_spec(_MODULE) is None:
        return False
    if not hasattr(attention, "restore_flash_attention_impl"):
        return False
    return _NAME in attention.list_flash_attention_impls()


def activate() -> None:
    """Use it from now on, unless its package is broken."""
    if attention.current_flash_attention_impl() == _NAME:
        return
    try:
        attention.activate_flash_attention_impl(_NAME)
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning(
            f"FlashAttention-3 cannot be loaded, so attention runs on torch's own kernel. "
            f"Build it again for torch {torch.__version__}, or uninstall it. The cause: {error}"
        )


def deactivate() -> None:
    if attention.current_flash_attention_impl() == _NAME:
        attention.restore_flash_attention_impl()
