"""Two ranks of one core each against one rank on one core, in turn: a Llama of 135M on 8 micro-batches, in fp32."""

import argparse
import os
import statistics

from common import NO_OUTPUT, machine, random_tokens, scratch, train

# SmolLM2-135M, but for its 9 heads on 3 key heads, which two tensor-parallel ranks cannot share.
MODEL = (
    *("model.vocab_size=49152", "model.hidden_size=576", "model.ffn_hidden_size=1536", "model.num_layers=30"),
    *("model.num_attention_heads=12", "model.num_kv_heads=4"),
)
LAYOUTS = "dp2", "tp2", "pp2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    speeds = {layout: [] for layout in LAYOUTS}
    with scratch() as folder:
        data = f"data.train_dir={random_tokens(folder, 32, arguments.length)}", f"data.seq_length={arguments.length}"
        sizes = "data.global_batch_size=8", "data.micro_batch_size=1", "trainer.max_steps=4"

        def seconds(layout: str) -> float:
            words = *MODEL, *data, *sizes, *NO_OUTPUT, "precision=fp32", "trainer.accelerator=cpu", f"parallel={layout}"
            mean = statistics.mean(
                step["step_seconds"] for step in train(folder, *words)[1][2:]
            )  # by then the heap has grown
            print(f"{layout}: {mean:.2f} s a step", flush=True)
            return mean

        for _ in range(arguments.rounds):
            alone = seconds("single")
            for layout in LAYOUTS:
                speeds[layout].append(alone / seconds(layout))
    print(machine())
    for layout, each in speeds.items():
        print(f"{layout}: {statistics.median(each):.2f} times one rank ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
