"""Tensors gathered from all ranks."""

import math

import torch


def joined(run, chunks):
    """Join all ranks' chunks into whole tensors, and check that each element was given once."""
    local_pieces = [
        (chunk.name, chunk.shape, chunk.slices, chunk.tensor.float().cpu().numpy().copy())
        for chunk in chunks
    ]
    whole = {}
    for pieces in run.mesh.object_group.all_gather_object(local_pieces):
        for name, shape, slices, values in pieces:
            tensor = whole.setdefault(name, torch.full(shape, math.nan))
            assert tensor[slices].isnan().all(), f"a part of {name} was given twice"
            tensor[slices] = torch.from_numpy(values)
    for name, tensor in whole.items():
        assert not tensor.isnan().any(), f"a part of {name} was not given"
    return whole
