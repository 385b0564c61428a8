from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from loomtrain import console
from loomtrain.commands.arguments import add_config, config_from
from loomtrain.config import Config
from loomtrain.config.check import data_problems, problems_of
from loomtrain.config.load import to_yaml
from loomtrain.errors import INTERRUPTED, UserError
from loomtrain.launch import launch, problems_here
from loomtrain.launch.place import launched_place
from loomtrain.rundir import RunDirectory

HELP = "Train a model."


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--cfg", choices=["job"], help="print the config, and train nothing")


def main(arguments: Namespace) -> int:
    if arguments.cfg:
        print(to_yaml(config_from(arguments, lambda config: problems_of(config, None))), end="")
        return 0
    return 0 if train(config_from(arguments, problems))["status"] == "finished" else INTERRUPTED


def problems(config: Config) -> list[str]:
    return [*problems_here(config), *data_problems(config)]


def train(config: Config) -> dict[str, Any]:
    console.quiet_libraries()
    from loomtrain.lightning import session

    try:
        return launch(config, session.train, restarts=config.trainer.max_restarts)
    except UserError:
        raise
    except Exception as error:
        with suppress(OSError):  # such as the full disk that ended the run
            RunDirectory(config).write_ending(error, ranks_are_gone=not launched_place())
        raise
