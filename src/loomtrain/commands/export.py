from argparse import ArgumentParser, Namespace
from pathlib import Path

from loomtrain import console
from loomtrain.errors import RunError, UserError

HELP = "Turn a checkpoint into a Hugging Face folder, in one process."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint; or a run or a folder of checkpoints, for its newest")
    parser.add_argument("out", type=Path, help="a folder that is new or empty")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: what the run computed in")


def main(arguments: Namespace) -> int:
    out = require_new(arguments.out)
    console.quiet_libraries()
    from loomtrain.checkpoint.export import export
    from loomtrain.checkpoint.shelf import open_checkpoint
    from loomtrain.parallel.mesh import Group

    try:
        checkpoint = open_checkpoint(arguments.source, Group([0], 0))
        export(checkpoint, out, arguments.dtype)
    except OSError as error:
        raise RunError(f"The export failed: {error}") from error
    console.say(f"Exported {checkpoint.folder} to {out}")
    return 0


def require_new(out: Path) -> Path:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty. Name a new folder.")
    return out.resolve()
