from argparse import ArgumentParser, Namespace
from pathlib import Path

from loomtrain.commands.export import DTYPES, NXDT_WRITERS, export

HELP = "Convert a checkpoint into a Hugging Face folder, in one process."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a loomtrain or NxDT checkpoint, or a run directory")
    parser.add_argument("out", type=Path, help="a folder that is new or empty")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="default: bfloat16 if the base or the run has it, else float32",
    )
    parser.add_argument(
        "--config", help="for an NxDT checkpoint: the model's config.json, or the run's YAML file"
    )
    parser.add_argument(
        "--nxdt-written-by",
        choices=NXDT_WRITERS,
        help="for an NxDT folder of weights alone whose layout depends on that",
    )
    parser.add_argument(
        "--family", metavar="TARGET", help="for a family of your own: its model.family._target_"
    )


def main(arguments: Namespace) -> int:
    export(
        arguments.source,
        arguments.out,
        arguments.dtype,
        arguments.config,
        arguments.family,
        arguments.nxdt_written_by,
    )
    return 0
