"""Train Llama and BERT with tensor, pipeline and ZeRO-1 parallelism: one model, any layout."""

from loomtrain.api import train
from loomtrain.config import Config, load_config
from loomtrain.errors import RunError, UserError

__all__ = ["Config", "RunError", "UserError", "load_config", "train"]
