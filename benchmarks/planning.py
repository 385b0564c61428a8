"""The peak that `loomtrain plan` expects, against the measured one above an idle process."""

import json
import subprocess

from common import NO_OUTPUT, loomtrain, machine, random_tokens, scratch, train

FULL = "model.activations_checkpoint_granularity=full"
SMOL, ROBERTA = ("smollm2_135m", "model.num_layers=8"), ("roberta_mlm", "model.num_layers=4")
RUNS = {  # length, micro-batch, micro-batches, and the rest
    "SmolLM2, 8 layers": (1024, 1, 1, *SMOL),
    "SmolLM2, 8 layers, full recomputation": (2048, 1, 1, *SMOL, FULL),
    "SmolLM2, 12 layers, PP2": (512, 1, 4, *SMOL, "model.num_layers=12", "parallel=pp2"),
    "SmolLM2, 30 layers, DP2 with ZeRO-1": (256, 1, 2, "smollm2_135m", "parallel=dp2"),
    "RoBERTa masked LM, 4 layers": (512, 2, 1, *ROBERTA),
    "BERT classification, TP2": (128, 8, 1, "bert_emotion", "parallel=tp2", "model.num_labels=2"),
    "BERT classification, not compiled": (256, 4, 1, "bert_emotion", "model.num_labels=2", "compile.enabled=false"),
}


def main() -> None:
    print(f"{machine()}\n\n| run | length | planned, MB | measured, MB | difference |\n|---|---|---|---|---|")
    with scratch() as folder:
        common = "data.val_dir=null", "precision=fp32", "trainer.max_steps=3", "trainer.max_epochs=-1", *NO_OUTPUT
        tiny = (
            f"data.train_dir={random_tokens(folder, 1, 16)}",
            "data.seq_length=16",
            "parallel=single",
            "model.num_layers=1",
        )
        # The same program with next to no model: once it has filled the cache, with the compiler and without.
        idle = [
            train(folder, *common, *tiny, f"compile.enabled={on}")[0]["peak_bytes"][0] for on in (True, True, False)
        ]
        for name, (length, size, count, *words) in RUNS.items():
            words += [
                *common,
                f"data.train_dir={random_tokens(folder, 4 * size * count, length)}",
                f"data.seq_length={length}",
            ]
            words += [f"data.micro_batch_size={size}", f"data.global_batch_size={size * count}"]
            planned = json.loads(subprocess.check_output(loomtrain("plan", *words, "--json")))["peak_bytes"]
            peak = max(train(folder, *words)[0]["peak_bytes"]) - idle[2 if "compile.enabled=false" in words else 1]
            print(
                f"| {name} | {length} | {planned / 1e6:,.0f} | {peak / 1e6:,.0f} | {planned / peak - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
