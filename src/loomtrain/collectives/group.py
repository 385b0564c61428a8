"""A group of ranks, with the collectives that are the same on every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from loomtrain.errors import RunError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    ranks: list[int]  # global
    rank: int  # of this process, within the group
    handle: Any = None  # torch's process group; None is the default one

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, op, group=self.handle)
        return tensor

    # The rest send Python objects, and need a gloo group or a StoreGroup.

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Only the first rank gets the others' values."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, self.ranks[0], group=self.handle)
        return values

    def broadcast_object(self, compute: Callable[[], T]) -> T:
        """Only the first rank calls `compute`."""
        value: list[Any] = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(value, self.ranks[0], group=self.handle)
        return value[0]

    def all_succeed(self, action: Callable[[], T]) -> T:
        """Every rank calls `action`. If one meets an error that a user can cause, all of them raise it."""
        result: Any = None
        try:
            result, error = action(), None
        except (UserError, RunError, OSError) as raised:
            error = raised
        errors = self.gather_object(error)
        if first := self.broadcast_object(lambda: next(filter(None, errors), None)):
            raise error or first
        return result


ALONE = Group([0], 0)
