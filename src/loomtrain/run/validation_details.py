"""A validation's details in the user's terms: by the names of classes, and as text."""

import math

from loomtrain.data import IGNORE, Sequence
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.spec import RunSpec
from loomtrain.engine.worst_examples import ScoredExample
from loomtrain.run.summary import WorstExample
from loomtrain.specs.families.family import Head

_LONGEST_TEXT = 400  # characters
_CUT = " […] "


def class_scores_of(spec: RunSpec, details: ValidationDetails) -> dict[str, dict[str, float]]:
    if not any(details.loss_sums):  # there was no validation, or it had nothing to predict
        return {}
    return spec.objective.class_scores(spec.objective.unflatten(details.loss_sums))


def confusion_of(spec: RunSpec, details: ValidationDetails) -> dict[str, dict[str, float]]:
    """Count the examples by their true class, and then by the predicted one."""
    if not any(details.loss_sums):
        return {}
    counts = spec.objective.confusion(spec.objective.unflatten(details.loss_sums))
    if counts is None:
        return {}
    names = spec.architecture.labels
    confusion = {}
    for name, predicted in zip(names, counts.tolist(), strict=True):
        confusion[name] = dict(zip(names, predicted, strict=True))
    return confusion


def worst_examples_of(spec: RunSpec, details: ValidationDetails) -> list[WorstExample]:
    worst = []
    for example in details.worst:
        sequences = example.sequences(spec)
        label = _label_of(spec, example, sequences)
        prediction = example.prediction
        worst.append(
            WorstExample(
                loss=example.loss if math.isfinite(example.loss) else None,
                text=_text_of(spec, sequences),
                label=None if label is None else _shortened(label, _LONGEST_TEXT),
                prediction=None if prediction is None else _shortened(prediction, _LONGEST_TEXT),
                set_name=_set_of(spec, example.row),
            )
        )
    return worst


def _text_of(spec: RunSpec, sequences: list[Sequence]) -> str:
    texts = [_decoded(spec, sequence.tokens.tolist()) for sequence in sequences]
    if spec.sequences_in_example == 1:
        return _shortened("".join(texts), _LONGEST_TEXT)

    lines = []
    for place, text in enumerate(texts):
        role = spec.objective.describe_sequence(place, len(texts))
        shortened = _shortened(text, _LONGEST_TEXT // len(texts))
        lines.append(f"{role}: {shortened}" if role else shortened)
    return "\n".join(lines)


def _decoded(spec: RunSpec, tokens: list[int]) -> str:
    if spec.tokenizer is None:
        return " ".join(str(token) for token in tokens)
    if spec.head is not Head.LM:
        tokens = _without_frame(tokens, set(spec.tokenizer.info.special_ids))
    return spec.tokenizer.hf.decode(tokens, clean_up_tokenization_spaces=False)


def _without_frame(tokens: list[int], special_ids: set[int]) -> list[int]:
    """Remove the special tokens around a text, such as BERT's [CLS] and [SEP]."""
    ordinary = [place for place, token in enumerate(tokens) if token not in special_ids]
    if not ordinary:
        return tokens
    return tokens[ordinary[0] : ordinary[-1] + 1]


def _label_of(spec: RunSpec, example: ScoredExample, sequences: list[Sequence]) -> str | None:
    if spec.head is Head.LM:
        return None
    assert spec.data.validation is not None
    objective = spec.objective
    answers = []
    for sequence in sequences:
        if spec.head is Head.CLASSIFICATION:
            answers.append(objective.describe_answer(spec.data.validation[example.row], sequence))
        else:
            tags = sequence.labels[sequence.labels != IGNORE]
            answers += [objective.describe_label(tag) for tag in tags]
    return " ".join(answers)


def _set_of(spec: RunSpec, row: int) -> str | None:
    end = 0
    for name, rows in spec.data.named_validation.items():
        end += len(rows)
        if row < end:
            return name
    return None


def _shortened(text: str, longest: int) -> str:
    """Keep the beginning and the end, where a conversation has its answer."""
    if len(text) <= longest:
        return text
    kept = (longest - len(_CUT)) // 2
    return text[:kept] + _CUT + text[-kept:]
