"""Megatron's indexed data."""

import struct
from pathlib import Path

import numpy as np


def write_indexed(prefix, documents):
    """Write documents of 16-bit tokens in Megatron's format."""
    count = len(documents)
    lengths = np.array([len(document) for document in documents], "<i4")
    byte_offsets = 2 * (lengths.cumsum() - lengths)
    parts = [
        b"MMIDIDX\0\0",
        struct.pack("<QBQQ", 1, 8, count, count + 1),  # the version, the dtype and two lengths
        lengths.tobytes(),
        byte_offsets.astype("<i8").tobytes(),
        np.arange(count + 1, dtype="<i8").tobytes(),
    ]
    Path(f"{prefix}.idx").write_bytes(b"".join(parts))
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype("<u2").tobytes())
