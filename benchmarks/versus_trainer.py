"""SmolLM2-135M at length 1024, micro-batch 1, global batch 2, fp32, AdamW: loomtrain and `Trainer` in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import NO_OUTPUT, loomtrain, machine, results, scratch

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPE = "smollm2_135m", "data=python_docs"
AS_THE_PEER = "optim=adamw_linear", "model.optim.sched.name=constant", "model.optim.lr=1e-4", "data.shuffle=false"


def peak_of(command: list[str], output: Path) -> int:
    """The peak resident memory of the process that trains, plus what a supervisor above it holds of its own."""
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    supervisor = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            supervisor = psutil.Process(process.pid).memory_full_info().uss if "loomtrain" in command else 0
        time.sleep(2)
    if ended[1]:
        sys.exit(output.read_text())
    return ended[2].ru_maxrss * 1024 + supervisor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--peer", choices=["eager", "compiled"], default="eager")
    arguments = parser.parse_args()
    seconds, peaks, losses = {"loomtrain": [], "Trainer": []}, {"loomtrain": [], "Trainer": []}, {}
    with scratch() as folder:
        rows, output = folder / "rows", folder / "output"
        subprocess.run(loomtrain("prepare", *RECIPE, "--out", rows), check=True, stdout=subprocess.DEVNULL)
        for turn in range(arguments.rounds):
            run = folder / f"run-{turn}"
            here = (
                f"data.train_dir={rows}",
                f"trainer.max_steps={arguments.steps}",
                f"exp_manager.explicit_log_dir={run}",
            )
            ours = loomtrain(
                "train", *RECIPE, *AS_THE_PEER, *NO_OUTPUT, "precision=fp32", "trainer.accelerator=cpu", *here
            )
            peaks["loomtrain"].append(peak_of(ours, output))
            steps = results(run)[1]
            seconds["loomtrain"] += [step["step_seconds"] for step in steps[1:]]
            losses["loomtrain"] = steps[-1]["reduced_train_loss"]

            peer = [
                sys.executable,
                Path(__file__).with_name("peer.py"),
                MODEL,
                rows,
                folder,
                arguments.steps,
                arguments.peer,
            ]
            peaks["Trainer"].append(peak_of(list(map(str, peer)), output))
            report = json.loads(next(line for line in output.read_text().splitlines() if line.startswith('{"seconds"')))
            seconds["Trainer"] += report["seconds"][1:]
            losses["Trainer"] = report["losses"][-1]

    print(machine())
    for name, times in seconds.items():
        print(
            f"{name}: {statistics.median(times):.2f} s a step ({min(times):.2f} to {max(times):.2f}), "
            f"peak {max(peaks[name]) / 1e6:,.0f} MB, last loss {losses[name]:.4f}"
        )
    speed = statistics.median(seconds["Trainer"]) / statistics.median(seconds["loomtrain"])
    print(
        f"{speed:.2f} times the {arguments.peer} peer's speed, in "
        f"{max(peaks['loomtrain']) / max(peaks['Trainer']):.0%} of its memory"
    )


if __name__ == "__main__":
    main()
