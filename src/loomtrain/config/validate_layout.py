"""Whether a layout can work, and which others would."""

import math
from collections.abc import Iterator

from loomtrain.config.derive import layout_of, planned_ranks, stages_of
from loomtrain.config.layout import Layout
from loomtrain.config.schema import MOST_RANKS, Config
from loomtrain.errors import UserError, short_list
from loomtrain.families.architecture import Architecture

TP = "distributed_strategy.tensor_model_parallel_size"
PP = "distributed_strategy.pipeline_model_parallel_size"


def layout_problems(config: Config, architecture: Architecture | None, ranks: int | None) -> list[str]:
    layout = layout_of(config, ranks or 1)
    if (most := max(ranks or 1, planned_ranks(config, 1)[0], layout.world_size)) > MOST_RANKS:
        return [f"The job has {most:,} ranks, and {MOST_RANKS:,} is the limit. Use fewer devices or nodes."]
    problems = list(_split_problems(architecture, layout)) if architecture else []
    if ranks and ranks != layout.world_size:
        problems.append(
            f"{TP}={layout.tp} x {PP}={layout.pp} does not divide the {ranks} ranks of trainer.devices x "
            f"trainer.num_nodes. Use a multiple of {layout.tp * layout.pp} ranks."
        )
    if problems and architecture and ranks:
        nearest = sorted(
            workable_layouts(config, architecture, ranks),
            key=lambda other: abs(math.log(other.tp / layout.tp)) + abs(math.log(other.pp / layout.pp)),
        )
        lines = [f"\n    {other}: {TP}={other.tp} {PP}={other.pp}{_resets(config, other)}" for other in nearest[:3]]
        problems[-1] += f" The nearest layouts that work on {ranks} ranks:{''.join(lines)}" if lines else ""
    if not problems and architecture:
        try:
            stages_of(config, architecture, layout)
        except UserError as error:
            problems.append(str(error))
    return problems + list(_batch_problems(config, layout))


def workable_layouts(config: Config, architecture: Architecture, ranks: int) -> list[Layout]:
    layouts = [Layout(ranks // (tp * pp), tp, pp) for tp in _divisors(ranks) for pp in _divisors(ranks // tp)]
    batch = config.data.global_batch_size
    return [layout for layout in layouts if batch % layout.dp == 0 and not any(_split_problems(architecture, layout))]


def _resets(config: Config, layout: Layout) -> str:
    """The further overrides without which a suggested layout would be refused."""
    micro, interleaved = config.data.micro_batch_size, config.distributed_strategy.virtual_pipeline_model_parallel_size
    needed = {
        "distributed_strategy.virtual_pipeline_model_parallel_size=1": (interleaved or 1) > 1,
        "model.pipeline_cuts=null": config.model.pipeline_cuts,
        "data.micro_batch_size=auto": micro != "auto" and config.data.global_batch_size % (micro * layout.dp),
    }
    return "".join(f" {override}" for override, is_needed in needed.items() if is_needed)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _split_problems(model: Architecture, layout: Layout) -> Iterator[str]:
    dividing = [tp for tp in _divisors(math.gcd(model.heads, model.ffn_size)) if tp <= model.vocab_size]
    sizes = [tp for tp in dividing if model.kv_heads % tp == 0 or tp % model.kv_heads == 0]
    if layout.tp not in sizes:
        yield (
            f"{TP}={layout.tp} cannot split the model's {model.heads} heads, {model.kv_heads} key/value heads and "
            f"MLP of {model.ffn_size} evenly. Use {short_list(sizes, 10)}."
        )
    if layout.stages > model.layers:
        interleaved = f" with virtual_pipeline_model_parallel_size={layout.virtual_pp}" if layout.virtual_pp > 1 else ""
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
