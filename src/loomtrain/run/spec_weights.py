"""Finding the weights that a run starts from, and pairing them with its model."""

from dataclasses import dataclass
from pathlib import Path

from loomtrain import models
from loomtrain.config import Config
from loomtrain.engine.spec import RunSpec
from loomtrain.errors import UserError
from loomtrain.interop.hf import head_units
from loomtrain.interop.hf.load import Pretrained, has_own_head, match_pretrained
from loomtrain.interop.nxdt.resume import Position, converted, position_of
from loomtrain.models.lora import hf_module_name
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.sources import pretrained_of
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.specs.target_scale import TargetScale
from loomtrain.tasks.prepared import PreparedData
from loomtrain.utils.hub import ModelSource
from loomtrain.utils.notice import Notice


@dataclass(frozen=True)
class InitialWeights:
    """Weights in Hugging Face's format, of which nothing has been paired with a model yet."""

    source: ModelSource
    # Whether they hold an LM head apart from the embedding, although their config ties the two.
    has_own_head: bool
    position: Position | None  # if they are those of an NxDT checkpoint that the run goes on from
    notices: tuple[Notice, ...]


def find_initial_weights(config: Config, configured: Architecture) -> InitialWeights | None:
    """Fetch or convert the weights that the config names. A new model has none."""
    source = pretrained_of(config)
    position = None
    checkpoint = config.exp_manager.resume_from_checkpoint
    if checkpoint and locate(checkpoint) is Kind.NXDT:
        source = Path(checkpoint)
        if config.model.weight_init_only:
            position = Position(0, 0)
        else:
            position = position_of(checkpoint, config.data.global_batch_size)
    if not source:
        return None

    notices = []
    if isinstance(source, Path) and locate(source) is Kind.NXDT:
        folder, remarks = converted(str(source), configured, config.model.nxdt_written_by)
        source = Path(folder)
        notices += [Notice("nxdt-conversion", remark) for remark in remarks]

    has_tied_head = configured.tied and task_spec_of(config).head is Head.LM
    unties = has_tied_head and has_own_head(source, configured)
    if unties:
        text = (
            "The model has tie_word_embeddings, but its files hold an LM head that differs from "
            "its embedding. Both are kept, and not tied."
        )
        notices.append(Notice("head-untied", text))
    return InitialWeights(source, unties, position, tuple(notices))


def match_weights(
    source: ModelSource, model: models.Model, data: PreparedData
) -> tuple[Pretrained, list[Notice]]:
    """Pair the model with the weights. Its head is new unless theirs suits the data."""
    scale = data.choices.target_scale
    pretrained = match_pretrained(source, model, data.needs.keeps_head, scale)

    notices = []
    trains = data.train is not None
    if trains and scale and _predicts_other_sizes(pretrained, scale):
        text = (
            f"The head of {source} predicts numbers of another size than these targets. "
            "It is replaced."
        )
        notices.append(Notice("head-replaced", text))
        pretrained = match_pretrained(source, model, keep_classifier=False)
    if pretrained.notice:
        notices.append(Notice("unmatched-weights", pretrained.notice))
    return pretrained, notices


def _predicts_other_sizes(pretrained: Pretrained, scale: TargetScale) -> bool:
    weight = pretrained.found.get(head_units.WEIGHT)
    if weight is None:
        return False
    bias = pretrained.found.get(head_units.BIAS)
    return not head_units.suits(weight.read(), bias.read() if bias else None, scale)


def exported_weights(folder: Path, spec: RunSpec) -> Pretrained:
    """Open the weights of a run's own exported model, head and all, as the run holds them."""
    model = models.create(spec.architecture, spec.head)
    scale = spec.data.choices.target_scale
    return match_pretrained(folder, model, keep_classifier=True, target_scale=scale)


def refuse_frozen_random(spec: RunSpec, model: models.Model, name: str) -> None:
    """Refuse to freeze a matrix that the checkpoint which a run starts from lacks.

    Only pretrained weights were looked at when the modules that LoRA trains whole were chosen.
    """
    parameter = model.get_parameter(name)
    if spec.pretrained or parameter.requires_grad or parameter.ndim == 1:
        return
    module, _, _ = name.rpartition(".")
    raise UserError(
        f"The checkpoint has no {hf_module_name(model, module)}, and LoRA would freeze a random "
        "one. Run `loomtrain export` on the checkpoint, and name the result as model.pretrained."
    )
