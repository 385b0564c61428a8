"""Two ranks of one core each against one rank on one core, in turn: a Llama of 135M on 8 micro-batches, in fp32."""

import argparse
import os

import numpy as np
from common import NO_OUTPUT, machine, random_tokens, scratch
from turns import in_turns, training

# SmolLM2-135M, but for its 9 heads on 3 key heads, which two tensor-parallel ranks cannot share.
MODEL = (
    *("model.vocab_size=49152", "model.hidden_size=576", "model.ffn_hidden_size=1536", "model.num_layers=30"),
    *("model.num_attention_heads=12", "model.num_kv_heads=4"),
)
LAYOUTS = "dp2", "tp2", "pp2"
_WARM_UP = 2  # steps: the first compiles, and in the second the heap grows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    steps = _WARM_UP + arguments.rounds
    with scratch() as folder:
        data = f"data.train_dir={random_tokens(folder, 8 * steps, arguments.length)}"
        sizes = f"data.seq_length={arguments.length}", "data.global_batch_size=8", "data.micro_batch_size=1"
        words = *MODEL, data, *sizes, f"trainer.max_steps={steps}", "precision=fp32", "trainer.accelerator=cpu"
        runners = in_turns(folder, *(training(*words, *NO_OUTPUT, f"parallel={each}") for each in ("single", *LAYOUTS)))
    alone, *together = (np.array(runner.seconds[_WARM_UP:]) for runner in runners)
    print(f"{machine()}\none rank: {np.median(alone):.1f} s a step")
    for layout, seconds in zip(LAYOUTS, together, strict=True):
        speeds = alone / seconds
        print(f"{layout}: {np.median(speeds):.2f} times its speed ({speeds.min():.2f} to {speeds.max():.2f})")


if __name__ == "__main__":
    main()
