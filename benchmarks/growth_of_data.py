"""The part of growth.py that takes ten times the rows, the sources or the length of a cell.

Each figure is of a forked process with an empty cache, in which the libraries are loaded already.
It is the CPU time of the job, and how far the job raised the process's resident memory.
"""

import csv
import json
import multiprocessing
import os
import random
import re
import resource
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import tokenizers
import transformers
from common import MB, new_folder, table_head, table_row, write_jsonl

from loomtrain import cli, load_config
from loomtrain.config.schema import Data
from loomtrain.data import Source
from loomtrain.data.sources import conll
from loomtrain.run.spec import make_run_spec
from loomtrain.tasks.reading.sources import sampler_of

WORDS = [f"w{number}" for number in range(500)]
CLASSES = ["calm", "glad"]
MOST_OPEN_FILES = 1024  # the usual limit


@dataclass(frozen=True)
class Size:
    rows: int = 5000  # in each source
    sources: int = 1
    cell: int = 100  # characters

    def tenfold(self, dimension: str) -> "Size":
        return replace(self, **{dimension: 10 * getattr(self, dimension)})


@dataclass(frozen=True)
class Case:
    name: str
    job: Callable[[Path, list[Path]], None]  # given the model's folder and the files
    suffix: str
    size: Size
    dimension: str  # the field of `size` that grows


def save_model(folder: Path) -> None:
    """Save a classifier so small that its own work hides nothing."""
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        pad_token_id=0,
        id2label=dict(enumerate(CLASSES)),
    )
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)


def random_rows(size: Size, seed: int) -> Iterator[dict[str, str]]:
    generator = random.Random(seed)
    for number in range(size.rows):
        text = " ".join(generator.choices(WORDS, k=size.cell // 5))
        # Being nearly a number, this is the costliest cell to tell from a formula.
        note = f"-{'1' * (size.cell // 10)}x"
        yield {"text": text, "label": CLASSES[number % 2], "note": note}


def write_file(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".json":
            json.dump(list(rows), file)
        elif path.suffix == ".csv":
            writer = csv.DictWriter(file, ["text", "label", "note"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(numbered_sentence(row) for row in rows)


def numbered_sentence(row: dict[str, str]) -> str:
    words = enumerate(row["text"].split(), 1)
    return "".join(f"{number} {word} {row['label']}\n" for number, word in words) + "\n"


def read(_model: Path, files: list[Path]) -> None:
    rows = Source(str(files[0].parent)).rows()
    deque(conll.sentences(rows, Data()), maxlen=0)


def prepare(task: str, val_fraction: float, model: Path, files: list[Path]) -> None:
    """Do what a run does before its first step, and then fetch the rows of an epoch."""
    train_dir = [{"path": str(file), "weight": 1} for file in files]
    data = {"train_dir": train_dir, "val_fraction": val_fraction, "global_batch_size": 32}
    config = load_config({"task": task, "model": {"pretrained": str(model)}, "data": data})
    rows = make_run_spec(config, with_weights=False).data.train
    sampler = sampler_of(config, rows)
    for step in range(sampler.steps_per_epoch):
        for index in sampler.rows(step):
            rows[index]


def predict(model: Path, files: list[Path]) -> None:
    folder = files[0].parent
    out = folder.with_name("predictions.csv")
    status = cli.main(["predict", str(model), str(folder), "--out", str(out)])
    assert status == 0, folder.with_name("output.txt").read_text()


def cases() -> list[Case]:
    classes = partial(prepare, "classification", 0.0)
    text = partial(prepare, "causal_lm", 0.0)
    tags = partial(prepare, "token_classification", 0.0)
    held_out_rows = partial(prepare, "classification", 0.1)
    held_out_text = partial(prepare, "causal_lm", 0.1)
    many_rows = Size(rows=20_000)
    long_cells = Size(rows=20, cell=20_000)
    many_sources = Size(rows=100, sources=20)
    return [
        Case("reading CSV", read, ".csv", many_rows, "rows"),
        Case("reading CSV", read, ".csv", Size(rows=20, cell=200_000), "cell"),
        Case("reading CSV", read, ".csv", Size(rows=10, sources=200), "sources"),
        Case("reading JSON lines", read, ".jsonl", many_rows, "rows"),
        Case("reading a JSON list", read, ".json", many_rows, "rows"),
        Case("reading CoNLL", read, ".conll", Size(rows=1000), "rows"),
        Case("tokenizing labelled texts", classes, ".csv", Size(), "rows"),
        Case("tokenizing labelled texts", classes, ".csv", long_cells, "cell"),
        Case("tokenizing tagged words", tags, ".conll", Size(rows=500), "rows"),
        Case("tokenizing tagged words", tags, ".conll", Size(rows=5, cell=10_000), "cell"),
        Case("tokenizing running text", text, ".jsonl", Size(), "rows"),
        Case("tokenizing running text", text, ".jsonl", long_cells, "cell"),
        Case("holding out rows", held_out_rows, ".csv", Size(), "rows"),
        Case("holding out rows", held_out_rows, ".csv", long_cells, "cell"),
        Case("holding out rows", held_out_rows, ".csv", many_sources, "sources"),
        Case("holding out text", held_out_text, ".jsonl", Size(), "rows"),
        Case("holding out text", held_out_text, ".jsonl", many_sources, "sources"),
        Case("mixing", classes, ".csv", many_sources, "sources"),
        Case("predicting to CSV", predict, ".csv", Size(rows=1000), "rows"),
        Case("predicting to CSV", predict, ".csv", Size(rows=5, cell=10_000), "cell"),
        Case("predicting to CSV", predict, ".csv", Size(rows=10, sources=50), "sources"),
    ]


def resident_bytes(key: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", status)[1])


def run_job(case: Case, model: Path, files: list[Path]) -> tuple[float, int]:
    """Return the job's CPU seconds, and the bytes that it added at its peak."""
    folder = files[0].parent.parent
    os.environ["LOOMTRAIN_CACHE"] = str(folder / "cache")
    bytes_before = resident_bytes("VmRSS")
    started = time.process_time()
    with (folder / "output.txt").open("w", 1) as out, redirect_stdout(out), redirect_stderr(out):
        case.job(model, files)
    return time.process_time() - started, resident_bytes("VmHWM") - bytes_before


def write_files(case: Case, size: Size, scratch: Path) -> list[Path]:
    folder = new_folder(scratch) / "data"
    folder.mkdir()
    files = [folder / f"part{number}{case.suffix}" for number in range(size.sources)]
    for number, file in enumerate(files):
        write_file(file, random_rows(size, seed=number))
    return files


def in_a_fork(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(case: Case, size: Size, model: Path) -> tuple[float, int]:
    files = in_a_fork(write_files, case, size, model.parent)  # which leaves this heap as it is
    return in_a_fork(run_job, case, model, files)


def report(scratch: Path, only: str) -> None:
    """Print a line for each case whose name has `only` in it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_OPEN_FILES, hard_limit))
    model = scratch / "model"
    save_model(model)

    chosen = [case for case in cases() if only in f"{case.name} {case.dimension}"]
    for case in {case.name: case for case in chosen}.values():  # loads what is imported late
        run_job(case, model, write_files(case, Size(rows=50), scratch))

    print(table_head("job", "ten times the", "CPU seconds", "factor", "added MB"))
    for case in chosen:
        seconds, peak = measure(case, case.size, model)
        tenfold_seconds, tenfold_peak = measure(case, case.size.tenfold(case.dimension), model)
        cells = (
            f"{case.dimension} (from {getattr(case.size, case.dimension):,})",
            f"{seconds:.2f} to {tenfold_seconds:.2f}",
            f"{tenfold_seconds / seconds:.1f}",
            f"{peak / MB:.0f} to {tenfold_peak / MB:.0f}",
        )
        print(table_row(case.name, *cells), flush=True)
