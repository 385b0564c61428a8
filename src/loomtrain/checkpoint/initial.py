"""First weights. Each block of rows has a random stream of its own, so a piece is the same in every layout."""

import math

import numpy as np
import torch

from loomtrain import streams
from loomtrain.architecture import Architecture
from loomtrain.parallel.shards import Piece

_BLOCK = 1 << 16  # elements, in whole rows


def draw(piece: Piece, seed: int, architecture: Architecture) -> None:
    if len(piece.shape) == 1 or piece.name.endswith("lora_b"):
        piece.tensor.fill_(piece.name.endswith("weight"))  # a norm's
        return
    scaled = (
        architecture.scaled_init
        and piece.name.startswith("blocks.")
        and piece.name.endswith(("output.weight", "down.weight"))
    )
    std = np.float32(architecture.init_std / (math.sqrt(2 * architecture.layers) if scaled else 1))
    (rows, columns), width = piece.box, piece.shape[1]
    height = max(1, _BLOCK // width)
    for top in range(rows.start // height * height, rows.stop, height):
        random = streams.stream(seed, piece.name, top)
        if piece.name.endswith("lora_a"):  # Kaiming-uniform, as torch starts a linear layer
            block = random.uniform(-1, 1, (height, width)).astype(np.float32) * np.float32(width**-0.5)
        else:
            block = random.standard_normal((height, width), np.float32) * std
        first, stop = max(top, rows.start), min(top + height, rows.stop)
        piece.tensor[first - rows.start : stop - rows.start] = torch.from_numpy(
            block[first - top : stop - top, columns]
        )
