"""What the benchmarks share: running loomtrain as a user would, and naming the machine."""

import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

NO_OUTPUT = "exp_manager.export_model=false", "exp_manager.create_checkpoint_callback=false"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="loomtrain-benchmark-") as folder:
        yield Path(folder)


def loomtrain(*words: object) -> list[str]:
    return [sys.executable, "-m", "loomtrain", *map(str, words)]


def train(folder: Path, *words: object) -> tuple[dict, list[dict]]:
    """The summary and the steps' metrics of a new run."""
    run = Path(tempfile.mkdtemp(dir=folder))
    subprocess.run(
        loomtrain("train", *words, f"exp_manager.explicit_log_dir={run}"), check=True, stdout=subprocess.DEVNULL
    )
    return results(run)


def results(run: Path) -> tuple[dict, list[dict]]:
    return json.loads((run / "summary.json").read_text()), _steps(run)


def _steps(run: Path) -> list[dict]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "step_seconds" in line]


@dataclass(frozen=True)
class Watched:
    steps: list[dict]
    first_step_done: float  # seconds after the launch
    peak: int  # resident bytes of the fullest process, and what a supervisor above it holds of its own


def watch(folder: Path, command: Callable[[Path], list[str]]) -> Watched:
    """Run a trainer, seen from outside. `command` is given the folder in which to write metrics.jsonl."""
    run = Path(tempfile.mkdtemp(dir=folder))
    metrics, output, words = run / "metrics.jsonl", folder / "output", command(run)
    started, first_step_done, supervisor = time.perf_counter(), 0.0, 0
    with output.open("w") as file:
        process = subprocess.Popen(words, stdout=file, stderr=subprocess.STDOUT)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if not first_step_done and metrics.exists() and metrics.stat().st_size:
            first_step_done = time.perf_counter() - started
            with suppress(psutil.Error):
                supervisor = psutil.Process(process.pid).memory_full_info().uss * ("loomtrain" in words)
        time.sleep(0.1)
    if ended[1]:
        sys.exit(output.read_text())
    return Watched(_steps(run), first_step_done, ended[2].ru_maxrss * 1024 + supervisor)


def random_tokens(folder: Path, rows: int, length: int) -> Path:
    path, chance = folder / f"tokens-{rows}x{length}.jsonl", random.Random(0)
    records = ({"input_ids": chance.choices(range(5, 2000), k=length), "label": row % 2} for row in range(rows))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    name = next((line.partition(": ")[2] for line in info if line.startswith("model name")), platform.processor())
    bf16 = "with" if any("avx512_bf16" in line or "amx_bf16" in line for line in info) else "without"
    libraries = ", ".join(f"{library} {version(library)}" for library in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {name}, {bf16} bf16; {libraries}"
