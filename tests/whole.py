"""Tensors gathered from all ranks."""

import math

import torch


def joined(run, pieces):
    """Whole tensors, of which every element was given exactly once."""
    whole = {}
    for of_rank in run.mesh.hosts.collect(
        [(each.name, each.shape, each.box, each.tensor.numpy().copy()) for each in pieces]
    ):
        for name, shape, box, values in of_rank:
            tensor = whole.setdefault(name, torch.full(shape, math.nan))
            assert tensor[box].isnan().all()
            tensor[box] = torch.from_numpy(values)
    assert not any(tensor.isnan().any() for tensor in whole.values())
    return whole
