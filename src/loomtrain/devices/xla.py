"""A node's chips of Trainium 1 or older TPUs, through torch-xla's lazy tensors.

It has been run on one rank of torch-xla's CPU device. Only a rank may import torch_xla, which
reads its rank from the environment at that moment.
"""

import os
import shutil
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from loomtrain.config.schema import CAPTURABLE_OPTIMIZERS
from loomtrain.devices import trainium
from loomtrain.devices.vendor import Vendor, unless_exported
from loomtrain.errors import UserError
from loomtrain.specs.chips import detect
from loomtrain.specs.chips.datasheets import TPUS, host_memory
from loomtrain.specs.devices import DEVICES
from loomtrain.specs.layout import Layout

if TYPE_CHECKING:
    from loomtrain.devices.ranks.xla import XlaRank

_INSTALL = "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"
_CACHE_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"
_ALLOWED_RANKS_ON_A_NODE = {"trn1": (1, 2, 8, 32), "trn2": (1, 4, 16, 64)}


class Xla(Vendor):
    spec = DEVICES["xla"]
    backend = "xla"

    @cached_property
    def on_neuron(self) -> bool:
        return detect.on_neuron(self.name)

    @cached_property
    def _tpu_cache(self) -> str:
        """The folder within which each rank has a cache of its own."""
        return os.environ.get(_CACHE_VARIABLE) or self.cache_location()

    def check_software(self) -> None:
        if self.on_neuron:
            trainium.check_software(self, native=False)
        else:
            self.require_package("torch-xla", _INSTALL)

        optimizer = self.config.model.optim.name
        if optimizer not in CAPTURABLE_OPTIMIZERS:
            raise UserError(
                f"model.optim.name={optimizer} would be recompiled at every step on XLA. "
                f"Use one of: {', '.join(CAPTURABLE_OPTIMIZERS)}."
            )
        strategy = self.config.distributed_strategy
        if strategy.zero1 and strategy.zero_stage == 3:
            raise UserError(
                "distributed_strategy.zero_stage=3 frees weights, which XLA's tensors cannot do. "
                "Use 2."
            )

    def environment(self) -> dict[str, str]:
        if _only_extracts_graphs() and not self.compile_only:
            raise UserError(
                "Under neuron_parallel_compile nothing is computed. "
                "Use COMPILE=1, which starts it itself."
            )
        # NxDT's scripts export the two casts. Either would turn the fp32 master weights into bf16.
        variables = {
            "XLA_USE_BF16": "0",
            "XLA_DOWNCAST_BF16": "0",
            "XLA_DISABLE_FUNCTIONALIZATION": "0",
        }
        if self.on_neuron:
            variables |= unless_exported(
                PJRT_DEVICE="NEURON", NEURON_COMPILE_CACHE_URL=self.cache_location("s3")
            )
            variables |= trainium.environment(self.config, native=False)
        elif detect.tpu_chips():
            variables |= unless_exported(PJRT_DEVICE="TPU")
            variables[_CACHE_VARIABLE] = self._tpu_cache
        return variables

    def count(self) -> int:
        if self.on_neuron:
            return trainium.count()
        tpu_chips = detect.tpu_chips()
        if tpu_chips:
            return len(tpu_chips)
        if _computes_on_the_cpu():
            return 1
        raise UserError(
            "XLA finds no Trainium or TPU. Set trainer.accelerator=cpu, or export PJRT_DEVICE=CPU."
        )

    def memory(self, local_ranks: int) -> int:
        tpu_chips = detect.tpu_chips()
        if tpu_chips:
            return TPUS[tpu_chips[0]].memory
        if self.on_neuron:
            return trainium.memory()
        return host_memory()

    def warmup_wrapper(self) -> list[str]:
        if not self.on_neuron or _only_extracts_graphs():
            return []
        program = shutil.which("neuron_parallel_compile")
        if program is None:
            raise UserError(
                "neuron_parallel_compile is not on PATH. "
                "Activate the environment that has torch-neuronx."
            )
        return [program]

    def prepare_node(self, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        if layout.world_size > 1 and _computes_on_the_cpu():
            raise UserError(
                "XLA's collectives give wrong sums on a CPU. "
                "Use one rank, or trainer.accelerator=cpu."
            )
        allowed = _ALLOWED_RANKS_ON_A_NODE.get(detect.trainium_generation())
        if allowed is not None and local_ranks not in allowed:
            raise UserError(
                f"Neuron cannot run {local_ranks} ranks on a node. "
                f"Set trainer.devices to any of {allowed}"
            )
        chips = len(detect.tpu_chips())
        if chips and _takes_whole_slice(layout.world_size) and local_ranks != chips:
            raise UserError(
                f"torch-xla needs a rank on each of this host's {chips} TPUs, or else one rank in "
                f"all. Set trainer.devices={chips}."
            )
        # Only if this is set does torch-xla read the ranks' variables.
        os.environ.setdefault("TORCHELASTIC_RUN_ID", "loomtrain")

    def init_method(self, default: str) -> str:
        if self.on_neuron:
            import_module("torch_neuronx")
        import_module("torch_xla.distributed.xla_backend")  # registers the back end
        if not detect.tpu_chips():
            return default
        from loomtrain.launch.rendezvous import XLA_URL

        _require_all_hosts()
        return XLA_URL

    def setup(self, local_rank: int, local_ranks: int) -> "XlaRank":
        from loomtrain.devices.ranks.xla import take_xla_device

        if detect.tpu_chips():
            # torch-xla writes its cache without a lock, and deletes the files that it cannot read.
            rank = os.environ.get("RANK", "0")
            os.environ[_CACHE_VARIABLE] = f"{self._tpu_cache}/rank-{rank}"
        return take_xla_device(self.spec, local_rank, self._bf16_flops())

    def _bf16_flops(self) -> float | None:
        """Return the vendor's figure for one rank, or None on the CPU."""
        if _computes_on_the_cpu():
            return None
        if self.on_neuron:
            return trainium.peak_flops()
        generation = detect.tpu_chips()[0]
        return TPUS[generation].bf16_flops


def _takes_whole_slice(ranks: int) -> bool:
    """Whether libtpu will wait for a process on every chip. A user may describe a part instead."""
    return ranks > 1 and "TPU_PROCESS_BOUNDS" not in os.environ


def _require_all_hosts() -> None:
    """Refuse a job on some of a slice's hosts. Only torch-xla can count them, and so a rank."""
    ranks = int(os.environ["WORLD_SIZE"])
    if not _takes_whole_slice(ranks):
        return
    nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    # This is private, but it cannot move: 2.9 is the last release of torch-xla.
    hosts = import_module("torch_xla._internal.tpu").num_tpu_workers()
    if hosts != nodes:
        raise UserError(
            f"This TPU slice has {hosts} hosts, and this job has {nodes}. torch-xla would wait for "
            "the others, so start the job on all of them, with NNODES, NODE_RANK and MASTER_ADDR."
        )


def _only_extracts_graphs() -> bool:
    """Whether this process runs under neuron_parallel_compile."""
    return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1"


def _computes_on_the_cpu() -> bool:
    return os.environ.get("PJRT_DEVICE") == "CPU"
