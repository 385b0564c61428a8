"""Collectives of Python objects through the job's key-value store.

A gloo group would connect every rank to every other, which takes two sockets for each peer and fails on large clusters.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from loomtrain.collectives.group import Group

T = TypeVar("T")

_PART = 1 << 22  # bytes: the store refuses a value above 8 MB


@dataclass(frozen=True)
class StoreGroup(Group):
    """`handle` is a store. Only one thread may use a group, since waiting blocks its connection."""

    _calls: Iterator[int] = field(default_factory=count, compare=False)

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Tensor:
        raise NotImplementedError("Tensors go through the device's groups.")

    def subgroup(self, name: str, ranks: list[int]) -> "StoreGroup":
        """On the same connection. Only those ranks need to call it."""
        store = dist.PrefixStore(f"{name}-{ranks[0]}", self.handle)
        return StoreGroup(ranks, ranks.index(self.ranks[self.rank]), store)

    def all_gather_object(self, value: T) -> list[T]:
        return self._broadcast(self.gather_object(value))

    def gather_object(self, value: T) -> list[T]:
        """A value of None is not sent, so a gather in which few ranks have something to say costs little."""
        call, values = next(self._calls), [value] + [None] * (self.size - 1)
        if self.rank:
            if value is not None:
                self._put(f"{call}/{self.handle.add(f'{call}/sent', 1)}", (self.rank, value))
            self._arrive(call)
        elif self.size > 1:
            self._await_others(call)
            keys = [f"{call}/{number + 1}" for number in range(self.handle.add(f"{call}/sent", 0))]
            for rank, sent in self._get(keys, delete=True):
                values[rank] = sent
            self.handle.delete_key(f"{call}/sent")
        return values  # type: ignore[return-value]

    def _broadcast(self, value: Any) -> Any:
        """The first rank waits until all have the value: it may hold the store, and be about to exit."""
        if self.size == 1:
            return value
        call = next(self._calls)
        if self.rank:
            [value] = self._get([f"{call}"], delete=False)
            self._arrive(call)
            return value
        keys = self._put(f"{call}", value)
        self._await_others(call)
        for key in keys:
            self.handle.delete_key(key)
        return value

    def _arrive(self, call: int) -> None:
        if self.handle.add(f"{call}/arrived", 1) == self.size - 1:
            self.handle.set(f"{call}/all", b".")

    def _await_others(self, call: int) -> None:
        self.handle.wait([f"{call}/all"])
        for name in ("arrived", "all"):
            self.handle.delete_key(f"{call}/{name}")

    def _put(self, key: str, value: Any) -> list[str]:
        """The value of `key` is the number of further parts, and the first part."""
        content = pickle.dumps(value)
        rest = {f"{key}+{at // _PART}": content[at : at + _PART] for at in range(_PART, len(content), _PART)}
        parts = rest | {key: len(rest).to_bytes(4) + content[:_PART]}
        for name, part in parts.items():
            self.handle.set(name, part)
        return list(parts)

    def _get(self, keys: list[str], delete: bool) -> list[Any]:
        values = []
        for key, first in zip(keys, self.handle.multi_get(keys) if keys else (), strict=True):
            rest = [f"{key}+{part + 1}" for part in range(int.from_bytes(first[:4]))]
            values.append(pickle.loads(b"".join([first[4:], *map(self.handle.get, rest)])))
            for name in (key, *rest) if delete else ():
                self.handle.delete_key(name)
        return values
