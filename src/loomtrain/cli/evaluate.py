from argparse import Namespace

from loomtrain.cli.arguments import add_config, config_from
from loomtrain.config import Config
from loomtrain.config.derive import has_validation
from loomtrain.config.validate import data_problems
from loomtrain.errors import INTERRUPTED
from loomtrain.launch import launcher_for, problems_here

HELP = "Score the run's latest weights on the validation data; if it has none, score model.pretrained."

add_arguments = add_config


def main(arguments: Namespace) -> int:
    config = config_from(arguments, _problems)
    launch = launcher_for(config)
    from loomtrain.lightning.validate import evaluate

    return 0 if launch(evaluate) else INTERRUPTED


def _problems(config: Config) -> list[str]:
    problems = [*problems_here(config), *data_problems(config, "val_dir")]
    if not problems and config.trainer.limit_val_batches and not has_validation(config):
        problems.append("data.val_dir is not set. Name the data to score: a file, a folder or hub:NAME:SPLIT.")
    if not config.trainer.limit_val_batches:
        problems.append("trainer.limit_val_batches=0 leaves nothing to score. Use 1.0 for all of the data.")
    return problems
