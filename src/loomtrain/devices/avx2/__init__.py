"""x86 CPUs, with an attention kernel of our own for fp32.

Torch's holds every score under dropout, pads ragged sequences, and computes much of what a causal mask hides.
"""

import sys
from collections.abc import Sequence
from functools import cache, partial
from subprocess import CalledProcessError

import torch
from torch import Tensor

from loomtrain import console
from loomtrain.devices.avx2.attention import Blockwise, library
from loomtrain.devices.cpu import Cpu
from loomtrain.layout import Grid
from loomtrain.operations import Attend


@cache
def usable() -> bool:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        library()
    except (OSError, CalledProcessError) as error:
        reason = error.stderr.strip().partition("\n")[0] if isinstance(error, CalledProcessError) else error
        console.say(
            f"The attention kernel was not built, so torch's slower one is used: {reason}\n"
            "Install g++, or set compile.cpu_attention=false."
        )
        return False
    return True


class Avx2Cpu(Cpu):
    def attention(self, lengths: Sequence[int], causal: bool, grid: Grid | None = None) -> Attend:
        ours, torchs = Blockwise(lengths, causal), cache(partial(super().attention, lengths, causal, grid))
        wider = torch.backends.cpu.get_cpu_capability() == "AVX512"  # which torch's fused kernel uses, and ours not

        def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
            suits = query.dtype == torch.float32 and (dropout or not wider)
            return (ours if suits else torchs())(query, key, value, dropout)

        return attend
