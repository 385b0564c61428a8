"""Run Python on simulated GPUs: python -m simulated_gpu N [Python's arguments]"""

import os
import sys

from simulated_gpu.install import SetupError
from simulated_gpu.launch import environment

MOST_GPUS = 64


def main():
    gpus, *arguments = sys.argv[1:] or [""]
    if not gpus.isdecimal() or not 1 <= int(gpus) <= MOST_GPUS:
        sys.exit(f"The first argument is the number of GPUs, from 1 to {MOST_GPUS}, not {gpus!r}.")
    try:
        variables = environment(int(gpus))
    except SetupError as error:
        sys.exit(str(error))

    if variables.get("SIMULATED_GPU_VALUES") == "0":
        meaning = "Without values, every loss, weight and speed is meaningless."
    else:
        meaning = "The CPU computes their values, so no speed means anything."
    print(f"The GPUs are simulated. {meaning}", file=sys.stderr, flush=True)
    os.execve(sys.executable, [sys.executable, *arguments], variables)


if __name__ == "__main__":
    main()
