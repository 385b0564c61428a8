"""Hugging Face `Trainer` on prepared rows. Prints each step's seconds and loss as JSON. Run by versus_trainer.py."""

import json
import sys
import time

import datasets
import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends, self.losses = [time.perf_counter()], []

    def on_log(self, args, state, control, logs, **kwargs) -> None:
        if "loss" in logs:
            self.ends.append(time.perf_counter())
            self.losses.append(float(logs["loss"]))


def main(model: str, rows: str, out: str, steps: str, mode: str) -> None:
    settings = transformers.TrainingArguments(
        out,
        max_steps=int(steps),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        torch_compile=mode == "compiled",
        train_sampling_strategy="sequential",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_cache=False)
    data = datasets.load_from_disk(rows).remove_columns("attention_mask")  # all ones; without it SDPA is quickest
    clock = Clock()
    transformers.Trainer(network, settings, train_dataset=data, callbacks=[clock]).train()
    seconds = [end - start for start, end in zip(clock.ends, clock.ends[1:], strict=False)]
    print("\n" + json.dumps({"seconds": seconds, "losses": clock.losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
