"""Every way to split a run over some ranks, with its predicted time and memory."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from loomtrain.config.values import shown
from loomtrain.engine.spec import RunSpec
from loomtrain.planner.choice import (
    CUTS,
    MICRO_BATCH,
    RECOMPUTE,
    VIRTUAL_PP,
    ZERO_STAGE,
    Choice,
    Settings,
    layout_settings,
    with_settings,
)
from loomtrain.planner.memory import Memory, MemoryModel, upper_bound
from loomtrain.planner.parameters import ParameterCounter
from loomtrain.planner.timing import Seconds, TimeModel, total
from loomtrain.planner.trace import Tracer, tracing_device
from loomtrain.resolve.validate_layout import (
    CP,
    EP,
    PP,
    TP,
    ZERO_SHARD,
    layout_problems,
    workable_layouts,
)
from loomtrain.specs.chips.rates import Hardware
from loomtrain.specs.layout import Layout
from loomtrain.utils.arithmetic import ceil_div

HEADROOM = 0.9  # the share of a device's memory that a recommended layout may use

# A micro-batch of more tokens than these is no quicker.
_ENOUGH_TOKENS = 16384
_ENOUGH_TOKENS_ON_A_CPU = 4096


@dataclass(frozen=True)
class Candidate:
    settings: Settings  # of every key of the layout
    choice: Choice
    seconds: float  # of a step


class Planner:
    """Estimates the ways to split one run over a number of ranks of some hardware."""

    def __init__(self, spec: RunSpec, ranks: int, hardware: Hardware) -> None:
        self.spec = spec
        self.config = spec.config
        self.ranks = ranks
        self.hardware = hardware
        self.given = layout_settings(spec.config)  # what the config itself says

        device = tracing_device(spec.config, hardware)
        self.dtype = device.dtype_for(spec.config)
        self._tracer = Tracer(spec, device, hardware)
        self._counter = ParameterCounter(spec, device)

    def with_hardware(self, hardware: Hardware) -> "Planner":
        """Return a planner for other rates or memory, which need not trace anything again."""
        planner = copy.copy(self)
        planner.hardware = hardware
        return planner

    def choice(self, settings: Settings) -> Choice:
        """Return what the config comes to with those settings changed."""
        return Choice.of(with_settings(self.config, settings), self.spec, self.ranks)

    def problems(self, settings: Settings) -> list[str]:
        """List the reasons why the config cannot run with those settings changed."""
        config = with_settings(self.config, settings)
        return layout_problems(config, self.spec.architecture, self.ranks)

    # The estimates for one choice.

    def time(self, choice: Choice) -> Seconds:
        model = TimeModel(self.spec, choice, self.dtype.itemsize, self.hardware)
        return model.step(self._counter.by_pipeline_rank(choice))

    def memory(self, choice: Choice) -> list[Memory]:
        """Return the memory of every pipeline rank."""
        model = self._memory_model(choice)
        return [
            model.with_activations(pp_rank, parameters, self._tracer)
            for pp_rank, parameters in enumerate(self._counter.by_pipeline_rank(choice))
        ]

    def peak(self, choice: Choice) -> int:
        return max(memory.peak for memory in self.memory(choice))

    def peak_without_activations(self, choice: Choice) -> int:
        model = self._memory_model(choice)
        pipeline = self._counter.by_pipeline_rank(choice)
        return max(model.without_activations(parameters).peak for parameters in pipeline)

    def fits(self, choice: Choice, limit: float) -> bool:
        """Whether no rank needs more than `limit` bytes. It traces only if it must."""
        if upper_bound(self.spec, choice) <= limit:
            return True
        if self.peak_without_activations(choice) > limit:
            return False
        return self.peak(choice) <= limit

    @property
    def usable_memory(self) -> float:
        return HEADROOM * self.hardware.memory

    def _memory_model(self, choice: Choice) -> MemoryModel:
        return MemoryModel(self.spec, choice, self.dtype.itemsize, self.hardware)

    # The search.

    @property
    def open_keys(self) -> tuple[str, ...]:
        """The keys that `parallel=auto` chooses."""
        keys: tuple[str, ...] = self.config.distributed_strategy.auto
        if keys and self.given[MICRO_BATCH] == "auto":
            return (*keys, MICRO_BATCH)  # it must fit together with the layout
        return keys

    @property
    def zero_stages(self) -> list[int]:
        """The stages of ZeRO that may be chosen."""
        # ZeRO-3 frees whole weights, which XLA cannot do and a callback may want to read.
        if self.hardware.on_xla or self.config.trainer.callbacks:
            return [1, 2]
        return [1, 2, 3]

    def candidates(self, free_keys: Collection[str]) -> list[Candidate]:
        """List what differs from the config only in those keys and can run, the quickest first."""
        candidates = []
        for split in self._splits(free_keys):
            if self.problems(split):
                continue
            for options in self._options_for(self.choice(split), free_keys):
                changes = split | options
                choice = self.choice(changes)
                seconds = total(self.time(choice))
                candidates.append(Candidate(self.given | changes, choice, seconds))
        # Simpler candidates were listed first. Rounding lets them win against their equals.
        return sorted(candidates, key=lambda candidate: float(f"{candidate.seconds:.6g}"))

    def varying_keys(self, candidates: list[Candidate]) -> list[str]:
        """List the keys in which any of the candidates differs from the config."""
        keys = []
        for key, given in self.given.items():
            if any(candidate.settings[key] != given for candidate in candidates):
                keys.append(key)
        return keys

    def overrides(self, settings: Settings, keys: Collection[str]) -> list[str]:
        """Spell out the settings of those keys, and all others that differ from the config."""
        overrides = []
        for key, value in settings.items():
            if key in keys or value != self.given[key]:
                overrides.append(f"{key}={shown(value)}")
        return overrides

    def _splits(self, free_keys: Collection[str]) -> Iterator[Settings]:
        """Yield the ways to divide the ranks, as the settings that make each."""
        for layout in workable_layouts(self.config, self.spec.architecture, self.ranks):
            split: Settings = {TP: layout.tp, PP: layout.pp, CP: layout.cp, EP: layout.ep}
            if any(key not in free_keys and split[key] != self.given[key] for key in split):
                continue
            if TP in free_keys and self.hardware.ranks_per_node % layout.tp != 0:
                continue  # a tensor-parallel group would straddle nodes
            if self.hardware.is_tpu and layout.pp > 1 and layout.pp % 2 == 1:
                continue  # a TPU's stages must all pair up at once

            if VIRTUAL_PP in free_keys:
                split[VIRTUAL_PP] = 1
            virtual_pp = split.get(VIRTUAL_PP, self.given[VIRTUAL_PP]) or 1
            cuts = self.given[CUTS]
            if cuts and len(cuts) + 1 != layout.pp * virtual_pp:
                split[CUTS] = None  # they are for another number of stages

            for shard_size in self._zero_shard_sizes(layout, free_keys):
                yield split | {ZERO_SHARD: shard_size}

    def _zero_shard_sizes(self, layout: Layout, free_keys: Collection[str]) -> list[int | None]:
        """List the groups that ZeRO may shard within: all ranks (None), or those of a node."""
        if ZERO_SHARD not in free_keys:
            return [self.given[ZERO_SHARD]]
        in_all = layout.dp * layout.cp
        on_a_node = self.hardware.ranks_per_node // layout.tp
        divides_into_nodes = 1 < on_a_node < in_all and in_all % on_a_node == 0
        if self.config.distributed_strategy.zero1 and divides_into_nodes:
            return [None, on_a_node]
        return [None]

    def _options_for(self, split: Choice, free_keys: Collection[str]) -> Iterator[Settings]:
        """Yield every combination of the free keys that do not divide the ranks."""
        is_sharded = split.zero_stage > 0 and split.layout.zero_ranks() > 1
        values_by_key: dict[str, list[Any]] = {
            RECOMPUTE: [None, "full"],
            ZERO_STAGE: self.zero_stages if is_sharded else [1],
            MICRO_BATCH: self._micro_batch_sizes(split),
        }
        keys = [key for key in values_by_key if key in free_keys]
        for values in product(*(values_by_key[key] for key in keys)):
            yield dict(zip(keys, values, strict=True))

    def _micro_batch_sizes(self, split: Choice) -> list[int]:
        """List the powers of two that are worth trying, each lowered to make even micro-batches."""
        enough_tokens = _ENOUGH_TOKENS_ON_A_CPU if self.hardware.is_cpu else _ENOUGH_TOKENS
        tokens_in_example = self.spec.fitted_length * self.spec.sequences_in_example
        largest = max(1, enough_tokens * split.layout.cp // tokens_in_example)

        sizes = set()
        power_of_two = 1
        while power_of_two <= largest:
            micro_batches = ceil_div(split.examples, power_of_two)
            sizes.add(ceil_div(split.examples, micro_batches))
            power_of_two *= 2
        return sorted(sizes)
