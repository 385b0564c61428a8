"""The weights of the classes that `data.class_weights` gives in order or by name."""

import numpy as np

from loomtrain.errors import UserError, short_list, suggest
from loomtrain.tasks.labelled.classes import (
    MOST_LISTED,
    Classes,
    LabelNames,
    class_id,
    names_by_number,
)


def weights_by_name(
    setting: dict[str, float], classes: Classes, by_number: bool, label_names: LabelNames
) -> np.ndarray:
    given_names = names_by_number(label_names)
    weights = np.ones(len(classes))
    for key, weight in setting.items():
        name = key if key in classes else given_names.get(key, key)
        index = class_id(name, classes, by_number)
        if index is None:
            raise UserError(
                f"data.class_weights names {name!r}, which is no class. {suggest(name, classes)}"
            )
        weights[index] = weight
    return weights


def check_weights(weights: np.ndarray, classes: Classes) -> None:
    if len(weights) != len(classes):
        raise UserError(
            f"data.class_weights has {len(weights)} weights for {len(classes)} classes. Give one "
            f"for each of {short_list(classes, MOST_LISTED)}, or a mapping from names to weights."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise UserError(
            f"data.class_weights has {short_list(weights, MOST_LISTED)}. "
            "Give numbers from 0 up, not all 0."
        )
