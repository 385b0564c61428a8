"""Plain models of `embed`, `blocks` and `head`. They know nothing of ranks: how to split them is a table."""

from loomtrain.architecture import Architecture
from loomtrain.models.base import Model
from loomtrain.models.bert import Bert
from loomtrain.models.layers import Seam
from loomtrain.models.llama import Llama
from loomtrain.models.lora import Lora, adapt

__all__ = ["Model", "create"]

_FAMILIES: dict[str, type[Model]] = {"llama": Llama, "bert": Bert, "roberta": Bert, "xlm-roberta": Bert}


def create(architecture: Architecture, classifies: bool, seam: Seam | None = None, lora: Lora | None = None) -> Model:
    """A model on the meta device: shapes without weights."""
    model = _FAMILIES[architecture.family](architecture, classifies, seam or Seam())
    if lora:
        adapt(model, lora)
    return model
