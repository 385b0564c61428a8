"""Runs a schedule. One device is a pipeline of one stage."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.schedule import Pass, schedule

# From a stage, a micro-batch and the stage before's result: this stage's. The last stage's result is the loss.
Forward = Callable[[int, int, Tensor | None], Tensor]


def run_pipeline(mesh: Mesh, micro_batches: int, forward: Forward, blank: Callable[[int], Tensor]) -> None:
    """Forward passes, and backward ones where gradients are on. `blank` makes room for a micro-batch's activations."""
    layout, training = mesh.layout, torch.is_grad_enabled()
    alive: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
    incoming: dict[Pass, tuple[dist.Work | None, Tensor]] = {}
    outgoing: dict[Pass | None, Tensor] = {}
    sending: dict[bool, dist.Work | None] = {}  # one in each direction at most, so results do not pile up

    def compute(work: Pass) -> None:
        transfer, received = incoming.pop(work, (None, None))
        _wait(transfer)
        if work.backward:
            start, end = alive.pop((work.stage, work.micro_batch))
            end.backward(received)
            mesh.device.cut()
            if start is not None and start.grad is not None:
                outgoing[work] = start.grad
            return
        end = forward(work.stage, work.micro_batch, None if received is None else received.requires_grad_(training))
        if training:
            alive[work.stage, work.micro_batch] = received, end
        if work.stage < layout.stages - 1:
            outgoing[work] = end.detach()
        elif not training:
            mesh.device.cut()

    for action, work in schedule(layout.pp, layout.chunks, micro_batches, training)[mesh.pipeline.index]:
        source = work.source(layout.stages)
        if action == "compute":
            compute(work)
        elif action == "send":
            _wait(sending.get(work.backward))
            peer = mesh.pipeline.ranks[work.stage % layout.pp]
            sending[work.backward] = _send(mesh, outgoing.pop(source).contiguous(), peer)
        elif source is not None:
            buffer = blank(work.micro_batch)
            incoming[work] = _receive(mesh, buffer, mesh.pipeline.ranks[source.stage % layout.pp]), buffer
    for transfer in sending.values():
        _wait(transfer)


def _send(mesh: Mesh, tensor: Tensor, peer: int) -> dist.Work | None:
    if not mesh.device.portable:
        return dist.isend(tensor, peer)
    _sum_with(mesh, tensor.clone(), peer)
    return None


def _receive(mesh: Mesh, buffer: Tensor, peer: int) -> dist.Work | None:
    if not mesh.device.portable:
        return dist.irecv(buffer, peer)
    _sum_with(mesh, buffer.zero_(), peer)
    return None


def _sum_with(mesh: Mesh, tensor: Tensor, peer: int) -> None:
    """A transfer as a sum with zeros. It is a graph of its own, since both ranks must load the same one."""
    mesh.device.cut()
    mesh.neighbours[peer].sum_(tensor)
    mesh.device.cut()


def _wait(transfer: dist.Work | None) -> None:
    if transfer is not None:
        transfer.wait()
