"""First weights. Each block of rows has a random stream of its own, so a piece is the same in every layout."""

import numpy as np
import torch

from loomtrain import streams
from loomtrain.parallel.shards import Piece

_BLOCK = 1 << 16  # elements, in whole rows


def draw(piece: Piece, seed: int, std: float) -> None:
    if len(piece.shape) == 1:
        piece.tensor.fill_(0 if piece.name.endswith("bias") else 1)
        return
    (rows, columns), width = piece.box, piece.shape[1]
    height = max(1, _BLOCK // width)
    for top in range(rows.start // height * height, rows.stop, height):
        block = streams.stream(seed, piece.name, top).standard_normal((height, width), np.float32) * np.float32(std)
        first, stop = max(top, rows.start), min(top + height, rows.stop)
        piece.tensor[first - rows.start : stop - rows.start] = torch.from_numpy(
            block[first - top : stop - top, columns]
        )
