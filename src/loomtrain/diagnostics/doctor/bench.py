"""What the checks work with: this job's ranks in any layout, and tiny runs."""

import os
from dataclasses import replace

import numpy as np
import torch

from loomtrain.config import Config
from loomtrain.devices.cpu import Cpu
from loomtrain.engine.build import build
from loomtrain.engine.rank import RankRun
from loomtrain.kernels import Kernels
from loomtrain.parallel.mesh import Mesh
from loomtrain.run.spec_declared import spec_without_data
from loomtrain.specs.layout import Layout
from loomtrain.utils.rng import seeded_rng

_ROWS_OF_A_RANK = 4
_MOST_DISTINCT_RANKS = 8  # data-parallel ranks with rows of their own


class Bench:
    """The ranks that `doctor` was launched on, as one of them sees them."""

    def __init__(self, run: RankRun) -> None:
        self.config = run.config
        self.device = run.device
        self.launched = run.mesh  # in the layout that the user has set
        self.kv_heads = run.spec.architecture.kv_heads
        self.ranks = run.mesh.layout.world_size
        self.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self.dtype = run.dtype  # the one that a run would train in
        self.dtypes = [torch.float32]  # those that are checked
        if run.dtype != torch.float32:
            self.dtypes.append(run.dtype)
        self.on_cpu = run.device.name == "cpu"
        # Then trainer.portable=true would replace its collectives and its optimizer.
        self.on_eager_cpu = self.on_cpu and not run.config.trainer.portable
        self._meshes = {run.mesh.layout: run.mesh}

    @property
    def tensor_parallel(self) -> Layout:
        """The layout with the largest tensor-parallel groups that fit in a node."""
        tp = max(size for size in (1, 2, 4, 8) if self.local_ranks % size == 0)
        return Layout(dp=self.ranks // tp, tp=tp)

    @property
    def pipeline(self) -> Layout:
        """The layout with the shortest pipeline of several stages, if there are several ranks."""
        for stages in range(2, self.ranks):
            if self.ranks % stages == 0:
                return Layout(dp=self.ranks // stages, pp=stages)
        return Layout(pp=self.ranks)

    def mesh(self, layout: Layout) -> Mesh:
        """Arrange the job's ranks in that layout. In a layout of one rank, each works alone."""
        if layout not in self._meshes:
            rank = self.launched.rank if layout.world_size > 1 else 0
            timeout = self.config.trainer.hang_timeout
            self._meshes[layout] = Mesh(layout, rank, self.device, self.kv_heads, timeout)
        return self._meshes[layout]

    def plain_cpu(self) -> Mesh:
        """Return the reference: one CPU, with none of loomtrain's own kernels."""
        config = replace(self.config, trainer=replace(self.config.trainer, portable=False))
        device = replace(Cpu(config).setup(0, self.local_ranks), kernels=Kernels())
        return Mesh(Layout(), 0, device, 1, config.trainer.hang_timeout)


def tiny_run(
    config: Config,
    mesh: Mesh,
    dtype: torch.dtype,
    like: Layout,
    compiled: bool = False,
    layers: int = 2,
) -> RankRun:
    """Build a run with its initial weights, on random rows of random lengths.

    Its mean gradient is that of such a run in the layout `like`. The rows repeat after a few
    data-parallel ranks, so that one device can match a job of any size.
    """
    distinct_ranks = max(size for size in range(1, _MOST_DISTINCT_RANKS + 1) if like.dp % size == 0)
    distinct_rows = _ROWS_OF_A_RANK * distinct_ranks
    repeats = max(1, mesh.layout.dp // distinct_ranks)
    config = replace(
        config,
        data=replace(config.data, global_batch_size=distinct_rows * repeats, micro_batch_size=2),
        model=replace(config.model, num_layers=max(layers, like.stages), dropout=0.0),
        precision=replace(
            config.precision, type="fp32" if dtype == torch.float32 else "mixed_precision"
        ),
        compile=replace(config.compile, enabled=compiled),
    )
    spec = spec_without_data(config)

    random = seeded_rng(config.seed, "doctor")
    rows = []
    for length in random.integers(2, spec.data.lengths.limit + 1, distinct_rows):
        tokens = random.integers(spec.architecture.vocab_size, size=length, dtype=np.int32)
        rows.append({"tokens": tokens})

    run = build(spec.with_rows(rows * repeats), mesh)
    run.buckets.load_params(run.read_initial_weights)
    return run
