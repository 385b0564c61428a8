from argparse import Namespace
from pathlib import Path

from loomtrain.cli.arguments import add_config, name_and_overrides
from loomtrain.config import Config
from loomtrain.config.compose import find
from loomtrain.config.derive import has_validation
from loomtrain.config.load import load_checked
from loomtrain.config.validate import data_problems
from loomtrain.engine.run_dir import SOURCE, saved_config
from loomtrain.errors import INTERRUPTED
from loomtrain.launch import launcher_for, problems_here

HELP = "Score the run's latest weights on the validation data; if it has none, score model.pretrained."

add_arguments = add_config


def main(arguments: Namespace) -> int:
    name, overrides = name_and_overrides(arguments)
    config = load_checked(name, [*_pinned(find(name), overrides), *overrides], _problems)
    launch = launcher_for(config)
    from loomtrain.lightning.validate import evaluate

    return 0 if launch(evaluate) else INTERRUPTED


def _pinned(file: Path, overrides: list[str]) -> list[str]:
    """The config.yaml of a run or a checkpoint means those weights, also where an override changes the fingerprint."""
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    folder = file.parent
    if file.name != "config.yaml" or keys & {"model", "model.pretrained", SOURCE}:
        return []
    if (folder / "manifest.json").is_file() and (folder / "state.json").is_file():
        return [f"{SOURCE}={folder}"]
    return [f"exp_manager.explicit_log_dir={folder}"] if saved_config(folder) else []


def _problems(config: Config) -> list[str]:
    problems = [*problems_here(config), *data_problems(config, "val_dir")]
    if not problems and config.trainer.limit_val_batches and not has_validation(config):
        problems.append("data.val_dir is not set. Name the data to score: a file, a folder or hub:NAME:SPLIT.")
    if not config.trainer.limit_val_batches:
        problems.append("trainer.limit_val_batches=0 leaves nothing to score. Use 1.0 for all of the data.")
    return problems
