import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from loomtrain.cli.arguments import add_config, messages_to_stderr, name_and_overrides
from loomtrain.config import Config
from loomtrain.config.compose import exists, find
from loomtrain.config.derive import has_validation
from loomtrain.config.load import load_checked
from loomtrain.config.validate import data_problems
from loomtrain.engine.run_dir import SOURCE, finite, saved_config
from loomtrain.errors import INTERRUPTED, UserError
from loomtrain.launch import launcher_for, problems_here
from loomtrain.launch.environment import is_first

HELP = "Score a run on the validation data; if a config has no run yet, score its model.pretrained."


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the names of metrics.jsonl")


def main(arguments: Namespace) -> int:
    config = config_of(*name_and_overrides(arguments))
    if not arguments.json:
        return 0 if evaluate(config) else INTERRUPTED
    with messages_to_stderr():
        scores = evaluate(config)
    if scores and is_first():
        print(json.dumps(finite(scores), indent=2))
    return 0 if scores else INTERRUPTED


def evaluate(config: Config) -> dict[str, Any]:
    """The validation's metrics; none if it was interrupted."""
    launch = launcher_for(config)
    from loomtrain.lightning import validate

    return launch(validate.evaluate)


def config_of(name: str, overrides: list[str]) -> Config:
    """A run, a checkpoint or its config.yaml means those weights, even where an override changes the fingerprint."""
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    is_folder = Path(name, "config.yaml").is_file() and not exists(name)
    file = Path(name, "config.yaml").absolute() if is_folder else find(name)
    pinned, others = _pinned(file), keys & {"model", "model.pretrained", SOURCE}
    if is_folder and not pinned:
        raise UserError(f"{name} is neither a run nor a checkpoint. Name one, or the file {file}.")
    if is_folder and (clash := sorted(keys & {"model", "exp_manager.explicit_log_dir", SOURCE})):
        raise UserError(f"{name} and {clash[0]} both say which weights to score. Leave out the second, or name {file}.")
    return load_checked(str(file) if is_folder else name, [*pinned * (is_folder or not others), *overrides], problems)


def _pinned(file: Path) -> list[str]:
    folder = file.parent
    if file.name != "config.yaml":
        return []
    if (folder / "manifest.json").is_file() and (folder / "state.json").is_file():
        return [f"{SOURCE}={folder}"]
    return [f"exp_manager.explicit_log_dir={folder}"] if saved_config(folder) else []


def problems(config: Config) -> list[str]:
    found = [*problems_here(config), *data_problems(config, "val_dir")]
    if not found and config.trainer.limit_val_batches and not has_validation(config):
        found.append("data.val_dir is not set. Name the data to score: a file, a folder or hub:NAME:SPLIT.")
    if not config.trainer.limit_val_batches:
        found.append("trainer.limit_val_batches=0 leaves nothing to score. Use 1.0 for all of the data.")
    return found
