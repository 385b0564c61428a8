"""Count what a training step asks of a GPU, beside `transformers` under FSDP2 with torch.compile.

    python benchmarks/gpu_counts.py [llama_1b] [llama_8b] [experts] [--beside CHECKOUT]

The first rank of each job runs at full size on a simulated H100, so this needs no GPU, and tells
no speed.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from common import machine, new_parser, table_head, table_row
from simulated.cases import CASES, Case
from simulated.rank import FEW_LAYERS, TIMED_MICRO_BATCHES

ROOT = Path(__file__).resolve().parents[1]
GB = 10**9
# So that a trainer that needs more than an H100 has still gives its figures.
AMPLE_MEMORY_MIB = 400_000
KERNELS_LISTED = 12


class Rank:
    """One trainer's process. It counts at once, and times a step whenever it is asked."""

    def __init__(self, trainer: str, checkout: Path, case_name: str) -> None:
        command = [sys.executable, "-m", "simulated_gpu", "8", "-m", "simulated.rank"]
        folders = [checkout / "src", ROOT / "tests", ROOT / "benchmarks"]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "SIMULATED_GPU_VALUES": "0",
            "SIMULATED_GPU_MEMORY_MIB": str(AMPLE_MEMORY_MIB),
            "OMP_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [*command, trainer, case_name],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.counts = self._read()
        self._whole_seconds: list[float] = []
        self._shallow_seconds: list[float] = []

    def time_a_step(self) -> None:
        print(file=self._process.stdin, flush=True)
        whole, shallow = self._read()
        self._whole_seconds.append(whole)
        self._shallow_seconds.append(shallow)

    def end(self) -> None:
        self._process.communicate()

    def micro_batch_seconds(self) -> float:
        return min(self._whole_seconds) / TIMED_MICRO_BATCHES

    def block_seconds(self, case: Case) -> float:
        more_seconds = min(self._whole_seconds) - min(self._shallow_seconds)
        return more_seconds / (case.layers - FEW_LAYERS) / TIMED_MICRO_BATCHES

    def first(self, count: str) -> int:
        """Return the count of a step with one micro-batch."""
        return self.counts["one"][count]

    def further(self, count: str) -> int:
        """Return what a second micro-batch adds to it."""
        return self.counts["two"][count] - self.counts["one"][count]

    def _read(self):
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{' '.join(self._process.args)} has failed.")
        return json.loads(line)


def measure(case_name: str, beside: Path | None, peer: bool, rounds: int) -> dict[str, Rank]:
    ranks = {"loomtrain": Rank("ours", ROOT, case_name)}
    if beside:
        is_first_release = (beside / "src/loomtrain/preflight/fake_run.py").exists()
        ranks[beside.name] = Rank("release" if is_first_release else "ours", beside, case_name)
    if peer:
        ranks["transformers with FSDP2"] = Rank("peer", ROOT, case_name)

    # In turns, so that all meet the same load on the machine.
    for _ in range(rounds):
        for rank in ranks.values():
            rank.time_a_step()
    for rank in ranks.values():
        rank.end()
    return ranks


def print_table(case: Case, ranks: dict[str, Rank]) -> None:
    def row(title: str, cell: Callable[[Rank], str]) -> None:
        print(table_row(title, *map(cell, ranks.values())))

    def count_row(title: str, count: str, unit: int = 1) -> None:
        form = ",.0f" if unit == 1 else ".1f"
        row(title, lambda r: f"{r.first(count) / unit:{form}} + {r.further(count) / unit:{form}}")

    gpus = "one GPU" if case.ranks == 1 else f"sharded over {case.ranks} GPUs"
    print(
        f"\n{case.title}, {case.layers} blocks, {gpus}, {case.sequences} x {case.length} tokens\n"
    )
    print(table_head("", *ranks))
    count_row("launches", "launches")
    count_row("collectives", "collectives")
    count_row("GB in collectives", "collective_bytes", GB)
    count_row("host waits", "host_waits")
    count_row("GB moved outside products and attention", "bytes", GB)
    row("host ms for a micro-batch", lambda rank: f"{rank.micro_batch_seconds() * 1000:.0f}")
    row("host ms for a block", lambda rank: f"{rank.block_seconds(case) * 1000:.2f}")
    row("peak GB allocated", lambda rank: f"{rank.counts['allocated'] / GB:.1f}")
    row("peak GB reserved", lambda rank: f"{rank.counts['reserved'] / GB:.1f}")


def print_kernels(name: str, rank: Rank) -> None:
    one = Counter(rank.counts["one"]["bytes_by_kernel"])
    two = Counter(rank.counts["two"]["bytes_by_kernel"])
    print(f"\nGB that {name}'s kernels move:")
    for kernel, _ in two.most_common(KERNELS_LISTED):
        print(f"{one[kernel] / GB:7.1f} + {(two[kernel] - one[kernel]) / GB:5.1f}  {kernel}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--beside", type=Path, help="another checkout of loomtrain")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    parser.add_argument("--rounds", type=int, default=15, help="of timing; the least time counts")
    parser.add_argument("--kernels", action="store_true", help="list those that move most bytes")
    options = parser.parse_args()
    if not set(options.cases) <= CASES.keys():
        parser.error(f"the cases are {', '.join(CASES)}")
    beside = options.beside.resolve() if options.beside else None
    if beside and not (beside / "src/loomtrain").is_dir():
        parser.error(f"{beside} is no checkout of loomtrain: it has no src/loomtrain")

    print(f"Simulated H100s, on {machine()}")
    print("A + B is a step of one micro-batch, and what each further micro-batch adds.")
    for case_name in options.cases or CASES:
        ranks = measure(case_name, beside, not options.no_peer, options.rounds)
        print_table(CASES[case_name], ranks)
        if options.kernels:
            for name, rank in ranks.items():
                print_kernels(name, rank)


if __name__ == "__main__":
    main()
