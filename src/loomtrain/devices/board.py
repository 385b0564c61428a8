"""Collectives through shared memory, for CPU ranks on one host.

Gloo's go through sockets and threads of its own, which wait milliseconds for a core while every core trains.
"""

import os
import select
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

_SLOT = 1 << 20  # bytes


class Board:
    """Each rank writes to its slot, all meet, and each reads the others'.

    Two sets of slots take turns, so a rank that runs ahead writes none that another still reads.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.index, self.size, self.timeout = group.rank(), group.size(), timeout
        self.turn = 0

    @classmethod
    def of(cls, group: dist.ProcessGroup, timeout: float) -> Self | None:
        """All of the group must call it. None where they share no memory, as in containers of their own."""

        def everyones(value: Any) -> list[Any]:
            values = [value] * group.size()
            dist.all_gather_object(values, value, group=group)
            return values

        board, folder = cls(group, timeout), None
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="loomtrain-", dir="/dev/shm")) if board.index == 0 else None
        try:
            if not (shared := everyones(folder)[0]):
                return None
            for stage in (board._listen, board._connect):
                done = False
                with suppress(OSError):
                    stage(shared)
                    done = True
                if not all(everyones(done)):
                    return None
            return board
        finally:
            if folder:
                shutil.rmtree(folder)  # what is open lives on, and nothing is left if a rank is killed

    def _listen(self, folder: Path) -> None:
        size = 2 * self.size * _SLOT
        with (folder / "slots").open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full /dev/shm would show only as a SIGBUS
        self.slots = torch.from_file(str(folder / "slots"), True, size, dtype=torch.uint8).view(2, self.size, _SLOT)
        os.mkfifo(folder / str(self.index))
        self.ear = os.open(folder / str(self.index), os.O_RDONLY | os.O_NONBLOCK)
        self.arrivals = select.poll()
        self.arrivals.register(self.ear)

    def _connect(self, folder: Path) -> None:
        self.others = [os.open(folder / str(other), os.O_WRONLY) for other in range(self.size) if other != self.index]

    def all_gather(self, parts: Tensor) -> None:
        """Fill every row of `parts` from the rank of that number."""
        rows = parts.view(self.size, -1)
        for part, slots in self._turns(rows, 1):
            slots[self.index] = rows[self.index, part]
            self._meet()
            for other in range(self.size):
                if other != self.index:
                    rows[other, part] = slots[other, 0]

    def reduce_scatter(self, parts: Tensor, mine: Tensor) -> None:
        """Make `mine` the sum over ranks of this rank's row. It may be that row itself."""
        rows = parts.view(self.size, -1)
        for part, slots in self._turns(rows, self.size):
            slots[self.index] = rows[:, part]
            self._meet()
            torch.sum(slots[:, self.index], 0, out=mine.view(-1)[part])

    def _turns(self, rows: Tensor, rows_in_slot: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of columns, each with slots of (ranks, rows, columns)."""
        most = _SLOT // rows.element_size() // rows_in_slot
        for first in range(0, rows.shape[1], most):
            count, self.turn = min(most, rows.shape[1] - first), 1 - self.turn
            slots = self.slots[self.turn].view(rows.dtype)[:, : rows_in_slot * count]
            yield slice(first, first + count), slots.unflatten(1, (rows_in_slot, count))

    def _meet(self) -> None:
        """Each sends every other a byte. One for the next meeting may count here: its sender has heard from all."""
        for other in self.others:
            with suppress(BrokenPipeError):  # its byte will be missed below
                os.write(other, b".")
        awaited = self.size - 1
        while awaited:
            if not self.arrivals.poll(min(self.timeout * 1000, 2**31 - 1)):
                raise RuntimeError(f"Timed out after {self.timeout:g} seconds of waiting for a rank on this host.")
            if not (heard := os.read(self.ear, awaited)):
                raise RuntimeError("Connection closed by the other ranks on this host.")
            awaited -= len(heard)
