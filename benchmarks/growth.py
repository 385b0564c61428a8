"""Measure start-up and memory at ten times the corpus, the steps or the layers.

    python benchmarks/growth.py --megabytes 100

It also measures the first run on the larger corpus, which has to tokenize it.

    python benchmarks/growth.py --data

That measures the handling of data instead, at ten times the rows, the sources or a cell's length.
"""

import os
import resource
import time
from dataclasses import dataclass, replace
from pathlib import Path

from common import FP32, MB, NO_OUTPUT, machine, new_parser, scratch
from turns import Measurement, in_turns, training

from loomtrain.data.sources.source import Source

SMALL_LLAMA = (
    "parallel=single",
    "data.global_batch_size=2",
    "data.tokenizer.type=HuggingFaceTB/SmolLM2-135M",
    "model.vocab_size=49152",
    FP32,
    *NO_OUTPUT,
)


@dataclass(frozen=True)
class Case:
    corpus: Path
    layers: int = 4
    steps: int = 50


def write_corpus(folder: Path, text: str, size: int) -> Path:
    """Write the text over and over, until the file has at least `size` bytes."""
    path = folder / f"{size}.txt"
    content = text.encode()
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(content)
    return path


def measure(folder: Path, case: Case) -> Measurement:
    command = training(
        *SMALL_LLAMA,
        f"data.train_dir={case.corpus}",
        f"model.num_layers={case.layers}",
        f"trainer.max_steps={case.steps}",
    )
    [measurement] = in_turns(folder, command)
    return measurement


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report_tokenizing(folder: Path, corpus: Path, megabytes: int) -> None:
    cpu_seconds_before = cpu_seconds_of_children()
    started = time.perf_counter()
    measurement = measure(folder, Case(corpus, steps=1))
    seconds = time.perf_counter() - started
    cores = (cpu_seconds_of_children() - cpu_seconds_before) / seconds
    progress_lines = measurement.output.count("rows so far")
    print(
        f"tokenizing {megabytes:,} MB and one step: {seconds:.0f} s on {cores:.2f} cores, "
        f"{measurement.peak_bytes / MB:,.0f} MB, {progress_lines} lines of progress",
        flush=True,
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--text", default="builtin:python_docs")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the larger corpus")
    parser.add_argument(
        "--data", nargs="?", const="", metavar="WORD", help="only the jobs with that word"
    )
    arguments = parser.parse_args()

    print(machine(), flush=True)
    with scratch() as folder:
        if arguments.data is not None:
            import growth_of_data  # it loads torch, whose pages the other runs must not share

            growth_of_data.report(folder, only=arguments.data)
            return

        os.environ["LOOMTRAIN_CACHE"] = str(folder / "cache")
        text = "".join(row.values["text"] for row in Source(arguments.text).rows())
        small_corpus = write_corpus(folder, text, arguments.megabytes * MB // 10)
        large_corpus = write_corpus(folder, text, arguments.megabytes * MB)

        measure(folder, Case(small_corpus, steps=1))  # fills the caches
        report_tokenizing(folder, large_corpus, arguments.megabytes)

        base = Case(small_corpus)
        cases = {
            "base": base,
            "corpus": replace(base, corpus=large_corpus),
            "steps": replace(base, steps=10 * base.steps),
            "layers": replace(base, layers=10 * base.layers),
        }
        for name, case in cases.items():
            measurement = measure(folder, case)
            print(
                f"{name}: first step done after {measurement.first_step_done:.1f} s, "
                f"{measurement.peak_bytes / MB:,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
