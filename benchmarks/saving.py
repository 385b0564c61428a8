"""How long a save of SmolLM2-135M, with its AdamW moments, holds up training: plain, and in the background."""

import statistics

from common import machine, random_tokens, scratch, train

EVERY, STEPS = 4, 16


def main() -> None:
    held = {}
    with scratch() as folder:
        # Short examples: the state is as large, and a step's own noise is small beside the save.
        data = f"data.train_dir={random_tokens(folder, STEPS, 64)}", "data.val_dir=null", "data.seq_length=64"
        run = (
            "smollm2_135m",
            *data,
            "data.global_batch_size=1",
            "compile.enabled=false",
            "exp_manager.export_model=false",
        )

        def seconds_between_saves(*words: str) -> float:
            """All of the steps from one save to the next, so it counts what a background writer takes from them."""
            steps = [step["step_seconds"] for step in train(folder, *run, *words)[1]]
            return statistics.median(sum(steps[first : first + EVERY]) for first in range(EVERY, STEPS, EVERY))

        without = seconds_between_saves("exp_manager.create_checkpoint_callback=false")
        for background in (False, True):
            saves = f"exp_manager.checkpoint_callback_params.every_n_train_steps={EVERY}"
            held[background] = seconds_between_saves(saves, f"exp_manager.async_checkpointing={background}") - without
    print(f"{machine()}\n{EVERY} steps without a save: {without:.2f} s")
    print(
        f"a plain save adds {held[False]:.2f} s, one in the background {held[True]:.2f} s: "
        f"{held[True] / held[False]:.0%}"
    )


if __name__ == "__main__":
    main()
