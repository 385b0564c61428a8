from argparse import Namespace

from loomtrain.commands.arguments import add_config, config_from
from loomtrain.config import Config
from loomtrain.config.check import data_problems
from loomtrain.config.derive import has_validation
from loomtrain.errors import INTERRUPTED
from loomtrain.launch import launch, problems_here, set_up

HELP = "Score the run's latest weights, or else model.pretrained, on the validation data."

add_arguments = add_config


def main(arguments: Namespace) -> int:
    config = config_from(arguments, _problems)
    set_up(config)
    from loomtrain.lightning.scoring import score

    return 0 if launch(config, score) else INTERRUPTED


def _problems(config: Config) -> list[str]:
    problems = [*problems_here(config), *data_problems(config, "val_dir")]
    if not problems and config.trainer.limit_val_batches and not has_validation(config):
        problems.append(
            "data.val_dir is not set, so there is nothing to score. Name a file, a folder or hub:NAME:SPLIT."
        )
    if not config.trainer.limit_val_batches:
        problems.append("trainer.limit_val_batches=0 leaves nothing to score. Use 1.0 for all of the data.")
    return problems
