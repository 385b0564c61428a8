"""The share of a SmolLM2-135M step that is neither a pass nor the optimizer: Lightning, data, logging and norms."""

import os
import time
from pathlib import Path

from common import NO_OUTPUT, machine, scratch, train
from pytorch_lightning import Callback

from loomtrain.engine import step


class Stopwatch(Callback):
    """Appends to a file the seconds of each step's real work."""

    def __init__(self, path: str) -> None:
        self.path, self.seconds = Path(path), 0.0

    def on_train_start(self, trainer, module) -> None:
        step.run_pipeline = self.timed(step.run_pipeline)
        module.run.optimizer.step = self.timed(module.run.optimizer.step)

    def timed(self, function):
        def call(*arguments, **named):
            started = time.perf_counter()
            result = function(*arguments, **named)
            self.seconds += time.perf_counter() - started
            return result

        return call

    def on_train_batch_end(self, *_) -> None:
        with self.path.open("a") as file:
            print(self.seconds, file=file)
        self.seconds = 0.0


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    with scratch() as folder:
        watch = f"trainer.callbacks=[{{_target_: overhead.Stopwatch, path: {folder / 'work'}}}]"
        words = "smollm2_135m", "data=python_docs", "precision=fp32", "trainer.max_steps=4", watch
        whole = [each["step_seconds"] for each in train(folder, *words, *NO_OUTPUT)[1][1:]]
        work = [float(line) for line in (folder / "work").read_text().split()[1:]]
    rest = sum(whole) - sum(work)
    print(
        f"{machine()}\n{rest / len(whole):.3f} s of a step of {sum(whole) / len(whole):.1f} s: {rest / sum(whole):.2%}"
    )


if __name__ == "__main__":
    main()
