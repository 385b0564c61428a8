"""The first rank of one trainer's job, without values: python -m simulated.rank TRAINER CASE

It prints its counts as a line of JSON. Then, for each line that it reads, it prints the seconds of
one more step, with all of the model's blocks and with few.
"""

import gc
import importlib
import json
import sys
import time
from collections.abc import Callable

from simulated.cases import CASES

FEW_LAYERS = 2
TIMED_MICRO_BATCHES = 4

Step = Callable[[int], None]  # trains on that many micro-batches, and reads the loss


def count_step(step: Step, micro_batches: int) -> dict:
    from simulated_gpu.library import counts
    from simulated_gpu.traffic import bytes_moved

    before = counts()
    step(micro_batches)
    counted = counts() - before
    with bytes_moved() as moved:
        step(micro_batches)
    return counted._asdict() | {"bytes": moved.total(), "bytes_by_kernel": moved}


def count_all(step: Step) -> dict:
    import torch

    step(2)  # compiles, tunes, and makes the optimizer's state
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step(2)
    step(2)
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "one": count_step(step, 1),
        "two": count_step(step, 2),
    }


def cpu_seconds_of(step: Step) -> float:
    """Return the CPU time of all threads, which other work on the machine changes least."""
    started = time.process_time()
    step(TIMED_MICRO_BATCHES)
    return time.process_time() - started


def main(trainer_name: str, case_name: str) -> None:
    results = sys.stdout
    sys.stdout = sys.stderr  # for whatever the trainer prints
    trainer = importlib.import_module(f"simulated.{trainer_name}")
    case = CASES[case_name]

    step = trainer.make_step(case)
    counted = count_all(step)
    shallow_step = trainer.make_step(case.with_layers(FEW_LAYERS))
    shallow_step(2)
    gc.collect()
    gc.freeze()
    print(json.dumps(counted), file=results, flush=True)

    for _ in sys.stdin:
        seconds = [cpu_seconds_of(step), cpu_seconds_of(shallow_step)]
        print(json.dumps(seconds), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
