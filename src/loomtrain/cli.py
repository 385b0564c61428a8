"""The `loomtrain` command."""

import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper

from loomtrain import console
from loomtrain.commands import compile, evaluate, export, plan, prepare, train, verify
from loomtrain.errors import FAILED, INTERRUPTED, MISTAKE, Interrupted, RunError, UserError
from loomtrain.launch.place import is_first

COMMANDS = {
    "train": train,
    "compile": compile,
    "plan": plan,
    "verify": verify,
    "evaluate": evaluate,
    "export": export,
    "prepare": prepare,
}
_FIRST_RANKS_HEAD_START = 20  # seconds


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    parser = ArgumentParser("loomtrain", description="Train Llama and BERT: one model, any layout.")
    parser.add_argument("--version", action="version", version=version("loomtrain"))
    choices = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(choices.add_parser(name, help=command.HELP, description=command.HELP))
    name = words[0] if words and words[0] in COMMANDS else parser.parse_args(words).command
    arguments = choices.choices[name].parse_intermixed_args(words[1:])  # options may stand between overrides
    console.quiet_libraries()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may not fit the terminal's encoding
    try:
        return COMMANDS[name].main(arguments)
    except (UserError, RunError) as error:
        if not is_first() and isinstance(error, UserError):
            # Every rank finds the same mistake. The launcher ends this one once the first has told of it.
            time.sleep(_FIRST_RANKS_HEAD_START)
        print(console.printable(str(error)), file=sys.stderr)
        return MISTAKE if isinstance(error, UserError) else FAILED
    except (Interrupted, KeyboardInterrupt):
        print("Interrupted before training began.", file=sys.stderr)
        return INTERRUPTED
