from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from loomtrain import console
from loomtrain.commands.arguments import add_config, config_from, name_and_overrides
from loomtrain.commands.sweep import sweep
from loomtrain.config import Config
from loomtrain.config.check import data_problems, problems_of
from loomtrain.config.load import to_yaml
from loomtrain.errors import INTERRUPTED, UserError
from loomtrain.imports import uncollected
from loomtrain.launch import launch, problems_here, set_up
from loomtrain.launch.place import Place, origin
from loomtrain.rundir import RunDirectory

HELP = "Train a model."


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--cfg", choices=["job"], help="print the config, and train nothing")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of key=a,b in turn")


def main(arguments: Namespace) -> int:
    if arguments.cfg:
        print(to_yaml(config_from(arguments, lambda config: problems_of(config, None))), end="")
        return 0
    if arguments.multirun:
        return sweep(*name_and_overrides(arguments), problems, train)
    return 0 if train(config_from(arguments, problems))["status"] == "finished" else INTERRUPTED


def problems(config: Config) -> list[str]:
    return [*problems_here(config), *data_problems(config)]


def train(config: Config) -> dict[str, Any]:
    console.quiet_libraries()
    with uncollected():
        set_up(config)
        from loomtrain.lightning import session

    try:
        return launch(config, session.train, restarts=config.trainer.max_restarts)
    except UserError:
        raise
    except Exception as error:
        with suppress(OSError):  # such as the full disk that ended the run
            RunDirectory(config).write_ending(error, ranks_are_gone=not isinstance(origin(), Place))
        raise
