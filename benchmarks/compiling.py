"""What compiling ahead saves, and what it costs for a cluster's run: SmolLM2-135M's first step, and Llama-3-8B."""

import os
import statistics
import subprocess
import time
from contextlib import suppress

import psutil
from common import NO_OUTPUT, loomtrain, machine, random_tokens, scratch, train


def measured(*words: object) -> str:
    """The command's seconds, and the peak memory of all its processes together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(loomtrain(*words), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))
        time.sleep(0.25)
    assert process.returncode == os.EX_OK
    return f"{time.perf_counter() - started:.0f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    print(machine())
    with scratch() as folder:
        data = f"data.train_dir={random_tokens(folder, 4, 128)}", "data.val_dir=null", "data.seq_length=128"
        run = "smollm2_135m", *data, "data.global_batch_size=1", "trainer.max_steps=4", *NO_OUTPUT

        def extra_seconds(cache: str) -> float:
            first, *steady = (
                step["step_seconds"] for step in train(folder, *run, f"compiler_cache_url={folder / cache}")[1]
            )
            return first - statistics.median(steady)

        cold = extra_seconds("cold")
        measured("compile", *run, f"compiler_cache_url={folder / 'ahead'}")
        ahead = extra_seconds("ahead")
        print(
            f"the first step's extra time: {cold:.1f} s cold, {ahead:.1f} s after compiling ahead: {ahead / cold:.0%}"
        )
        print(
            "compiling Llama-3-8B for 128 ranks:",
            measured("compile", "hf_llama3_8B_config", f"compiler_cache_url={folder / '8b'}"),
        )
        print(
            "planning Llama-3-70B for 1,024 ranks:",
            measured("plan", "hf_llama3_70B_config", "trainer.num_nodes=32", "--hardware=trn1"),
        )


if __name__ == "__main__":
    main()
