"""Turning the rows of a global batch into one rank's micro-batches."""

from dataclasses import dataclass, replace

from loomtrain.data import MicroBatch, Rows, Sequence
from loomtrain.data.batch import BatchShape
from loomtrain.data.collate import collate
from loomtrain.parallel.mesh import Mesh
from loomtrain.tasks.objective import Objective
from loomtrain.utils.arithmetic import ceil_div, split_range


@dataclass(frozen=True)
class Batcher:
    """Makes this rank's share of any global batch. It keeps no position in the data."""

    objective: Objective
    mesh: Mesh
    shape: BatchShape
    global_batch_size: int
    micro_batch_size: int
    # Whether a pass has collectives among the data-parallel ranks, so that all must run as many.
    in_lockstep: bool

    def micro_batches(
        self, rows: Rows, indices: list[int], key: tuple[int | str, ...]
    ) -> list[MicroBatch]:
        """Collate this rank's share of the rows at those indices.

        In a short batch that share may be empty. Where the ranks must keep in step, it is filled up
        with empty micro-batches. `key` and a row's index seed what is drawn for it, such as masks.
        """
        ranks = self.mesh.layout.dp
        examples = []
        for position in split_range(len(indices), self.mesh.dp.rank, ranks):
            index = indices[position]
            examples.append((index, self.objective.sequences(rows[index], (*key, index))))

        batches = []
        places = self._places(len(indices), len(examples))
        for first in range(0, places, self.micro_batch_size):
            sequences: list[Sequence] = []
            their_rows: list[int] = []
            for index, example in examples[first : first + self.micro_batch_size]:
                sequences.extend(example)
                their_rows.extend([index] * len(example))
            batch = collate(sequences, self.shape, self.mesh.device.torch_device)
            batches.append(replace(batch, rows=tuple(their_rows)))
        return batches

    def _places(self, global_examples: int, own_examples: int) -> int:
        """Return how many examples this rank's micro-batches must have room for."""
        ranks = self.mesh.layout.dp
        if self.shape.static:  # every step must be the same graphs
            return ceil_div(self.global_batch_size, ranks)
        if self.in_lockstep:
            return ceil_div(global_examples, ranks)
        return own_examples
