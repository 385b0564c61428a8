"""How much memory a rank has and how fast it works, for `plan`.

docs/architecture.md names the sources.
"""

from dataclasses import dataclass

from loomtrain.specs.chips.datasheets import GAUDIS, GB, GPU_FLOPS, TPUS, TRAINIUMS, Chip

# The shares of a vendor's figures that training reaches. They are the same for every accelerator.
_MATMUL_SHARE = 0.55
_ATTENTION_SHARE = 0.3
_MEMORY_SHARE = 0.7
_LINK_SHARE = 0.6


@dataclass(frozen=True)
class Rates:
    """What one rank sustains in a second, with all ranks at work."""

    matmul: float  # FLOPs
    attention: float  # FLOPs, counted as the model's FLOPs for a step count them
    memory: float  # bytes read or written
    within_node: float  # bytes sent
    between_nodes: float  # bytes sent


@dataclass(frozen=True)
class Hardware:
    """The machines that a plan is for, as one rank sees them."""

    name: str  # "cpu", or a key of ACCELERATORS
    memory: int  # bytes for one rank
    ranks_per_node: int
    rates: Rates
    peak_flops: float | None = None  # the vendor's, in bf16
    portable: bool = False  # whether it trains in portable mode
    on_xla: bool = False
    host_seconds_per_block: float | None = None  # Python's, uncompiled, if doctor has timed it

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def is_gpu(self) -> bool:
        return not self.is_cpu and not self.portable

    @property
    def is_tpu(self) -> bool:
        return self.name in TPUS


@dataclass(frozen=True)
class Accelerator:
    """A vendor's figures for one chip. Rates are bytes a second, and a link's is for one way."""

    chip: Chip
    memory_rate: float
    within_node: float
    between_nodes: float
    fp32_slowdown: float = 4
    chips_per_node: int = 8
    ranks_per_chip: int = 1
    portable: bool = True

    @property
    def ranks_per_node(self) -> int:
        return self.chips_per_node * self.ranks_per_chip

    @property
    def memory_per_rank(self) -> int:
        return self.chip.memory // self.ranks_per_chip

    @property
    def bf16_flops_per_rank(self) -> float:
        return self.chip.bf16_flops / self.ranks_per_chip

    def rates(self, bf16: bool) -> Rates:
        """Return what one rank reaches in training."""
        flops = self.chip.bf16_flops
        if not bf16:
            flops /= self.fp32_slowdown
        return Rates(
            matmul=_MATMUL_SHARE * flops / self.ranks_per_chip,
            attention=_ATTENTION_SHARE * flops / self.ranks_per_chip,
            memory=_MEMORY_SHARE * self.memory_rate / self.ranks_per_chip,
            within_node=_LINK_SHARE * self.within_node / self.ranks_per_chip,
            between_nodes=_LINK_SHARE * self.between_nodes / self.ranks_per_chip,
        )


ACCELERATORS = {
    "trn1": Accelerator(
        TRAINIUMS["trn1"],
        memory_rate=820e9,
        within_node=192e9,
        between_nodes=6.25e9,
        chips_per_node=16,
        ranks_per_chip=2,
    ),
    "trn2": Accelerator(
        TRAINIUMS["trn2"],
        memory_rate=2900e9,
        within_node=512e9,
        between_nodes=25e9,
        chips_per_node=16,
        ranks_per_chip=4,
    ),
    "a100": Accelerator(
        Chip(80 * GB, GPU_FLOPS["A100"]),
        memory_rate=2039e9,
        within_node=300e9,
        between_nodes=25e9,
        fp32_slowdown=16,
        portable=False,
    ),
    "h100": Accelerator(
        Chip(80 * GB, GPU_FLOPS["H100"]),
        memory_rate=3350e9,
        within_node=450e9,
        between_nodes=50e9,
        fp32_slowdown=15,
        portable=False,
    ),
    "h200": Accelerator(
        Chip(141 * GB, GPU_FLOPS["H200"]),
        memory_rate=4800e9,
        within_node=450e9,
        between_nodes=50e9,
        fp32_slowdown=15,
        portable=False,
    ),
    "gaudi2": Accelerator(
        GAUDIS["gaudi2"], memory_rate=2450e9, within_node=262e9, between_nodes=37.5e9
    ),
    "gaudi3": Accelerator(
        GAUDIS["gaudi3"], memory_rate=3700e9, within_node=525e9, between_nodes=75e9
    ),
    # The links between a slice's chips do not end at a host.
    "v5e": Accelerator(TPUS["v5e"], memory_rate=800e9, within_node=200e9, between_nodes=200e9),
    "v5p": Accelerator(
        TPUS["v5p"], memory_rate=2765e9, within_node=600e9, between_nodes=600e9, chips_per_node=4
    ),
    "v6e": Accelerator(TPUS["v6e"], memory_rate=1600e9, within_node=400e9, between_nodes=400e9),
}


def typical_cpu(memory: int, ranks_per_node: int, bf16: bool) -> Hardware:
    """Return one core of a recent server for each rank, and 10 Gbit/s for each node.

    Only the ratios between these figures decide a layout.
    """
    rates = Rates(
        matmul=200e9 if bf16 else 80e9,
        attention=80e9 if bf16 else 50e9,
        memory=25e9,
        within_node=4e9,
        between_nodes=1.25e9 / ranks_per_node,
    )
    return Hardware("cpu", memory, ranks_per_node, rates)
