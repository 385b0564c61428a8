"""ZeRO-3, context parallelism and experts on CPU ranks: their memory and speed, and what `plan` says of each run."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from common import NO_OUTPUT, idle_bytes, machine, plan, random_tokens, scratch, train
from turns import Command, Runner, in_turns, training

RATE, WARM_UP, ROUNDS = 1e-4, 2, 3
EAGER, FP32, BF16 = "compile.enabled=false", "precision=fp32", "precision=mixed_precision"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Job:
    """A model with random weights, and random tokens for it."""

    def __init__(self, folder: Path, kind: str, layers: int, width: int, mlp: int, **more: int) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
        sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
        config = transformers.AutoConfig.for_model(kind, max_position_embeddings=8192, **sizes | more)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(self.folder / "model")
        self.title = f"{kind} of {model.num_parameters() / 1e6:.0f}M"

    def words(self, length: int, batch: int, *more: str) -> tuple[str, ...]:
        settings = {
            "trainer": {"accelerator": "cpu", "max_steps": WARM_UP + ROUNDS, "gradient_clip_val": 1.0},
            "data": {"train_dir": str(self._rows(length, batch)), "seq_length": length, "shuffle": False},
            "model": {"pretrained": str(self.folder / "model"), "optim": {"lr": RATE, "weight_decay": 0}},
        }
        (path := self.folder / f"{length}x{batch}.yaml").write_text(json.dumps(settings))
        return str(path), f"data.global_batch_size={batch}", *NO_OUTPUT, *more

    def peer(self, script: str, length: int, batch: int, *launcher: str, **settings: object) -> Command:
        rows = [json.loads(line)["input_ids"] for line in self._rows(length, batch).read_text().splitlines()]
        job = {"kind": "causal", "model": str(self.folder / "model"), "rate": RATE, "device": "cpu", "batch": batch}
        job |= {"micro_batch": batch, "rows": [{"input_ids": row, "labels": row} for row in rows]} | settings

        def command(run: Path) -> list[str]:
            (run / "job.json").write_text(json.dumps(job))
            return [sys.executable, *launcher, str(Path(__file__).with_name(script)), str(run / "job.json"), str(run)]

        return command

    def _rows(self, length: int, batch: int) -> Path:
        return random_tokens(self.folder, (WARM_UP + ROUNDS) * batch, length)


def memory(title: str, summary: dict, words: tuple[str, ...]) -> int:
    """Of the fullest rank, above an idle process."""
    peak, planned = max(summary["peak_bytes"]) - idle_bytes(EAGER not in words), plan(*words)["peak_bytes"]
    print(f"{title}: {peak / 1e6:,.0f} MB; plan says {planned / 1e6:,.0f} MB ({planned / peak - 1:+.0%})", flush=True)
    return peak


def summary_of(runner: Runner) -> dict:
    return json.loads((runner.folder / "summary.json").read_text())


def speed(title: str, ours: Runner, theirs: Runner) -> None:
    seconds, their_seconds = (np.array(each.seconds[WARM_UP:]) for each in (ours, theirs))
    speeds = their_seconds / seconds
    losses = " / ".join(f"{float(each.steps[-1]['reduced_train_loss']):.4f}" for each in (ours, theirs))
    print(
        f"{title}: {np.median(speeds):.2f} times its speed ({speeds.min():.2f} to {speeds.max():.2f}); "
        f"{np.median(seconds):.2f} / {np.median(their_seconds):.2f} s a step; last loss {losses}",
        flush=True,
    )


def zero_memory(folder: Path) -> None:
    job, peaks = Job(folder, "llama", 24, 1024, 3584, vocab_size=16000), []
    for stage in (1, 2, 3):
        layout = "trainer.devices=4", f"distributed_strategy.zero_stage={stage}", "trainer.max_steps=3"
        words = job.words(128, 4, *layout, FP32, EAGER)
        peaks.append(memory(f"{job.title}, four ranks, ZeRO-{stage}", train(folder, *words)[0], words))
    print(f"ZeRO-2 needs {peaks[1] / peaks[0]:.0%} of ZeRO-1's memory, and ZeRO-3 {peaks[2] / peaks[0]:.0%}")


def zero_speed(folder: Path) -> None:
    os.environ.update(ONE_THREAD, GLOO_SOCKET_IFNAME="lo")
    job = Job(folder, "llama", 12, 1024, 2816, vocab_size=16000)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    for precision in (FP32, BF16):
        words = job.words(512, 2, "trainer.devices=2", "distributed_strategy.zero_stage=3", precision)
        train(folder, *words, "trainer.max_steps=1")  # fills the compile cache, so that the peak is a run's own
        peer = job.peer("fsdp_peer.py", 512, 2, *torchrun, bf16=precision == BF16, compiled=False)
        ours, theirs = in_turns(folder, training(*words), peer)
        speed(f"{job.title}, two ranks, {precision}, ZeRO-3 beside FSDP2", ours, theirs)
        memory("ZeRO-3", summary_of(ours), words)


def context(folder: Path) -> None:
    os.environ.update(ONE_THREAD)
    job = Job(folder, "llama", 4, 512, 1408, vocab_size=4096)
    layouts = {"one rank": ("parallel=single", FP32, EAGER), "CP2": ("parallel=cp2", FP32, EAGER)}
    runners = in_turns(folder, *(training(*job.words(8192, 1, *each)) for each in layouts.values()))
    speed(f"{job.title} at length 8,192, CP2 beside one rank", *reversed(runners))
    activations = []
    for (name, layout), runner in zip(layouts.items(), runners, strict=True):
        without = max(train(folder, *job.words(16, 1, *layout))[0]["peak_bytes"]) - idle_bytes()
        activations.append(memory(name, summary_of(runner), job.words(8192, 1, *layout)) - without)
    print(f"above the same run at length 16, CP2 needs {activations[1] / activations[0]:.0%} of one rank's memory")


def experts(folder: Path) -> None:
    job = Job(folder, "mixtral", 6, 512, 1792, vocab_size=16000)
    modes = (
        ("eager", False),
        ("grouped_mm", False),
        ("grouped_mm", True),
    )  # a loop over experts would be compiled in pieces
    for precision in (FP32, BF16):
        words = job.words(512, 4, "data.micro_batch_size=auto", precision)
        train(folder, *words, "trainer.max_steps=1")
        peers = (
            job.peer("peer.py", 512, 4, bf16=precision == BF16, compiled=on, options={"experts_implementation": kernel})
            for kernel, on in modes
        )
        ours, *others = in_turns(folder, training(*words), *peers)
        for (kernel, compiled), theirs in zip(modes, others, strict=True):
            speed(
                f"{job.title}, {precision}, beside Trainer with {kernel} experts{', compiled' * compiled}", ours, theirs
            )
        memory(job.title, summary_of(ours), words)


def main() -> None:
    parts = {each.__name__: each for each in (zero_memory, zero_speed, context, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    print(machine(), flush=True)
    with scratch() as folder:
        parts[parser.parse_args().part](folder)


if __name__ == "__main__":
    main()
