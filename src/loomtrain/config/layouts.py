"""Whether a layout can work, and which others would."""

import math
from collections.abc import Iterator
from dataclasses import replace

from loomtrain.architecture import Architecture
from loomtrain.config.derive import (
    layout_of,
    stages_of,
)
from loomtrain.config.schema import Config
from loomtrain.errors import UserError, some
from loomtrain.layout import Layout

TP = "distributed_strategy.tensor_model_parallel_size"
PP = "distributed_strategy.pipeline_model_parallel_size"


def layout_problems(config: Config, architecture: Architecture | None, ranks: int | None) -> list[str]:
    layout = layout_of(config, ranks or 1)
    problems = list(_split_problems(architecture, layout)) if architecture else []
    if ranks and ranks != layout.world:
        problems.append(
            f"{TP}={layout.tp} x {PP}={layout.pp} does not divide the {ranks} ranks of trainer.devices x "
            f"trainer.num_nodes. Use a multiple of {layout.tp * layout.pp} ranks."
        )
    if problems and architecture and ranks:
        nearest = sorted(
            workable_layouts(config, architecture, ranks),
            key=lambda other: abs(math.log(other.tp / layout.tp)) + abs(math.log(other.pp / layout.pp)),
        )
        lines = [f"\n    {other}: {TP}={other.tp} {PP}={other.pp}" for other in nearest[:3]]
        problems[-1] += f" The nearest layouts that work on {ranks} ranks:{''.join(lines)}" if lines else ""
    if not problems and architecture:
        try:
            stages_of(config, architecture, layout)
        except UserError as error:
            problems.append(str(error))
    return problems + list(_batch_problems(config, layout))


def workable_layouts(config: Config, architecture: Architecture, ranks: int) -> list[Layout]:
    layouts = [
        replace(layout_of(config, ranks), dp=ranks // (tp * pp), tp=tp, pp=pp, chunks=1)
        for tp in _divisors(ranks)
        for pp in _divisors(ranks // tp)
    ]
    batch = config.data.global_batch_size
    return [layout for layout in layouts if batch % layout.dp == 0 and not any(_split_problems(architecture, layout))]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _split_problems(model: Architecture, layout: Layout) -> Iterator[str]:
    sizes = [
        tp
        for tp in _divisors(math.gcd(model.heads, model.ffn_size))
        if (model.kv_heads % tp == 0 or tp % model.kv_heads == 0) and tp <= model.vocab_size
    ]
    if layout.tp not in sizes:
        yield (
            f"{TP}={layout.tp} cannot split the model's {model.heads} heads, {model.kv_heads} key/value heads and "
            f"MLP of {model.ffn_size} evenly. Use {some(sizes, 10)}."
        )
    if layout.stages > model.layers:
        interleaved = f" with virtual_pipeline_model_parallel_size={layout.chunks}" if layout.chunks > 1 else ""
        yield f"{PP}={layout.pp}{interleaved} makes {layout.stages} stages of {model.layers} layers. Use fewer stages."


def _batch_problems(config: Config, layout: Layout) -> Iterator[str]:
    batch, micro = config.data.global_batch_size, config.data.micro_batch_size
    unit = layout.dp * (1 if micro == "auto" else micro)
    if batch % unit:
        sizes = sorted({max(unit, batch // unit * unit), (batch // unit + 1) * unit})
        yield (
            f"data.global_batch_size={batch} is not a multiple of data.micro_batch_size={micro} x {layout.dp} "
            f"data-parallel ranks. Use {' or '.join(map(str, sizes))}"
            + (", or data.micro_batch_size=auto." if batch % layout.dp == 0 else ".")
        )
