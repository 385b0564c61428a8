"""A quick measurement of this CPU on the shapes of a model. Its result is kept in the cache."""

import json
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

import torch

from loomtrain.devices.cpu import Cpu
from loomtrain.devices.ranks.cpu import usable_cores
from loomtrain.devices.stopwatch import Stopwatch
from loomtrain.engine.spec import RunSpec
from loomtrain.specs.chips.rates import Hardware
from loomtrain.utils.files import cached

_ROUNDS = 7  # a shared machine's speed changes from one moment to the next
_MOST_RANKS_TIMED = 16
_MEMORY_BYTES = 1 << 26
_SUSTAINED = 0.9  # the share that a run reaches of the best rate on tensors in the CPU's cache
_PASSES_PER_BYTE_SENT = 6  # over memory, into the ranks' shared slots and out of them
_RATES_FILE = "rates.json"

# The shapes that are timed stay within these, which keeps the measurement short.
_FEWEST_ROWS = 64
_MOST_ROWS = 512
_MOST_INPUTS = 1024
_MOST_OUTPUTS = 2048
_MOST_LENGTH = 2048


@dataclass(frozen=True)
class _Workload:
    """A linear layer and an attention that are like the model's."""

    rows: int
    inputs: int
    outputs: int
    lengths: list[int]
    heads: int
    head_size: int
    causal: bool
    dropout: float


def measured(hardware: Hardware, spec: RunSpec, dtype: torch.dtype) -> Hardware:
    """Return the hardware with the rates that one rank reaches here, while all are at work."""
    ranks = hardware.ranks_per_node
    cpu = Cpu(spec.config)
    cpu.build_kernels()
    device = cpu.setup(local_rank=0, local_ranks=ranks)
    threads = torch.get_num_threads()
    ranks_at_once = max(1, min(ranks, usable_cores() // threads))
    workload = _workload_of(spec, ranks, threads)
    # A thread's own time is hardly changed by other programs' load.
    stopwatch = Stopwatch(device, dtype, in_a_row=1, clock=time.thread_time)

    def measure_into(folder: Path) -> None:
        rates = _mean_rates(stopwatch, workload, min(ranks_at_once, _MOST_RANKS_TIMED), threads)
        (folder / _RATES_FILE).write_text(json.dumps(rates))

    machine = [platform.node(), device.compile_target(), ranks_at_once]
    software = [version("loomtrain"), torch.__version__]
    kernels = [device.own_attention, spec.config.trainer.portable, str(dtype)]
    folder = cached("rates", [machine, software, kernels, asdict(workload)], measure_into)
    best_rates = json.loads((folder / _RATES_FILE).read_text())

    # If there are more ranks than cores, they take turns.
    rates = {name: _SUSTAINED * rate * ranks_at_once / ranks for name, rate in best_rates.items()}
    rates["within_node"] = rates["memory"] / _PASSES_PER_BYTE_SENT
    return replace(hardware, rates=replace(hardware.rates, **rates))


def _workload_of(spec: RunSpec, ranks: int, threads: int) -> _Workload:
    model = spec.architecture
    rows = spec.fitted_length * spec.config.data.global_batch_size // ranks
    outputs = model.ffn_size
    if model.experts:
        rows = rows * model.experts_per_token // model.experts
        outputs = model.expert_size
    length = min(spec.fitted_length, _MOST_LENGTH)
    sequences = max(1, _MOST_ROWS // length)
    return _Workload(
        rows=min(max(rows, _FEWEST_ROWS), _MOST_ROWS),
        inputs=min(model.hidden_size, _MOST_INPUTS),
        outputs=min(outputs, _MOST_OUTPUTS),
        lengths=[length for _ in range(sequences)],
        heads=max(2, threads),
        head_size=model.head_size,
        causal=model.causal,
        dropout=model.attention_dropout,
    )


def _mean_rates(
    stopwatch: Stopwatch, workload: _Workload, ranks: int, threads: int
) -> dict[str, float]:
    """Time that many ranks at once, each as a thread of this process."""
    with ThreadPoolExecutor(ranks) as pool:
        futures = [
            pool.submit(_rates_of_a_rank, stopwatch, workload, threads) for _ in range(ranks)
        ]
    by_rank = [future.result() for future in futures]
    return {name: fmean(rates[name] for rates in by_rank) for name in by_rank[0]}


def _rates_of_a_rank(stopwatch: Stopwatch, workload: _Workload, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    matmul = []
    attention = []
    memory = []
    for _ in range(_ROUNDS):
        matmul.append(stopwatch.linear_rate(workload.rows, workload.inputs, workload.outputs))
        attention_rate = stopwatch.attention_rate(
            workload.lengths, workload.heads, workload.head_size, workload.causal, workload.dropout
        )
        attention.append(attention_rate)
        memory.append(stopwatch.memory_rate(_MEMORY_BYTES))
    return {"matmul": median(matmul), "attention": median(attention), "memory": median(memory)}
