"""The base model that an exported adapter names.

PEFT loads that model by itself, with the base's own config.json. So the adapter names one only
where the result is the model that was trained.
"""

import logging
import os
from pathlib import Path

from loomtrain import models
from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.commits import commits_of
from loomtrain.config.run_settings import SOURCE
from loomtrain.errors import UserError
from loomtrain.interop.hf.load import Pretrained, match_pretrained
from loomtrain.interop.hf.replaced_values import replaced_values
from loomtrain.models import Model
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.specs.families.keys import exported
from loomtrain.tasks.labelled.classes import is_unnamed
from loomtrain.utils.hub import ModelSource, model_file, model_source, read_json
from loomtrain.utils.repositories import Snapshot

logger = logging.getLogger(__name__)


def find_base(checkpoint: Checkpoint, model: Model) -> Pretrained | None:
    """Return the run's model.pretrained, if the frozen weights are known to be that model's.

    `model` is the meta model without its adapter, here and below.
    """
    settings = checkpoint.meta.settings.values
    name = settings["model.pretrained"]
    if not name:
        return None
    try:
        source = model_source(name, commits_of(checkpoint.meta))
        base = match_pretrained(source, model, keep_classifier=False)
    except UserError:  # it is gone, or is NxDT's
        return None
    began_from_a_checkpoint = bool(settings[SOURCE])
    if began_from_a_checkpoint and not _has_frozen_weights_of(base, checkpoint):
        return None
    return base


def _has_frozen_weights_of(base: Pretrained, checkpoint: Checkpoint) -> bool:
    adapted = models.create(checkpoint.architecture, checkpoint.head, checkpoint.lora)
    for name, stored in base.found.items():
        if adapted.get_parameter(name).requires_grad:
            continue
        frozen = checkpoint.weight(name)
        original = stored.read().float()
        # In mixed precision a frozen weight has no fp32 copy.
        if not frozen.equal(original) and not frozen.equal(original.bfloat16().float()):
            return False
    return True


def name_for_peft(base: Pretrained | None, model: Model, saves_vocabulary: bool) -> str | None:
    """Return what PEFT is to load as the base. If nothing would be right, tell the user why."""
    if base is None:
        _advise_the_merged_model("its frozen weights are not those of a Hugging Face model")
        return None
    difference = _difference(base.source, model, saves_vocabulary)
    if difference is not None:
        _advise_the_merged_model(difference)
        return None

    name = _public_name(base.source)
    if name is None:
        logger.info(
            f"The adapter names no base model, as the path {base.source} is private. "
            "Load that model yourself, and pass it to peft.PeftModel.from_pretrained."
        )
    return name


def revision_for_peft(base: Pretrained | None) -> str | None:
    """Return the commit at which PEFT is to load a base from the Hub."""
    return base.source.commit if base and isinstance(base.source, Snapshot) else None


def _advise_the_merged_model(reason: str) -> None:
    logger.info(f"The adapter names no base model, as {reason}. Use the merged model.")


def _public_name(source: ModelSource) -> str | None:
    """Return a name on the Hub, or a path from the working directory.

    An adapter gets published, and the folders above the working directory are private. A folder's
    name alone would not do: PEFT would take it for a model on the Hub, or for another folder.
    """
    if isinstance(source, Snapshot):
        return source.repository.name
    here = Path.cwd()
    common_folder = Path(os.path.commonpath([source, here]))
    # From so high up, the way down would spell out the user's name or the machine's layout.
    if common_folder in Path.home().parents:
        return None
    relative = os.path.relpath(source, here)
    return relative if relative.startswith("..") else f"./{relative}"


def _difference(source: ModelSource, model: Model, saves_vocabulary: bool) -> str | None:
    """Say what the base's own config.json would get wrong in silence, if anything."""
    path = model_file(source, "config.json")
    if path is None:
        return f"{source} has no config.json"
    trained = model.architecture
    original = Architecture(read_json(path), checked=False)

    harmless = {"tied"}
    if saves_vocabulary:
        # PEFT grows the base to the adapter's tokenizer, and then refuses rows that do not fit.
        harmless.add("vocab_size")
    features = trained.differences(original).keys() - harmless
    if features:
        changes = replaced_values(original, trained) or sorted(features)
        return f"the run changed the architecture of {source} ({'; '.join(changes)})"

    if model.head_kind is Head.LM:
        return None
    if _has_other_classes(original, trained):
        return f"{source} has other classes"
    classifies_last_token = trained.causal and model.head_kind is Head.CLASSIFICATION
    if classifies_last_token and original.pad_id not in (None, trained.pad_id):
        return f"{source} has another padding token, which decides the position that is classified"
    return None


def _has_other_classes(original: Architecture, trained: Architecture) -> bool:
    config = exported(trained.hf, trained.family)
    problem_type = config.get("problem_type", "single_label_classification")
    if original.hf.get("problem_type") not in (None, problem_type):
        return True
    return original.labels != trained.labels and not is_unnamed(original.labels)
