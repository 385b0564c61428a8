"""A run's classes: their names and their order, which serve every split."""

import re
from collections import Counter
from collections.abc import Sized

from loomtrain.errors import UserError
from loomtrain.tasks.cells import as_number, composed

Classes = tuple[str, ...]
LabelNames = tuple[str, ...] | dict[str, str] | None  # the setting `data.label_names`

MOST_LISTED = 12  # classes in a message

_INTEGER = re.compile(r"-?\d{1,18}")


def numbered(count: int) -> Classes:
    return tuple(str(number) for number in range(count))


def is_unnamed(classes: Classes) -> bool:
    """Tell whether the classes are only numbered, as `transformers` numbers those with no name."""
    return all(name in (str(index), f"LABEL_{index}") for index, name in enumerate(classes))


def fits_unnamed_head(names: Sized, head: Classes) -> bool:
    """Tell whether these can be the names of a head's outputs, which has none of its own."""
    return is_unnamed(head) and len(names) == len(head)


def names_by_number(label_names: LabelNames) -> dict[str, str]:
    """Return `data.label_names` as a mapping from the labels in a file to the classes' names."""
    if not label_names:
        return {}
    if isinstance(label_names, dict):
        names = label_names
    else:
        names = dict(zip(numbered(len(label_names)), label_names, strict=True))
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise UserError(f"data.label_names has {name!r} twice. Give each class its own name.")
    return names


def class_id(
    label: str, classes: Classes, by_number: bool = True, in_any_case: bool = True
) -> int | None:
    """Find a label's class by its name, in which 2 is 2.0, and `positive` may be `POSITIVE`.

    With `by_number` it may be the class's place too, where no class is itself named by a number.
    """
    if label in classes:
        return classes.index(label)
    class_texts = [composed(name) for name in classes]
    if class_texts.count(composed(label)) == 1:
        return class_texts.index(composed(label))
    folded_texts = [text.casefold() for text in class_texts]
    folded_label = composed(label).casefold()
    if in_any_case and folded_texts.count(folded_label) == 1:
        return folded_texts.index(folded_label)
    class_values = [as_number(name.strip()) for name in classes]
    value = as_number(label)
    if value is not None and class_values.count(value) == 1:
        return class_values.index(value)
    if by_number and label in numbered(len(classes)) and set(class_values) == {None}:
        return int(label)
    return None


def choose_classes(
    seen: list[str],
    declared: list[str],
    model_classes: Classes,
    count: int | None,
    in_any_case: bool,
) -> Classes:
    """Put the labels that were `seen` in order. `count` is `model.num_labels`.

    A fine-tuned model keeps its own order. Otherwise the order that the data has `declared`
    holds, or else the sorted one.
    """
    if _suit_model(seen, model_classes, count, in_any_case):
        return model_classes
    if declared:
        return tuple(declared)
    if count and _are_among(seen, numbered(count)):
        return numbered(count)
    if all(_INTEGER.fullmatch(name) for name in seen):
        return tuple(sorted(seen, key=int))
    return tuple(sorted(seen))


def _suit_model(
    labels: list[str], model_classes: Classes, count: int | None, in_any_case: bool
) -> bool:
    if count not in (None, len(model_classes)):
        return False
    if not _are_among(labels, model_classes, in_any_case):
        return False
    spelling = str.casefold if in_any_case else str
    if count or set(map(spelling, labels)) <= set(map(spelling, model_classes)):
        return True
    # Numbers fit any head that is large enough, so they must fill it.
    return len(labels) == len(model_classes)


def _are_among(labels: list[str], classes: Classes, in_any_case: bool = False) -> bool:
    return all(class_id(label, classes, in_any_case=in_any_case) is not None for label in labels)
