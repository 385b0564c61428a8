"""The type in which an export stores its weights."""

import logging
import math

import torch

from loomtrain.checkpoint.meta import CheckpointMeta
from loomtrain.errors import UserError
from loomtrain.interop.hf.write import LARGEST_FLOAT16
from loomtrain.specs.target_scale import TargetScale

logger = logging.getLogger(__name__)

_FARTHEST_PREDICTION = 4  # from the targets' mean, in their standard deviations
_HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_dtype(meta: CheckpointMeta, asked_for: str | None) -> str:
    """Return the type that is asked for, or else the default.

    That is bfloat16 if the base or the run has it, unless it would round a regression's
    predictions away.
    """
    scale = meta.choices.target_scale
    if scale is not None and asked_for == "float16":
        _refuse_large_predictions(scale)
    if scale is not None and scale.needs_float32:
        if asked_for in _HALF_TYPES:
            _tell_of_coarse_predictions(scale, asked_for)
        return asked_for or "float32"

    if asked_for:
        return asked_for
    return "bfloat16" if _base_is_bfloat16(meta) else meta.model.dtype


def _base_is_bfloat16(meta: CheckpointMeta) -> bool:
    config = meta.model.config
    stated_dtype = config.get("dtype") or config.get("torch_dtype")
    return bool(meta.settings.values["model.pretrained"]) and stated_dtype == "bfloat16"


def _refuse_large_predictions(scale: TargetScale) -> None:
    """Refuse a head whose outputs would overflow, though each of its weights may fit."""
    for mean, deviation in zip(scale.means, scale.deviations, strict=True):
        largest = abs(mean) + _FARTHEST_PREDICTION * deviation
        if largest > LARGEST_FLOAT16:
            raise UserError(
                f"The model's predictions may reach {largest:,.6g}, and float16 ends at "
                f"{LARGEST_FLOAT16:,.0f}. Export without --dtype."
            )


def _tell_of_coarse_predictions(scale: TargetScale, dtype: str) -> None:
    largest_mean = max(abs(mean) for mean in scale.means)
    typical = max(largest_mean, *scale.deviations)
    spacing = 2.0 ** math.floor(math.log2(typical)) * torch.finfo(_HALF_TYPES[dtype]).eps
    logger.info(
        f"In {dtype}, predictions near {typical:,.6g} come in steps of {spacing:,.4g}. "
        "For finer ones, export without --dtype."
    )
