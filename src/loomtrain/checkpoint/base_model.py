"""The pretrained model that a run began with. A LoRA checkpoint refers to it, rather than copy its frozen weights."""

from pathlib import Path
from typing import Any

from loomtrain.checkpoint.hf.load import Pretrained, match_pretrained
from loomtrain.errors import UserError
from loomtrain.models.base import Model


def base_record(pretrained: Pretrained, holds_frozen_weights: bool) -> dict[str, Any]:
    """As state.json keeps it."""
    return {"source": pretrained.source, "digest": pretrained.digest, "holds_frozen_weights": holds_frozen_weights}


def open_base(checkpoint: object, record: dict[str, Any], model: Model, elsewhere: str | None) -> Pretrained:
    """From where it was, or from `elsewhere` if that has the same weights."""
    problem = "cannot be found"
    for source in dict.fromkeys(filter(None, [elsewhere, record["source"]])):
        try:
            if (base := match_pretrained(source, model, keep_classifier=False)).digest == record["digest"]:
                return base
            problem = "has changed since"
        except UserError as error:
            gone = Path(source).is_absolute() and not Path(source).exists()
            problem = "is gone" if gone else f"cannot be read ({error})"
    raise UserError(
        f"{checkpoint} holds a LoRA adapter for the base model {record['source']}, which {problem}. "
        "Put the original weights back there. To resume or evaluate, you can also name a copy with model.pretrained."
    )
