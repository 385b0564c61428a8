"""Weight initialization. Each block of rows has its own random stream, so a weight is the same in every layout."""

import math

import numpy as np
import torch

from loomtrain.families.architecture import Architecture
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils.rng import seeded_rng

_BLOCK = 1 << 16  # elements, in whole rows


def init_weights(chunk: TensorChunk, seed: int, architecture: Architecture) -> None:
    if len(chunk.shape) == 1 or chunk.name.endswith("lora_b"):
        chunk.tensor.fill_(chunk.name.endswith("weight"))  # a norm's
        return
    into_residual = chunk.name.startswith("blocks.") and chunk.name.endswith(("output.weight", "down.weight"))
    scaled = architecture.scaled_init and into_residual
    std = np.float32(architecture.init_std / (math.sqrt(2 * architecture.layers) if scaled else 1))
    (rows, columns), width = chunk.slices, chunk.shape[1]
    height = max(1, _BLOCK // width)
    for top in range(rows.start // height * height, rows.stop, height):
        random = seeded_rng(seed, chunk.name, top)
        if chunk.name.endswith("lora_a"):  # Kaiming-uniform, as torch starts a linear layer
            block = random.uniform(-1, 1, (height, width)).astype(np.float32) * np.float32(width**-0.5)
        else:
            block = random.standard_normal((height, width), np.float32) * std
        first, stop = max(top, rows.start), min(top + height, rows.stop)
        values = torch.from_numpy(block[first - top : stop - top, columns])
        chunk.tensor[first - rows.start : stop - rows.start] = values
