"""Expert parallelism: data-parallel ranks hold different experts, and tokens travel to theirs."""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from loomtrain.collectives.group import Group
from loomtrain.data.transfer import to_device
from loomtrain.models.context import ExpertParallel, RunExperts
from loomtrain.models.expert_rows import ExpertRows
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.tokens import GroupOfTokens, with_gradient


def all_to_all(group: Group, sent: list[int], received: list[int], rows: Tensor) -> Tensor:
    """Send `sent[i]` consecutive rows to rank i, and return the `received[i]` rows from each."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    if not _is_fake(rows):  # a run on fake tensors has no other ranks
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group.handle)
    return result


class AllToAllExperts(ExpertParallel):
    """A token goes only to the ranks of its experts.

    The host must then wait for the numbers of tokens, once in each layer.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.group = mesh.ep

    def run(
        self, local_experts: RunExperts, experts: int, x: Tensor, weights: Tensor, choices: Tensor
    ) -> Tensor:
        by_expert = ExpertRows(choices)  # so the rows for each rank lie together too
        experts_per_rank = experts // self.group.size
        sent, received = self._count_rows(rank_of_choice=choices // experts_per_rank)
        dispatch = partial(all_to_all, self.group, sent, received)
        combine = partial(all_to_all, self.group, received, sent)

        local_choices = choices % experts_per_rank  # as the receiving rank numbers its experts
        routes = torch.stack([weights.flatten(), local_choices.flatten()], dim=1)
        routes = routes.index_select(0, by_expert.choice_of_row)
        routes = with_gradient(routes, forward=dispatch, backward=combine)
        weights, choices = routes.chunk(2, dim=1)  # both (received rows, 1)
        rows = with_gradient(by_expert.spread(x), forward=dispatch, backward=combine)

        rows = local_experts(rows, weights, choices.detach().long())
        rows = with_gradient(rows, forward=combine, backward=dispatch)
        return by_expert.collect(rows)

    def _count_rows(self, rank_of_choice: Tensor) -> tuple[list[int], list[int]]:
        """Return how many rows this rank sends to each rank, and how many it receives from each."""
        ranks = self.group.size
        goes_to = rank_of_choice[..., None] == torch.arange(ranks, device=rank_of_choice.device)
        to_send = goes_to.sum(dim=(0, 1))
        if _is_fake(to_send) or to_send.is_meta:
            # A run that is only traced has no values, so it assumes even shares.
            shares = np.array_split(range(rank_of_choice.numel()), ranks)
            even = [len(share) for share in shares]
            return even, even

        one_for_each = [1] * ranks
        to_receive = all_to_all(self.group, one_for_each, one_for_each, to_send)
        sent, received = torch.stack([to_send, to_receive]).tolist()  # one wait for both
        return sent, received


class AllGatherExperts(GroupOfTokens, ExpertParallel):
    """For static shapes: every rank gets all tokens, and the ranks' results are summed."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, mesh.ep)

    def run(
        self, local_experts: RunExperts, experts: int, x: Tensor, weights: Tensor, choices: Tensor
    ) -> Tensor:
        # As data and not as a constant, so that all ranks run one graph.
        first_expert = to_device(np.array([experts // self.size * self.rank]), x.device)
        routes = self.all_gather(torch.cat([weights, choices], dim=1))
        weights, choices = routes.chunk(2, dim=1)
        x = self.all_gather(x)
        x = local_experts(x, weights, choices.detach().long() - first_expert)
        return self.reduce_scatter(x)


def _is_fake(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor
