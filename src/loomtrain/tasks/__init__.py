"""What is learned: rows to targets, a loss as sums, and metrics from those sums."""

from loomtrain.architecture import Architecture
from loomtrain.config import Config
from loomtrain.data.tokenizer import Tokenizer
from loomtrain.tasks.base import Task
from loomtrain.tasks.causal_lm import CausalLM
from loomtrain.tasks.classification import Classification
from loomtrain.tasks.indexed import IndexedLM
from loomtrain.tasks.masked_lm import MaskedLM
from loomtrain.tasks.preference import Dpo, Orpo
from loomtrain.tasks.sft import Sft

__all__ = ["Task", "create"]

_TASKS: dict[str, type[Task]] = {"causal_lm": CausalLM, "masked_lm": MaskedLM, "classification": Classification}


def create(config: Config, architecture: Architecture, tokenizer: Tokenizer | None) -> Task:
    strategy = config.model_alignment_strategy
    ways: list[tuple[object, type[Task]]] = [
        (strategy.sft, Sft),
        (strategy.dpo, Dpo),
        (strategy.orpo, Orpo),
        (config.data.data_prefix, IndexedLM),
    ]
    return next((kind for chosen, kind in ways if chosen), _TASKS[config.task])(config, architecture, tokenizer)
