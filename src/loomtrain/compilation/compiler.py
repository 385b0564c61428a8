"""Compiling the regions of a run as it meets them."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loomtrain.compilation import requirements
from loomtrain.compilation.cache import GraphCache
from loomtrain.compilation.cache_key import cache_for, has_uneven_shards
from loomtrain.compilation.regions import Region, RegionFunction, compile_region, wrap_regions
from loomtrain.compilation.replay import Replays
from loomtrain.config import Config
from loomtrain.data.batch import BatchShape
from loomtrain.models import Model
from loomtrain.parallel.mesh import Mesh
from loomtrain.utils import torch_private

logger = logging.getLogger(__name__)


def compile_model(
    config: Config, model: Model, shape: BatchShape, mesh: Mesh, dtype: torch.dtype
) -> "Compiler":
    """Have the model's regions compiled when they first run."""
    # The other ranks of a stage compile the same graphs, unless their shards differ in size.
    has_own_shapes = mesh.tp.rank == 0 or has_uneven_shards(model, shape, mesh.tp.size)
    publishes = has_own_shapes and mesh.cp.rank == 0 and mesh.dp.rank == 0
    compiler = Compiler(config, cache_for(config, model, shape, mesh, dtype), mesh, publishes)
    wrap_regions(model, shape, compiler)
    return compiler


def use_cache(cache: GraphCache) -> None:
    """Make Inductor work in this process's copy of the cache."""
    folder = cache.unpack()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    torch_private.configure_inductor()


class Compiler:
    """Runs each region compiled. Neither a broken compiler nor a broken cache ends the run."""

    def __init__(self, config: Config, cache: GraphCache, mesh: Mesh, publishes: bool) -> None:
        """`publishes` says whether this rank adds the graphs that it compiles to the cache."""
        self.works = True  # until compiling fails; from then on, all regions run eagerly
        self._cache = cache
        self._device = mesh.device
        self._tp_group = mesh.tp_object_group
        # A vendor's compiler has a cache of its own.
        self._uses_cache = mesh.device.compile_backend == "inductor"
        self._publishes = publishes and self._uses_cache
        self._graphs_published = 0
        # The default cache serves all configs, so only this config's entries explain a miss there.
        self._config_name = None if config.compiler_cache_url else config.name
        too_old = requirements.torch_is_too_old()
        if self._uses_cache and too_old:
            self.works = False
            logger.info(f"{too_old}, so the run goes uncompiled.")

        # All blocks get one backend, or torch would trace each of them anew.
        self._backend: Callable[..., Any] | None = None
        self._replays = Replays()
        backend_name = mesh.device.compile_backend
        if backend_name and (self._uses_cache or self._tp_group.size > 1):
            self._backend = torch_private.watched_backend(backend_name, self._agree)
            if self._uses_cache:
                self._backend = self._replays.watching(self._backend)

        self._compiled: dict[RegionFunction, RegionFunction] = {}
        self._modes_met: set[tuple[str, bool]] = set()  # a region, with gradients or without
        self._is_first_call = True  # of the mode that is running

    def __call__(self, region: Region, eager: RegionFunction, *inputs: Tensor) -> Any:
        if not self.works or not region.has_graph_for(inputs):
            return eager(*inputs)
        replayed = self._replays.replay(eager, inputs)
        if replayed is not None:
            return replayed

        compiled = self._compiled_form(eager)
        mode = (region.name, torch.is_grad_enabled())
        self._is_first_call = mode not in self._modes_met
        self._modes_met.add(mode)

        region.mark_lengths(inputs)
        try:
            result = compiled(*inputs)
        except torch_private.compiler_error() as error:
            self._give_up(error)
            return eager(*inputs)
        self._replays.learn(eager, inputs, result)
        if self._publishes:
            self._publish_new_graphs()
        return result

    def expect_changes(self) -> None:
        """Have torch.compile check every call, since a user's code may change the model."""
        self._replays.stop()

    def _compiled_form(self, eager: RegionFunction) -> RegionFunction:
        if not self._compiled and self._uses_cache:
            use_cache(self._cache)
        if eager not in self._compiled:
            self._compiled[eager] = compile_region(self._device, eager, self._backend)
        return self._compiled[eager]

    def _give_up(self, error: Exception) -> None:
        self.works = False
        cause = getattr(error, "inner_exception", error)  # which only some of torch's errors have
        reason = str(cause).strip().partition("\n")[0]
        if self._uses_cache:
            reason = requirements.missing_tool(self._device.name) or reason
        # A node's ranks fail alike, so only its first shows the message.
        level = logging.WARNING if self._device.local_rank == 0 else logging.DEBUG
        logger.log(level, f"Compiling failed, so the run continues uncompiled: {reason}")

    def _agree(self, error: Exception | None) -> None:
        """Make the tensor-parallel ranks fall back together, once each has compiled a graph.

        A compiled block may issue other collectives than an eager one. Only a region's first graph
        is sure to be compiled by all of them at once, so later only failures meet here.
        """
        if error is None and not self._is_first_call:
            return
        # None is not sent, so the usual case costs least.
        has_failed = self._tp_group.all_gather_object(None if error is None else True)
        if error is None and any(has_failed):
            failed_rank = self._tp_group.ranks[has_failed.index(True)]
            raise RuntimeError(f"the compiler of rank {failed_rank} failed")

    def _publish_new_graphs(self) -> None:
        graphs_compiled = torch_private.graph_counts().compiled
        if graphs_compiled <= self._graphs_published:
            return
        try:
            if self._graphs_published == 0:
                explanation = self._cache.explain_miss(self._config_name)
                if explanation:
                    logger.info(explanation)
            self._cache.publish()
        except (OSError, ValueError) as error:
            self._publishes = False
            logger.info(
                f"The compile cache {self._cache.root} cannot be used ({error}); "
                "the next run compiles again."
            )
        self._graphs_published = graphs_compiled
