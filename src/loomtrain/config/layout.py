"""The layout of a job: its parallel sizes, its groups of ranks, and the layers of each pipeline stage."""

from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Layout:
    """Tensor-parallel ranks are neighbours, since they talk the most; pipeline stages lie farthest apart."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    virtual_pp: int = 1  # stages on each pipeline rank; more than one interleaves

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def stages(self) -> int:
        return self.pp * self.virtual_pp

    def rank(self, pp: int, dp: int, tp: int) -> int:
        return (pp * self.dp + dp) * self.tp + tp

    def tensor_groups(self, size: int | None = None) -> list[list[int]]:
        """With a `size`, runs of that many neighbours within each group."""
        size = size or self.tp
        return [list(range(first, first + size)) for first in range(0, self.world_size, size)]

    def data_groups(self) -> list[list[int]]:
        return [[self.rank(p, d, t) for d in range(self.dp)] for p in range(self.pp) for t in range(self.tp)]

    def pipeline_groups(self) -> list[list[int]]:
        return [[self.rank(p, d, t) for p in range(self.pp)] for d in range(self.dp) for t in range(self.tp)]

    def __str__(self) -> str:
        parts = [f"{name}{size}" for name, size in (("DP", self.dp), ("TP", self.tp), ("PP", self.pp)) if size > 1]
        return " x ".join(parts or ["one device"]) + (f" interleaved x{self.virtual_pp}" if self.virtual_pp > 1 else "")


def balance_stages(layers: int, stages: int, head_cost: float) -> list[range]:
    """Each stage's layers, so that the slowest stage is as quick as can be. The head costs `head_cost` layers."""
    if stages == 1:
        return [range(layers)]

    def slowest_first(last: int) -> tuple[float, float]:
        costs = last + head_cost, -(-(layers - last) // (stages - 1))
        return max(costs), abs(costs[0] - (layers - last) / (stages - 1))

    last = min(range(1, layers - stages + 2), key=slowest_first)
    base, extra = divmod(layers - last, stages - 1)
    # Early stages keep the most micro-batches alive, so the later ones take the layers left over.
    counts = [base] * (stages - 1 - extra) + [base + 1] * extra + [last]
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
