"""A group of ranks, with the collectives that are the same on every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from loomtrain.errors import RunError, UserError

T = TypeVar("T")

# The errors that a user can cause. All ranks raise these together, so that none is left waiting.
_SHARED_ERRORS = (UserError, RunError, OSError)


@dataclass(frozen=True)
class Group:
    """Some of the job's ranks, as one of them sees them. All must call a method together."""

    ranks: list[int]  # their numbers in the whole job
    rank: int  # this process's place in `ranks`
    handle: Any = None  # torch's process group; None is the default one

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce the tensor in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, op, group=self.handle)
        return tensor

    # The rest send Python objects, which takes a StoreGroup if there are several ranks. torch's own
    # collectives of objects are not used, since they unpickle whatever arrives.

    def gather_object(self, value: T) -> list[T]:
        """Return all ranks' values on the first rank. What the others get means nothing."""
        self._require_one_rank()
        return [value]

    def all_gather_object(self, value: T) -> list[T]:
        """Return all ranks' values on every rank."""
        return self._broadcast(self.gather_object(value))

    def on_first_rank(self, compute: Callable[[], T]) -> T:
        """Call `compute` on the first rank only, and return its result on every rank.

        If it meets an error that a user can cause, every rank raises that.
        """
        outcome = _attempt(compute) if self.rank == 0 else None
        result, error = self._broadcast(outcome)
        if error is not None:
            raise error
        return result

    def all_succeed(self, action: Callable[[], T]) -> T:
        """Call `action` on every rank, and return this rank's result.

        If one meets an error that a user can cause, every rank raises its own or else the first.
        """
        result, own_error = _attempt(action)
        errors = [error for error in self.gather_object(own_error) if error is not None]
        first_error = self._broadcast(errors[0] if errors else None)
        if own_error is not None:
            raise own_error
        if first_error is not None:
            raise first_error
        return result

    def _broadcast(self, value: Any) -> Any:
        """Return the first rank's value on every rank."""
        self._require_one_rank()
        return value

    def _require_one_rank(self) -> None:
        if self.size > 1:
            raise NotImplementedError(
                "Python objects go through a StoreGroup, such as `mesh.object_group`."
            )


def wait_for(*works: dist.Work) -> None:
    """Wait for collectives or transfers that have been started."""
    for work in works:
        work.wait()


def _attempt(action: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Return the action's result and None, or else None and its error."""
    try:
        return action(), None
    except _SHARED_ERRORS as error:
        return None, error


ALONE = Group(ranks=[0], rank=0)
