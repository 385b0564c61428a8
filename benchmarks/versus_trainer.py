"""loomtrain and Hugging Face `Trainer` in turn, on four workloads in fp32 with AdamW, on all cores."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import NO_OUTPUT, Watched, loomtrain, machine, scratch, watch
from report import Comparison, publish, table
from workloads import LORA, WORKLOADS, Batches, Workload

RATE = 1e-4
AS_THE_PEER = (
    *("optim=adamw_linear", "model.optim.sched.name=constant", f"model.optim.lr={RATE}", "precision=fp32"),
    *("trainer.accelerator=cpu", "data.shuffle=false", "data.val_dir=null", "data.val_fraction=0"),
)


def matmul_peak() -> float:
    """FLOP/s of the quicker of torch's and numpy's libraries, on a large square product."""
    square, rates = np.random.default_rng(0).random((2048, 2048), np.float32), []
    for factor in (torch.from_numpy(square), square):
        other, seconds = factor + 1, []
        for _ in range(10):
            started = time.perf_counter()
            factor @ other
            seconds.append(time.perf_counter() - started)
        rates.append(2 * 2048**3 / min(seconds))
    return max(rates)


def our_words(workload: Workload, batches: Batches, folder: Path) -> list[str]:
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(example.row) + "\n" for batch in batches for example in batch))
    sizes = f"data.global_batch_size={workload.batch}", f"trainer.max_steps={len(batches)}"
    return [workload.recipe, *AS_THE_PEER, *NO_OUTPUT, f"data.train_dir={rows}", *sizes]


def run_peer(workload: Workload, batches: Batches, setting: str, folder: Path) -> Watched:
    job = {name: getattr(workload, name) for name in ("kind", "model", "batch", "micro_batch")}
    rows = [example.tokenized for batch in batches for example in batch]
    path = folder / "job.json"
    path.write_text(json.dumps(job | {"rows": rows, "lora": LORA, "rate": RATE, "compiled": setting == "compiled"}))
    return watch(folder, lambda run: [sys.executable, str(Path(__file__).with_name("peer.py")), str(path), str(run)])


def compare(workload: Workload, arguments: argparse.Namespace, folder: Path) -> Comparison:
    steps = arguments.steps - workload.warm_up if arguments.steps else workload.steps
    our_batches, peer_batches = workload.batches(getattr(arguments, workload.data), steps)
    words = our_words(workload, our_batches, folder)
    subprocess.run(loomtrain("compile", *words), check=True, stdout=subprocess.DEVNULL)

    def pace(run: Watched) -> float:
        return statistics.mean(step["step_seconds"] for step in run.steps[workload.warm_up :])

    def told(name: str, run: Watched) -> Watched:
        loss = float(run.steps[-1]["reduced_train_loss"])
        figures = f"{pace(run):.2f} s a step, {run.peak / 1e6:,.0f} MB, last loss {loss:.4f}"
        print(f"{workload.title}, {name}: {figures}, first step done after {run.first_step_done:.1f} s", flush=True)
        return run

    ours, theirs, settings = [], [], [arguments.peer] if arguments.peer else ["eager", "compiled"]
    for _ in range(arguments.rounds):
        tried = {each: told(f"Trainer {each}", run_peer(workload, peer_batches, each, folder)) for each in settings}
        settings = [min(tried, key=lambda each: pace(tried[each]))]  # later rounds run only the quicker
        theirs.append(tried[settings[0]])
        run = watch(folder, lambda run: loomtrain("train", *words, f"exp_manager.explicit_log_dir={run}"))
        ours.append(told("loomtrain", run))

    trained = sum(step["tokens_per_second"] * step["step_seconds"] for step in ours[0].steps)
    given = sum(len(example) for batch in peer_batches for example in batch)
    if round(trained) != given:
        sys.exit(f"loomtrain trained on {trained:.0f} tokens, and the peer on {given}.")
    return Comparison(
        workload.title,
        settings[0],
        *([pace(run) for run in runs] for runs in (ours, theirs)),
        *(max(run.peak for run in runs) for runs in (ours, theirs)),
        *(statistics.median(run.first_step_done for run in runs) for runs in (ours, theirs)),
        workload.flops(our_batches[workload.warm_up :]) / steps,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of a run, with those that warm it up")
    parser.add_argument("--peer", choices=["eager", "compiled"], help="rather than the quicker of the two")
    parser.add_argument("--text", default="builtin:python_docs")
    parser.add_argument("--emotion", default="hub:dair-ai/emotion:train", help="or a file of its rows")
    parser.add_argument("--dolly", default="hub:databricks/databricks-dolly-15k:train", help="or a file of its rows")
    parser.add_argument("--publish", action="store_true", help="write the table and the chart into docs/")
    arguments = parser.parse_args()
    comparisons, peak = [], matmul_peak()
    for name in arguments.only:
        with scratch() as folder:
            comparisons.append(compare(WORKLOADS[name], arguments, folder))
        peak = max(peak, matmul_peak())
    text = f"{table(comparisons, peak)}\n\nOn {machine()}. The matmul peak is {peak / 1e9:.0f} GFLOP/s."
    print(text)
    if arguments.publish:
        publish(text, comparisons)


if __name__ == "__main__":
    main()
