"""What is known of each kind of hardware, from the vendors' documents."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: int  # bytes for one rank
    ranks_per_node: int


_GB, _GIB = 10**9, 2**30
HARDWARE = {
    each.name: each
    for each in (
        Hardware("trn1", 16 * _GIB, 32),
        Hardware("trn2", 24 * _GIB, 64),
        Hardware("a100", 80 * _GB, 8),
        Hardware("h100", 80 * _GB, 8),
        Hardware("h200", 141 * _GB, 8),
        Hardware("gaudi2", 96 * _GB, 8),
        Hardware("gaudi3", 128 * _GB, 8),
        Hardware("v5e", 16 * _GIB, 8),
        Hardware("v5p", 95 * _GIB, 4),
        Hardware("v6e", 32 * _GIB, 8),
    )
}
# For one rank: bytes, and dense bf16 FLOP/s.
TPUS = {
    "v4": (32 * _GIB, 275e12),
    "v5e": (16 * _GIB, 197e12),
    "v5p": (95 * _GIB, 459e12),
    "v6e": (32 * _GIB, 918e12),
    "v7": (96 * _GIB, 1153.5e12),
}
